"""Sparse attention without Triton: each tile is one head of a dense attention over a copy of its chosen keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from dfm.ops.attention.backends import Backend, Tensors, choose
from dfm.ops.attention.segments import TILE, Segments

_COPIED = {"cpu": 2**20, "cuda": 2**27}  # elements of keys at a time: what stays in the cache, and what fills a GPU


class _Call(NamedTuple):
    """One dense attention. Its tensors are picked from [all tiles, TILE, D]."""

    backend: Backend
    own: Tensor  # [heads]
    sources: Tensor  # [heads, kept]
    keys: int

    def queries(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.own).transpose(0, 1)

    def arguments(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, None, Segments]:
        k, v = (x.index_select(0, self.sources.flatten()).view(len(self.own), -1, x.shape[2]) for x in (k, v))
        k, v = (x[:, : self.keys].transpose(0, 1) for x in (k, v))
        return self.queries(q), k, v, None, Segments((TILE,), (self.keys,))

    def add_back(self, total: Tensor, copy: Tensor) -> None:
        """Add the gradient of the copied keys or values to that of their tiles."""
        tiles = total.new_empty(len(self.own), self.sources.shape[1] * TILE, total.shape[2])
        tiles[:, : self.keys], tiles[:, self.keys :] = copy.transpose(0, 1), 0
        total.index_add_(0, self.sources.flatten(), tiles.view(-1, *total.shape[1:]))


@dataclass(frozen=True)
class Gathered:
    length: int  # a sample's tokens
    chosen: Tensor  # [samples, heads, tiles, kept], in ascending order
    fused: bool

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensors:
        q, k, v = map(self._tiles, (q, k, v))
        out, states = torch.empty_like(q), []
        for call in self._calls(q):
            own_out, *state = call.backend.forward(*call.arguments(q, k, v))
            out[call.own] = own_out.transpose(0, 1)
            states += state
        return self._untiled(out), *states

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, states: Sequence[Tensor]) -> Tensors:
        grad, q, k, v, out = map(self._tiles, (grad, q, k, v, out))
        grad_q, totals = torch.empty_like(q), q.new_zeros(2, *q.shape, dtype=torch.float32)
        calls = list(self._calls(q))
        size = len(states) // len(calls)
        for place, call in enumerate(calls):
            results = call.queries(out), *states[place * size : (place + 1) * size]
            own_grad, *copies = call.backend.backward(call.queries(grad), *call.arguments(q, k, v), results)
            grad_q[call.own] = own_grad.transpose(0, 1)
            for total, copy in zip(totals, copies, strict=True):
                call.add_back(total, copy)
        return tuple(map(self._untiled, (grad_q, *totals.to(q.dtype))))

    def _calls(self, q: Tensor) -> Iterator[_Call]:
        """Tiles that chose a short last tile go apart from the rest, with fewer keys, so that no mask is needed."""
        samples, heads, tiles, kept = self.chosen.shape
        firsts = torch.arange(0, len(q), tiles, device=q.device).view(samples, heads, 1, 1)
        sources = (firsts + self.chosen).flatten(0, 2)
        keys = kept * TILE - (self.chosen[..., -1].flatten() == tiles - 1) * (-self.length % TILE)
        for count in keys.unique().tolist():
            backend = choose(TILE, count, q.device, q.dtype, q.shape[2], biased=False, fused=self.fused)
            for own in (
                (keys == count).nonzero().flatten().split(max(1, _COPIED[q.device.type] // (count * q.shape[2])))
            ):
                yield _Call(backend, own, sources[own], count)

    def _tiles(self, x: Tensor) -> Tensor:
        """[samples * tokens, heads, D] -> [samples * heads * tiles, TILE, D]"""
        padded = F.pad(x.unflatten(0, (-1, self.length)), (0, 0, 0, 0, 0, -self.length % TILE))
        return rearrange(padded, "b (n t) h d -> (b h n) t d", t=TILE)

    def _untiled(self, tiles: Tensor) -> Tensor:
        tokens = rearrange(tiles, "(b h n) t d -> b (n t) h d", b=len(self.chosen), h=self.chosen.shape[1])
        return tokens[:, : self.length].flatten(0, 1)
