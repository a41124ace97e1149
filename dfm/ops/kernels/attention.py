"""Tiled attention over segments of any lengths in one launch, with a bias for each key.

It serves what library kernels serve badly: many short segments, and cross-attention, where thousands of queries share a
few keys. There the keys' gradients are summed over chunks of queries in parallel, so that the whole GPU has work.
The host lists each program's tokens in a table: (first own, end own, first other, end other, chunk).

For sparse attention, over segments of one length, `routes` [segments, heads, tiles, 1 + tiles] holds for each tile of
`TILE` tokens how many tiles of the other side it meets, and then which.
"""

import functools
import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dfm.ops.attention.segments import TILE, Segments
from dfm.pack import to_device

type Lengths = tuple[int, ...]

_LOG2_E = tl.constexpr(math.log2(math.e))
_TILE = tl.constexpr(TILE)
_CHUNKS, _MIN_CHUNK = 8, 1024


class Tiling(NamedTuple):
    OWN: int  # tokens that a program owns
    STEP: int  # tokens of the other side that it reads at a time
    num_warps: int
    num_stages: int


TILINGS = {"forward": Tiling(64, 32, 4, 3), "queries": Tiling(64, 64, 4, 2), "keys": Tiling(64, 64, 4, 2)}
_FP32_TILING = Tiling(32, 32, 4, 1)


@triton.jit
def _rows(tensor, tokens, end, H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr):
    channels = tl.arange(0, BLOCK_D)[None, :]
    offsets = (tokens[:, None].to(tl.int64) * H + tl.program_id(1)) * D + channels
    return tensor + offsets, (tokens[:, None] < end) & (channels < D)


@triton.jit
def _load(tensor, tokens, end, H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr):
    pointers, inside = _rows(tensor, tokens, end, H, D, BLOCK_D)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def _store(tensor, values, tokens, end, H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr):
    pointers, inside = _rows(tensor, tokens, end, H, D, BLOCK_D)
    tl.store(pointers, values.to(tensor.dtype.element_ty), inside)


@triton.jit
def _work(table, OWN: tl.constexpr):
    row = table + 5 * tl.program_id(0)
    return tl.load(row) + tl.arange(0, OWN), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)


@triton.jit
def _walk(routes, table, first, end, H: tl.constexpr, STEP: tl.constexpr):
    """How many steps this program takes over the other side, and the route that it follows."""
    if routes is None:
        return tl.cdiv(end - first, STEP), table
    else:
        tiles, own_tile = tl.cdiv(end - first, _TILE), (tl.load(table + 5 * tl.program_id(0)) - first) // _TILE
        route = routes + ((first // (end - first) * H + tl.program_id(1)) * tiles + own_tile) * (1 + tiles)
        return tl.load(route) * (_TILE // STEP), route + 1


@triton.jit
def _visited(routes, route, first, step, STEP: tl.constexpr):
    if routes is None:
        return first + step * STEP + tl.arange(0, STEP)
    else:
        tile = step * STEP // _TILE
        return first + (tl.load(route + tile) - tile) * _TILE + step * STEP + tl.arange(0, STEP)


@triton.jit
def _key_bias(bias, keys, end):
    """In base 2, like all logits here, and minus infinity past the segment's end."""
    if bias is None:
        return tl.where(keys < end, 0.0, float("-inf"))
    else:
        return tl.load(bias + keys, keys < end, other=float("-inf")) * _LOG2_E


@triton.jit
def _dot(a, b, accumulator=None):
    return tl.dot(a.to(b.dtype), b, accumulator, input_precision="ieee")


@triton.jit
def _forward(
    q, k, v, bias, routes, table, out, log_sum, scale,
    H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    queries, query_end, first_key, key_end, _ = _work(table, OWN)
    own = _load(q, queries, query_end, H, D, BLOCK_D)
    peak, total = tl.full([OWN], float("-inf"), tl.float32), tl.zeros([OWN], tl.float32)
    result = tl.zeros([OWN, BLOCK_D], tl.float32)
    steps, route = _walk(routes, table, first_key, key_end, H, STEP)
    for step in range(steps):
        keys = _visited(routes, route, first_key, step, STEP)
        logits = _dot(own, _load(k, keys, key_end, H, D, BLOCK_D).T) * (scale * _LOG2_E)
        logits += _key_bias(bias, keys, key_end)[None, :]
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shares, fade = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(shares, 1)
        result = _dot(shares, _load(v, keys, key_end, H, D, BLOCK_D), result * fade[:, None])
    _store(out, result / total[:, None], queries, query_end, H, D, BLOCK_D)
    tl.store(log_sum + queries * H + tl.program_id(1), peak + tl.log2(total), queries < query_end)


@triton.jit
def _backward_queries(
    grad, q, k, v, bias, routes, table, out, log_sum, grad_q, centre, scale,
    H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    queries, query_end, first_key, key_end, _ = _work(table, OWN)
    own, upstream = _load(q, queries, query_end, H, D, BLOCK_D), _load(grad, queries, query_end, H, D, BLOCK_D)
    centres = tl.sum(upstream.to(tl.float32) * _load(out, queries, query_end, H, D, BLOCK_D).to(tl.float32), 1)
    tl.store(centre + queries * H + tl.program_id(1), centres, queries < query_end)
    log_sums = tl.load(log_sum + queries * H + tl.program_id(1), queries < query_end, other=0.0)
    result = tl.zeros([OWN, BLOCK_D], tl.float32)
    steps, route = _walk(routes, table, first_key, key_end, H, STEP)
    for step in range(steps):
        keys = _visited(routes, route, first_key, step, STEP)
        key_rows, value_rows = _load(k, keys, key_end, H, D, BLOCK_D), _load(v, keys, key_end, H, D, BLOCK_D)
        logits = _dot(own, key_rows.T) * (scale * _LOG2_E) + _key_bias(bias, keys, key_end)[None, :]
        grad_logits = tl.exp2(logits - log_sums[:, None]) * (_dot(upstream, value_rows.T) - centres[:, None])
        result = _dot(grad_logits, key_rows, result)
    _store(grad_q, result * scale, queries, query_end, H, D, BLOCK_D)


@triton.jit(do_not_specialize=["key_count"])
def _backward_keys(
    grad, q, k, v, bias, routes, table, log_sum, centre, grad_k, grad_v, key_count, scale,
    H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    keys, key_end, first_query, query_end, chunk = _work(table, OWN)
    key_rows, value_rows = _load(k, keys, key_end, H, D, BLOCK_D), _load(v, keys, key_end, H, D, BLOCK_D)
    biases = _key_bias(bias, keys, key_end)
    key_result, value_result = tl.zeros([OWN, BLOCK_D], tl.float32), tl.zeros([OWN, BLOCK_D], tl.float32)
    steps, route = _walk(routes, table, first_query, query_end, H, STEP)
    for step in range(steps):
        queries = _visited(routes, route, first_query, step, STEP)
        rows, upstream = _load(q, queries, query_end, H, D, BLOCK_D), _load(grad, queries, query_end, H, D, BLOCK_D)
        log_sums = tl.load(log_sum + queries * H + tl.program_id(1), queries < query_end, other=0.0)
        centres = tl.load(centre + queries * H + tl.program_id(1), queries < query_end, other=0.0)
        shares = tl.exp2(_dot(key_rows, rows.T) * (scale * _LOG2_E) + biases[:, None] - log_sums[None, :])
        value_result = _dot(shares, upstream, value_result)
        key_result = _dot(shares * (_dot(value_rows, upstream.T) - centres[None, :]), rows, key_result)
    skip = chunk * key_count
    _store(grad_k, key_result * scale, keys + skip, key_end + skip, H, D, BLOCK_D)
    _store(grad_v, value_result, keys + skip, key_end + skip, H, D, BLOCK_D)


@functools.lru_cache(maxsize=64)
def _table(own: Lengths, other: Lengths, tile: int, chunks: int, device: torch.device) -> Tensor:
    rows = []
    for length, end, other_length, other_end in zip(own, accumulate(own), other, accumulate(other), strict=True):
        cuts = [other_end - other_length + other_length * chunk // chunks for chunk in range(chunks + 1)]
        starts = range(end - length, end, tile)
        rows += [(start, end, cuts[chunk], cuts[chunk + 1], chunk) for chunk in range(chunks) for start in starts]
    rows.sort(key=lambda row: row[2] - row[3])  # the longest first, so that none is left to run alone at the end
    return to_device(torch.tensor(rows, dtype=torch.int32), device)


def _plan(
    name: str, q: Tensor, own: Lengths, other: Lengths, meets: Tensor | None, chunks: int = 1
) -> tuple[tuple[Tensor | None, Tensor], tuple[int, int], dict[str, Any]]:
    """A kernel's routes and table, its grid, and its keyword arguments."""
    (_, heads, size), routes = q.shape, None
    if meets is not None:
        met_first = meets.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
        routes = torch.cat([meets.sum(-1, keepdim=True), met_first], -1).int().contiguous()
    tiling = _FP32_TILING if q.dtype == torch.float32 else TILINGS[name]
    table = _table(own, other, tiling.OWN, chunks, q.device)
    shape = {"scale": size**-0.5, "H": heads, "D": size, "BLOCK_D": max(16, triton.next_power_of_2(size))}
    return (routes, table), (len(table), heads), shape | tiling._asdict()


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments, meets: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`meets` [segments, heads, query tiles, key tiles] makes the attention sparse."""
    out, log_sum = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
    tables, grid, options = _plan("forward", q, segments.queries, segments.keys, meets)
    _forward[grid](q, k, v, bias, *tables, out, log_sum, **options)
    return out, log_sum


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments,
    out: Tensor, log_sum: Tensor, meets: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    grad_q, centre = torch.empty_like(q), torch.empty_like(log_sum)
    tables, grid, options = _plan("queries", q, segments.queries, segments.keys, meets)
    _backward_queries[grid](grad, q, k, v, bias, *tables, out, log_sum, grad_q, centre, **options)

    longest = max(segments.queries)
    chunks = max(1, min(_CHUNKS * longest // max(len(q), 1), longest // _MIN_CHUNK, len(q) // len(k)))
    partials = k.new_empty(2, chunks, *k.shape, dtype=k.dtype if chunks == 1 else torch.float32)
    tables, grid, options = _plan(
        "keys", q, segments.keys, segments.queries, meets if meets is None else meets.mT, chunks
    )
    _backward_keys[grid](grad, q, k, v, bias, *tables, log_sum, centre, *partials, len(k), **options)
    grad_k, grad_v = partials[:, 0] if chunks == 1 else partials.sum(1).to(k.dtype)
    return grad_q, grad_k, grad_v
