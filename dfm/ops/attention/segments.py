from dataclasses import dataclass
from itertools import accumulate
from typing import Self

TILE = 128
"""The tokens that sparse attention keeps or skips together."""


@dataclass(frozen=True)
class Segments:
    """The i-th run of `queries[i]` queries attends to the i-th run of `keys[i]` keys, and to nothing else."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]

    def within(self, span: range) -> Self:
        """For a rank that holds only the queries in `span`. Segments outside it keep their keys, and get no queries."""
        bounds = zip(self.queries, accumulate(self.queries), strict=True)
        held = tuple(max(0, min(end, span.stop) - max(end - length, span.start)) for length, end in bounds)
        return type(self)(held, self.keys)
