"""Trainable sparse attention, after VSA (arXiv 2505.13389).

A sample's tokens are put in the order of small space-time boxes, and cut into tiles. Each head scores the tiles' mean
queries against their mean keys, and a tile then attends, token by token, only to itself and to its best-scoring tiles.
Unlike VSA's, the coarse scores only choose: adding their output would take a gate that the dense model does not have.
"""

import functools
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dfm.grid import Grid
from dfm.ops.attention.backends import Tensors
from dfm.ops.attention.gathered import Gathered
from dfm.ops.attention.segments import TILE, Segments
from dfm.pack import to_device


@functools.lru_cache(maxsize=256)
def tile_order(grid: Grid, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens box by box, and the permutation back. Cutting this order evenly leaves only the last tile ragged."""
    depth = 4 if grid[0] >= 4 else 2 if grid[0] >= 2 else 1
    box = torch.tensor([depth, TILE // (8 * depth), 8] if depth > 1 else [1, 8, TILE // 8])
    t, h, w = (torch.cartesian_prod(*map(torch.arange, grid)) // box).unbind(1)
    order = ((t * grid[1] + h) * grid[2] + w).argsort(stable=True)
    return to_device(order, device), to_device(order.argsort(), device)


@dataclass(frozen=True)
class Sparse:
    """The attention backend for samples of one grid."""

    grid: Grid
    kept: int  # tiles that each tile attends to
    fused: bool
    triton: bool

    ragged = False

    @classmethod
    def of(cls, grid: Grid, density: float, fused: bool = False, device_type: str = "cpu") -> Self | None:
        """None where no tile would be skipped."""
        tiles = math.ceil(math.prod(grid) / TILE)
        kept = math.ceil(density * tiles)
        return cls(grid, kept, fused, triton=fused and device_type == "cuda") if kept < tiles else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments) -> Tensors:
        q, k, v = self._permuted(0, q, k, v)
        chosen = self._choose(q, k)
        if self.triton:
            from dfm.ops.kernels.attention import attention_forward

            out, *state = attention_forward(q, k, v, None, segments, _meets(chosen))
        else:
            out, *state = Gathered(math.prod(self.grid), chosen, self.fused).forward(q, k, v)
        return *self._permuted(1, out), chosen, *state

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments, results: Tensors
    ) -> Tensors:
        out, chosen, *state = results
        grad, q, k, v, out = self._permuted(0, grad, q, k, v, out)
        if self.triton:
            from dfm.ops.kernels.attention import attention_backward

            return self._permuted(1, *attention_backward(grad, q, k, v, None, segments, out, state[0], _meets(chosen)))
        gathered = Gathered(math.prod(self.grid), chosen, self.fused)
        return self._permuted(1, *gathered.backward(grad, q, k, v, out, state))

    def _permuted(self, direction: int, *tensors: Tensor) -> Tensors:
        order = tile_order(self.grid, tensors[0].device)[direction]
        return tuple(x.unflatten(0, (-1, len(order))).index_select(1, order).flatten(0, 1) for x in tensors)

    def _choose(self, q: Tensor, k: Tensor) -> Tensor:
        """[samples, heads, tiles, kept], in ascending order."""
        scores = torch.einsum("bqhd,bkhd->bhqk", self._tile_means(q), self._tile_means(k))
        scores.diagonal(dim1=2, dim2=3).fill_(math.inf)
        return scores.topk(self.kept, sorted=False).indices.sort().values

    def _tile_means(self, x: Tensor) -> Tensor:
        length = math.prod(self.grid)
        whole, rest = x.unflatten(0, (-1, length)).tensor_split([(length - 1) // TILE * TILE], 1)
        means = whole.unflatten(1, (-1, TILE)).mean(2, dtype=torch.float32), rest.mean(1, True, dtype=torch.float32)
        return torch.cat(means, 1)


def _meets(chosen: Tensor) -> Tensor:
    return chosen.new_zeros(*chosen.shape[:3], chosen.shape[2], dtype=torch.bool).scatter_(3, chosen, True)
