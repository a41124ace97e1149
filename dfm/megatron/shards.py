"""Where a rank's share of a parameter lies in the whole parameter.

Megatron's distributed optimizer and its FSDP both lay tensor-parallel parts end to end and cut the result into equal
runs. A run is a few boxes of the whole parameter, so a rank reads and writes only its own, under any layout.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dfm.models.build import Weights
from dfm.models.packed import Region


def boxes(region: Region, start: int, stop: int) -> Iterator[Region]:
    """Cover elements `start` to `stop` of a flattened region, in order, with at most two boxes for each axis."""
    if start == stop:
        return
    if not region:
        yield ()
        return
    rows, inner = region[0], region[1:]
    width = math.prod(extents(inner))
    while start < stop:
        row, column = divmod(start, width)
        first = rows.start + row
        if column == 0 and (count := (stop - start) // width):
            yield (slice(first, first + count), *inner)
            start += count * width
        else:
            end = min(width, column + stop - start)
            yield from ((slice(first, first + 1), *box) for box in boxes(inner, column, end))
            start += end - column


def extents(region: Region) -> Sequence[int]:
    return [part.stop - part.start for part in region]


@dataclass(frozen=True)
class Shard:
    name: str
    full_shape: torch.Size
    region: Region  # this tensor-parallel rank's part of the parameter
    start: int  # of `values`, within the flattened region
    values: Tensor  # flat; for a trained parameter, the fp32 master weights
    is_original: bool  # false where a rank before this one holds the same elements

    def pieces(self, flat: Tensor) -> Iterator[tuple[Region, Tensor]]:
        """View a tensor that is laid out like `values` as boxes of the whole parameter."""
        regions = list(boxes(self.region, self.start, self.start + len(flat)))
        for region, piece in zip(regions, flat.split([math.prod(extents(box)) for box in regions]), strict=True):
            yield region, piece.view(extents(region))

    def fill(self, flat: Tensor, source: Weights) -> None:
        for region, piece in self.pieces(flat):
            piece.copy_(source.read(self.name, region))
