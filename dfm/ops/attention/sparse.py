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
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from dfm.ops.attention.backends import CPU_FLASH, PLAIN, Tensors
from dfm.ops.attention.segments import TILE, Segments
from dfm.pack import Grid, to_device

type _Dense = tuple[Tensor, Tensor, Tensor, Tensor, Segments]  # q, k, v, the bias and the segments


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
    triton: bool

    ragged = False

    @classmethod
    def of(cls, grid: Grid, density: float, triton: bool) -> Self | None:
        """None where no tile would be skipped."""
        tiles = math.ceil(math.prod(grid) / TILE)
        kept = math.ceil(density * tiles)
        return cls(grid, kept, triton) if kept < tiles else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments) -> Tensors:
        q, k, v = self._permuted(0, q, k, v)
        chosen = self._choose(q, k)
        if self.triton:
            from dfm.ops.kernels.attention import attention_forward

            out, *state = attention_forward(q, k, v, None, segments, _meets(chosen))
        else:
            out, *state = self._gathering_forward(q, k, v, chosen)
        return *self._permuted(1, out), chosen, *state

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments, results: Tensors
    ) -> Tensors:
        out, chosen, *state = results
        grad, q, k, v, out = self._permuted(0, grad, q, k, v, out)
        if self.triton:
            from dfm.ops.kernels.attention import attention_backward

            return self._permuted(1, *attention_backward(grad, q, k, v, None, segments, out, state[0], _meets(chosen)))
        return self._permuted(1, *self._gathering_backward(grad, q, k, v, out, chosen, state))

    def _permuted(self, direction: int, *tensors: Tensor) -> Tensors:
        order = tile_order(self.grid, tensors[0].device)[direction]
        return tuple(x.unflatten(0, (-1, len(order))).index_select(1, order).flatten(0, 1) for x in tensors)

    def _choose(self, q: Tensor, k: Tensor) -> Tensor:
        """[samples, heads, tiles, kept]"""
        scores = torch.einsum("bqhd,bkhd->bhqk", self._tile_means(q), self._tile_means(k))
        scores.diagonal(dim1=2, dim2=3).fill_(math.inf)
        return scores.topk(self.kept).indices

    def _tile_means(self, x: Tensor) -> Tensor:
        length = math.prod(self.grid)
        whole, rest = x.unflatten(0, (-1, length)).tensor_split([(length - 1) // TILE * TILE], 1)
        means = whole.unflatten(1, (-1, TILE)).mean(2, dtype=torch.float32), rest.mean(1, True, dtype=torch.float32)
        return torch.cat(means, 1)

    # Without Triton, each tile becomes a segment of a dense attention, with a copy of its chosen keys.

    def _tiles(self, x: Tensor) -> Tensor:
        """[samples * tokens, heads, D] -> [samples * heads * tiles, TILE, D]"""
        length = math.prod(self.grid)
        padded = F.pad(x.unflatten(0, (-1, length)), (0, 0, 0, 0, 0, -length % TILE))
        return rearrange(padded, "b (n t) h d -> (b h n) t d", t=TILE)

    def _untiled(self, tiles: Tensor, chosen: Tensor) -> Tensor:
        samples, heads, *_ = chosen.shape
        tokens = rearrange(tiles.view(-1, TILE, tiles.shape[-1]), "(b h n) t d -> b (n t) h d", b=samples, h=heads)
        return tokens[:, : math.prod(self.grid)].flatten(0, 1)

    def _gathered(self, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> tuple[Tensor, _Dense]:
        """Which row of `_tiles` each chosen tile is, and the arguments of the dense attention."""
        tiles, count = chosen.shape[2], chosen[..., 0].numel()
        rows = (chosen + torch.arange(0, count, tiles, device=q.device).view(*chosen.shape[:2], 1, 1)).flatten()
        past_end = chosen[..., None] * TILE + torch.arange(TILE, device=q.device) >= math.prod(self.grid)
        bias = torch.where(past_end, -math.inf, 0.0).flatten()
        q, (k, v) = _one_head(self._tiles(q)), (_one_head(self._tiles(x).index_select(0, rows)) for x in (k, v))
        return rows, (q, k, v, bias, Segments((TILE,) * count, (self.kept * TILE,) * count))

    def _gathering_forward(self, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> Tensors:
        out, *state = (CPU_FLASH if q.is_cpu else PLAIN).forward(*self._gathered(q, k, v, chosen)[1])
        return self._untiled(out, chosen), *state

    def _gathering_backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, chosen: Tensor, state: list[Tensor]
    ) -> Tensors:
        rows, arguments = self._gathered(q, k, v, chosen)
        grad, out = (_one_head(self._tiles(x)) for x in (grad, out))
        grad_q, *copies = (CPU_FLASH if q.is_cpu else PLAIN).backward(grad, *arguments, (out, *state))
        zeros = grad_q.new_zeros(chosen[..., 0].numel(), TILE, q.shape[-1], dtype=torch.float32)
        sums = (zeros.index_add(0, rows, x.view(-1, *zeros.shape[1:]).float()).to(q.dtype) for x in copies)
        return tuple(self._untiled(x, chosen) for x in (grad_q, *sums))


def _one_head(tiles: Tensor) -> Tensor:
    return tiles.reshape(-1, 1, tiles.shape[-1])


def _meets(chosen: Tensor) -> Tensor:
    return chosen.new_zeros(*chosen.shape[:3], chosen.shape[2], dtype=torch.bool).scatter_(3, chosen, True)
