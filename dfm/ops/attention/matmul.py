"""Attention as plain matmuls, block by block, for CPUs whose bf16 matmul is several times their flash kernel's speed.

A CPU's bf16 matmul rounds its result, which is too coarse for logits. A second matmul recovers what the first lost.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from dfm.ops.attention.segments import Segments
from dfm.ops.fusion import compile_once

_BLOCK = 2**21  # logits at a time, so that they stay in the cache


def _logits(rough: Tensor, rest: Tensor, bias: Tensor, scale: float) -> Tensor:
    return (rough.float() + rest.float()) * scale + bias


@partial(compile_once, axes=2)
def _weights(rough: Tensor, rest: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    logits = _logits(rough, rest, bias, scale)
    peak = logits.amax(1, keepdim=True)
    return (logits - peak).exp().to(rough.dtype), peak


@partial(compile_once, axes=2)
def _shares_and_grads(
    rough: Tensor, rest: Tensor, bias: Tensor, scale: float, log_sum: Tensor, grad_shares: Tensor, centre: Tensor
) -> tuple[Tensor, Tensor]:
    shares = (_logits(rough, rest, bias, scale) - log_sum[:, None]).exp()
    return shares.to(rough.dtype), (shares * (grad_shares.float() - centre[:, None]) * scale).to(rough.dtype)


def _products(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """[heads, queries, D] x [heads, keys, D] -> two of [heads * queries, keys], whose sum has 16 good bits."""
    rough = q @ k.mT
    return rough.flatten(0, 1), torch.baddbmm(rough, q, k.mT, beta=-1).flatten(0, 1)


def _blocks(segments: Segments, heads: int) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice]]]:
    """Indices into head-major queries and keys."""
    first_query = first_key = 0
    for queries, keys in zip(segments.queries, segments.keys, strict=True):
        parts, group = -(-queries * keys // _BLOCK), max(1, _BLOCK // (queries * keys))
        for head, part in product(range(0, heads, group), range(parts)):
            rows = slice(first_query + queries * part // parts, first_query + queries * (part + 1) // parts)
            yield (slice(head, head + group), rows), (slice(head, head + group), slice(first_key, first_key + keys))
        first_query, first_key = first_query + queries, first_key + keys


def _head_major(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1).contiguous() for x in tensors]


class CpuMatmul:
    ragged = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments) -> tuple[Tensor, ...]:
        out, bias = torch.empty_like(q), torch.zeros(len(k)) if bias is None else bias
        q, k, v = _head_major(q, k, v)
        log_sum = torch.empty(q.shape[:2])
        for own, keys in _blocks(segments, len(q)):
            results = _weights(*_products(q[own], k[keys]), bias[keys[1]], q.shape[2] ** -0.5)
            weights, peak = (x.unflatten(0, q[own].shape[:2]) for x in results)
            total = weights.sum(2, keepdim=True, dtype=torch.float32)
            out.transpose(0, 1)[own], log_sum[own] = weights @ v[keys] / total, (peak + total.log())[..., 0]
        return out, log_sum

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments,
        results: tuple[Tensor, ...],
    ) -> tuple[Tensor, ...]:  # fmt: skip
        (out, log_sum), bias = results, torch.zeros(len(k)) if bias is None else bias
        grad_q, centre = torch.empty_like(q), (grad.float() * out).sum(2).T.contiguous()
        grad, q, k, v = _head_major(grad, q, k, v)
        grad_k, grad_v = torch.zeros(2, *k.shape)
        for own, keys in _blocks(segments, len(q)):
            logits = *_products(q[own], k[keys]), bias[keys[1]], q.shape[2] ** -0.5
            upstream = log_sum[own].flatten(), (grad[own] @ v[keys].mT).flatten(0, 1), centre[own].flatten()
            shares, grad_logits = (x.unflatten(0, q[own].shape[:2]) for x in _shares_and_grads(*logits, *upstream))
            grad_q.transpose(0, 1)[own] = grad_logits @ k[keys]
            grad_k[keys] += grad_logits.mT @ q[own]
            grad_v[keys] += shares.mT @ grad[own]
        return grad_q, grad_k.transpose(0, 1).to(q.dtype), grad_v.transpose(0, 1).to(q.dtype)


CPU_MATMUL = CpuMatmul()
