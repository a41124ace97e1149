"""Fused adaLN: `modulate` and `gated_add` of `dfm.ops.pointwise`, forward and backward.

The backward kernels also sum each sample's modulation gradient. A program walks `ROWS` tokens and leaves a partial sum
for each sample that it meets, in slot `program + sample`, which no other pair shares because both only grow. A second
kernel adds a sample's slots in a fixed order. There are no atomics, so the result is the same on every run.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dfm.ops.kernels.registry import operator

ROWS, STAGES, PER_WARP = 32, 1, 512
_SUM_SLOTS, _SUM_COLUMNS = 64, 32


@triton.jit
def _load_row(table, row, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    return tl.load(table + row.to(tl.int64) * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _store_row(table, row, values, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    tl.store(table + row.to(tl.int64) * WIDTH + columns, values.to(table.dtype.element_ty), columns < WIDTH)


@triton.jit
def _normalise(x, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    centred = tl.where(tl.arange(0, BLOCK) < WIDTH, x - tl.sum(x) / WIDTH, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    return centred * inverse_deviation, inverse_deviation


@triton.jit
def _modulate_forward(x, shift, gain, owners, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0)
    owner = tl.load(owners + token)
    normed, _ = _normalise(_load_row(x, token, WIDTH, BLOCK), eps, WIDTH, BLOCK)
    result = normed * _load_row(gain, owner, WIDTH, BLOCK) + _load_row(shift, owner, WIDTH, BLOCK)
    _store_row(out, token, result, WIDTH, BLOCK)


@triton.jit(do_not_specialize=["tokens"])
def _modulate_backward(
    grad, x, gain, owners, starts, grad_x, partials, tokens, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    first, end = program * ROWS, tl.minimum(program * ROWS + ROWS, tokens)
    for owner in range(tl.load(owners + first).to(tl.int32), tl.load(owners + end - 1).to(tl.int32) + 1):
        slot = program + owner
        own_gain = _load_row(gain, slot - program, WIDTH, BLOCK)
        grad_shift, grad_gain = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        low, high = tl.maximum(first, tl.load(starts + owner)), tl.minimum(end, tl.load(starts + owner + 1))
        for step in tl.range(high - low, num_stages=STAGES):
            upstream = _load_row(grad, low + step, WIDTH, BLOCK)
            normed, inverse_deviation = _normalise(_load_row(x, low + step, WIDTH, BLOCK), eps, WIDTH, BLOCK)
            grad_shift += upstream
            grad_gain += upstream * normed
            grad_normed = upstream * own_gain
            along_mean_and_scale = (tl.sum(grad_normed) + normed * tl.sum(grad_normed * normed)) / WIDTH
            _store_row(grad_x, low + step, (grad_normed - along_mean_and_scale) * inverse_deviation, WIDTH, BLOCK)
        _store_row(partials, 2 * slot, grad_shift, WIDTH, BLOCK)
        _store_row(partials, 2 * slot + 1, grad_gain, WIDTH, BLOCK)


@triton.jit
def _gated_add_forward(x, y, gate, owners, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0)
    gated = _load_row(y, token, WIDTH, BLOCK) * _load_row(gate, tl.load(owners + token), WIDTH, BLOCK)
    _store_row(out, token, _load_row(x, token, WIDTH, BLOCK) + gated, WIDTH, BLOCK)


@triton.jit(do_not_specialize=["tokens"])
def _gated_add_backward(
    grad, y, gate, owners, starts, grad_y, partials, tokens,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    first, end = program * ROWS, tl.minimum(program * ROWS + ROWS, tokens)
    for owner in range(tl.load(owners + first).to(tl.int32), tl.load(owners + end - 1).to(tl.int32) + 1):
        slot = program + owner
        own_gate, grad_gate = _load_row(gate, slot - program, WIDTH, BLOCK), tl.zeros([BLOCK], tl.float32)
        low, high = tl.maximum(first, tl.load(starts + owner)), tl.minimum(end, tl.load(starts + owner + 1))
        for step in tl.range(high - low, num_stages=STAGES):
            upstream = _load_row(grad, low + step, WIDTH, BLOCK)
            grad_gate += upstream * _load_row(y, low + step, WIDTH, BLOCK)
            _store_row(grad_y, low + step, upstream * own_gate, WIDTH, BLOCK)
        _store_row(partials, slot, grad_gate, WIDTH, BLOCK)


@triton.jit
def _sum_slots(
    partials, starts, sums, WIDTH: tl.constexpr, ROWS: tl.constexpr, SLOTS: tl.constexpr, COLUMNS: tl.constexpr
):
    owner, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first_token, end_token = tl.load(starts + owner), tl.load(starts + owner + 1)
    first = first_token // ROWS + owner
    end = tl.where(end_token > first_token, (end_token - 1) // ROWS + owner + 1, first)
    total = tl.zeros([SLOTS, COLUMNS], tl.float32)
    for base in range(first, end, SLOTS):
        slots = (base + tl.arange(0, SLOTS))[:, None]
        total += tl.load(partials + slots * WIDTH + columns, (slots < end) & (columns < WIDTH), other=0.0)
    tl.store(sums + owner * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)


def _shape(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // PER_WARP))}


def _run_backward(
    kernel: Any, grad: Tensor, saved: Tensor, table: Tensor, owners: Tensor, sums: int, *scalars: float
) -> tuple[Tensor, Tensor]:
    """The gradient of `saved` [S, width], and `sums` gradients for each row of `table`, as [B, sums, width]."""
    (tokens, width), samples = saved.shape, len(table)
    programs = triton.cdiv(tokens, ROWS)
    starts = torch.searchsorted(owners, torch.arange(samples + 1, device=owners.device), out_int32=True)
    grad_saved, partials = torch.empty_like(saved), table.new_empty(programs + samples, sums, width)
    tensors = grad.contiguous(), saved, table, owners, starts, grad_saved, partials
    kernel[programs,](*tensors, tokens, *scalars, ROWS=ROWS, STAGES=STAGES, **_shape(width))
    totals = table.new_empty(samples, sums, width)
    grid = samples, triton.cdiv(sums * width, _SUM_COLUMNS)
    _sum_slots[grid](partials, starts, totals, sums * width, ROWS, _SUM_SLOTS, _SUM_COLUMNS)
    return grad_saved, totals


@operator(fake=lambda x, *_: torch.empty_like(x))
def modulate_forward(x: Tensor, shift: Tensor, gain: Tensor, owners: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    _modulate_forward[len(x),](x, shift, gain, owners, out, eps, **_shape(x.shape[1]))
    return out


@operator(fake=lambda _, x, gain, *__: (torch.empty_like(x), torch.stack([gain, gain], 1)))
def modulate_backward(grad: Tensor, x: Tensor, gain: Tensor, owners: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _run_backward(_modulate_backward, grad, x, gain, owners, 2, eps)


@operator(fake=lambda x, *_: torch.empty_like(x))
def gated_add_forward(x: Tensor, y: Tensor, gate: Tensor, owners: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _gated_add_forward[len(x),](x, y, gate, owners, out, **_shape(x.shape[1]))
    return out


@operator(fake=lambda _, y, gate, *__: (torch.empty_like(y), torch.stack([gate], 1)))
def gated_add_backward(grad: Tensor, y: Tensor, gate: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
    return _run_backward(_gated_add_backward, grad, y, gate, owners, 1)


class _Modulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shift: Tensor, gain: Tensor, owners: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gain, owners)
        ctx.eps = eps
        return modulate_forward(x, shift, gain, owners, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_tables = modulate_backward(grad, *ctx.saved_tensors, ctx.eps)
        return grad_x, *grad_tables.unbind(1), None, None


class _GatedAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, gate: Tensor, owners: Tensor) -> Tensor:
        ctx.save_for_backward(y, gate, owners)
        return gated_add_forward(x, y, gate, owners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_y, grad_gate = gated_add_backward(grad, *ctx.saved_tensors)
        return grad, grad_y, grad_gate[:, 0], None


modulate, gated_add = _Modulate.apply, _GatedAdd.apply
