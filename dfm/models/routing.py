"""Token routing, after TREAD (arXiv 2501.04765): in training, some tokens go around the middle blocks unchanged."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dfm.ops.parallel import Parallel
from dfm.pack import Pack, to_device


@dataclass(frozen=True)
class Route:
    layers: range  # the blocks that see only the kept tokens
    kept: Tensor  # their places in the pack, sample by sample
    lengths: tuple[int, ...]  # how many each sample keeps

    def to(self, device: torch.device) -> Self:
        return replace(self, kept=to_device(self.kept, device))

    def thinned(self, pack: Pack) -> Pack:
        """The pack as those blocks see it. Each sample becomes one row of tokens, which keep their true positions."""
        per_token = {name: getattr(pack, name)[self.kept] for name in ("tokens", "owners", "positions")}
        return replace(pack, grids=tuple((1, 1, length) for length in self.lengths), condition=None, **per_token)

    def enter(self, x: Tensor, parallel: Parallel) -> Tensor:
        """From this rank's share of all tokens to its share of the kept ones, which is as large on every rank."""
        return parallel.own_tokens(_all_tokens(x, parallel).index_select(0, self.kept))

    def leave(self, routed: Tensor, x: Tensor, parallel: Parallel, tokens: int) -> Tensor:
        """Put the kept tokens back among those of `x`, which went around."""
        sources = self.kept.new_full((tokens,), -1)
        sources[self.kept] = torch.arange(len(self.kept), device=x.device)
        sources = parallel.own_tokens(sources, fill=-1)
        return torch.where(sources[:, None] < 0, x, _all_tokens(routed, parallel).index_select(0, sources.clamp(min=0)))


def _all_tokens(x: Tensor, parallel: Parallel) -> Tensor:
    """With gradients. Sequence parallelism's gather serves any group that splits tokens."""
    for group in (parallel.tp if parallel.sequence_parallel else None, parallel.cp):
        x = Parallel(tp=group, sequence_parallel=True).fan_out(x)
    return x
