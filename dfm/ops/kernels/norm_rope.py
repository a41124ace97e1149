"""Fused QK RMSNorm and 3D RoPE: `norm_rope` of `dfm.ops.pointwise`, forward and backward.

A program holds all of a token's heads at once, as an [H, D] tile.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dfm.ops.kernels.registry import operator

ROWS, STAGES, PER_WARP = 32, 1, 512


@triton.jit
def _tile(H: tl.constexpr, D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr):
    heads, channels = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    return heads * D + channels, (heads < H) & (channels < D)


@triton.jit
def _mean(x, H: tl.constexpr, D: tl.constexpr, PER_HEAD: tl.constexpr):
    if PER_HEAD:
        return tl.sum(x, 1, keep_dims=True) / D
    else:
        return tl.sum(x) / (H * D)


@triton.jit
def _inverse_rms(x, variance, token, eps, H: tl.constexpr, D: tl.constexpr, PER_HEAD: tl.constexpr):
    if variance is None:
        return tl.rsqrt(_mean(x * x, H, D, PER_HEAD) + eps)
    else:
        return tl.rsqrt(tl.load(variance + token) + eps)


@triton.jit
def _rotate(x, rotation, token, DIRECTION: tl.constexpr, D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr):
    # Loaded in the tile's shape, the table gets the tile's register layout, and pairs stay within a thread.
    channels = tl.broadcast_to(tl.arange(0, BLOCK_D)[None, :], (BLOCK_H, BLOCK_D))
    table = tl.load(rotation + token * D + channels, channels < D, other=0.0)
    cos, sin = tl.split(tl.reshape(table, (BLOCK_H, BLOCK_D // 2, 2)))
    even, odd = tl.split(tl.reshape(x, (BLOCK_H, BLOCK_D // 2, 2)))
    sin *= DIRECTION
    return tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), (BLOCK_H, BLOCK_D))


@triton.jit
def _norm_rope_forward(
    x, gain, rotation, variance, out, eps,
    H: tl.constexpr, D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, PER_HEAD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    offsets, inside = _tile(H, D, BLOCK_H, BLOCK_D)
    y = tl.load(x + token * H * D + offsets, inside, other=0.0).to(tl.float32)
    y *= _inverse_rms(y, variance, token, eps, H, D, PER_HEAD)
    y *= tl.load(gain + offsets, inside, other=0.0).to(tl.float32)
    if rotation is not None:
        y = _rotate(y, rotation, token, 1.0, D, BLOCK_H, BLOCK_D)
    tl.store(out + token * H * D + offsets, y.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens"])
def _norm_rope_backward(
    grad, x, gain, rotation, variance, grad_x, partial_grad_gain, grad_variance, tokens, eps,
    H: tl.constexpr, D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, PER_HEAD: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    offsets, inside = _tile(H, D, BLOCK_H, BLOCK_D)
    gains = tl.load(gain + offsets, inside, other=0.0).to(tl.float32)
    grad_gain = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    for step in tl.range(tl.minimum(ROWS, tokens - program * ROWS), num_stages=STAGES):
        token = program.to(tl.int64) * ROWS + step
        upstream = tl.load(grad + token * H * D + offsets, inside, other=0.0).to(tl.float32)
        values = tl.load(x + token * H * D + offsets, inside, other=0.0).to(tl.float32)
        if rotation is not None:
            upstream = _rotate(upstream, rotation, token, -1.0, D, BLOCK_H, BLOCK_D)
        inverse_rms = _inverse_rms(values, variance, token, eps, H, D, PER_HEAD)
        normed = values * inverse_rms
        grad_gain += upstream * normed
        grad_normed = upstream * gains
        if variance is None:
            grad_normed -= normed * _mean(grad_normed * normed, H, D, PER_HEAD)
        else:
            tl.store(grad_variance + token, -0.5 * inverse_rms * inverse_rms * tl.sum(grad_normed * normed))
        tl.store(grad_x + token * H * D + offsets, (grad_normed * inverse_rms).to(grad_x.dtype.element_ty), inside)
    tl.store(partial_grad_gain + program.to(tl.int64) * H * D + offsets, grad_gain, inside)


def _shape(x: Tensor, per_head: bool) -> dict[str, int]:
    _, heads, head_size = x.shape
    rows, columns = triton.next_power_of_2(heads), triton.next_power_of_2(head_size)
    warps = min(16, max(1, rows * columns // PER_WARP))
    return {"H": heads, "D": head_size, "BLOCK_H": rows, "BLOCK_D": columns, "PER_HEAD": per_head, "num_warps": warps}


@operator(fake=lambda x, *_: torch.empty_like(x))
def norm_rope_forward(
    x: Tensor, gain: Tensor, rotation: Tensor | None, variance: Tensor | None, per_head: bool, eps: float
) -> Tensor:
    out = torch.empty_like(x)
    _norm_rope_forward[len(x),](x, gain, rotation, variance, out, eps, **_shape(x, per_head))
    return out


@operator(fake=lambda _, x, gain, *__: (torch.empty_like(x), torch.empty_like(gain), _per_token(x)))
def norm_rope_backward(
    grad: Tensor, x: Tensor, gain: Tensor, rotation: Tensor | None, variance: Tensor | None, per_head: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    programs = triton.cdiv(len(x), ROWS)
    grad_x, grad_variance = torch.empty_like(x), _per_token(x)
    partials = grad_variance.new_empty(programs, *gain.shape)
    tensors = grad.contiguous(), x, gain, rotation, variance, grad_x, partials, grad_variance
    _norm_rope_backward[programs,](*tensors, len(x), eps, ROWS=ROWS, STAGES=STAGES, **_shape(x, per_head))
    return grad_x, partials.sum(0).to(gain.dtype), grad_variance


def _per_token(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], 1, 1, dtype=torch.float32)


class _NormRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, rotation: Tensor | None, variance: Tensor | None, per_head: bool, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x, gain, rotation, variance)
        ctx.options, ctx.has_variance = (per_head, eps), variance is not None
        return norm_rope_forward(x, gain, rotation, variance, per_head, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_gain, grad_variance = norm_rope_backward(grad, *ctx.saved_tensors, *ctx.options)
        return grad_x, grad_gain, None, grad_variance if ctx.has_variance else None, None, None


norm_rope = _NormRope.apply
