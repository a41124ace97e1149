"""The attention kernels behind one interface, and the choice between them. Tensors are [tokens, heads, head size]."""

import functools
from importlib.util import find_spec
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from dfm.ops.attention.segments import Segments
from dfm.pack import to_device

aten = torch.ops.aten

type Tensors = tuple[Tensor, ...]

CUDNN_MIN_TOKENS = 1024
"""Below this a segment cannot fill a GPU by itself, and one launch for many of them wins."""
MATMUL_MIN_TOKENS = 100
"""Below this a CPU spends more on the calls than they save."""


class Backend(Protocol):
    @property
    def ragged(self) -> bool:
        """Whether one call takes segments of different lengths."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments) -> Tensors:
        """The output, then whatever else `backward` needs."""

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments, results: Tensors
    ) -> Tensors:
        """The gradients of q, k and v."""


def _batched(segments: Segments, *tensors: Tensor) -> Tensors:
    """Equal segments as a batch: views of shape [segments, heads, tokens, head size]."""
    count = len(segments.queries)
    return tuple(x.unflatten(0, (count, len(x) // count)).transpose(1, 2) for x in tensors)


def _flat(*tensors: Tensor) -> Tensors:
    return tuple(x.transpose(1, 2).flatten(0, 1) for x in tensors)


class CpuFlash:
    ragged = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments) -> Tensors:
        out, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
            *_batched(segments, q, k, v), attn_mask=self._mask(bias, segments)
        )
        return *_flat(out), log_sum

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments, results: Tensors
    ) -> Tensors:
        out, log_sum = results
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_batched(segments, grad, q, k, v, out), log_sum, 0.0, False, attn_mask=self._mask(bias, segments)
        )
        return _flat(*grads)

    @staticmethod
    def _mask(bias: Tensor | None, segments: Segments) -> Tensor | None:
        return None if bias is None else bias.view(len(segments.keys), 1, 1, -1)


class Cudnn:
    ragged = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments) -> Tensors:
        out, log_sum, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            *_batched(segments, q, k, v), None, True
        )
        return *_flat(out), log_sum, seed, offset

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments, results: Tensors
    ) -> Tensors:
        out, *state = results
        no_bias_or_offsets, lengths = (None, None, None), (segments.queries[0], segments.keys[0])
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *_batched(segments, grad, q, k, v, out), *state, *no_bias_or_offsets, *lengths, 0.0, False
        )
        return _flat(*grads)


class Flash:
    """PyTorch's variable-length FlashAttention, which is version 3 or 4 once `_activate_newer_flash` has found one."""

    ragged = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments) -> Tensors:
        return aten._flash_attention_forward(q, k, v, *self._bounds(segments, q.device), 0.0, False, False)[:4]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments, results: Tensors
    ) -> Tensors:
        out, log_sum, *state = results
        bounds = self._bounds(segments, q.device)
        return aten._flash_attention_backward(grad, q, k, v, out, log_sum, *bounds, 0.0, False, *state)

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def _bounds(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
        queries, keys = (
            to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)
            for lengths in (segments.queries, segments.keys)
        )
        return queries, keys, max(segments.queries), max(segments.keys)


class Tiled:
    """Our Triton kernel: any lengths in one launch, with a bias for each key."""

    ragged = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments) -> Tensors:
        from dfm.ops.kernels.attention import attention_forward

        return attention_forward(q, k, v, bias, segments)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments, results: Tensors
    ) -> Tensors:
        from dfm.ops.kernels.attention import attention_backward

        return attention_backward(grad, q, k, v, bias, segments, *results)


class Plain:
    """The definition: the reference for the kernels, and what a GPU runs when fusion is off and no library fits."""

    ragged = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments) -> Tensors:
        queries, keys, values = _batched(segments, q.float(), k.float(), v.float())
        logits = queries @ keys.mT * q.shape[-1] ** -0.5
        if bias is not None:
            logits = logits + bias.view(len(keys), 1, 1, -1)
        return _flat((logits.softmax(-1) @ values).to(q.dtype))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Segments, results: Tensors
    ) -> Tensors:
        with torch.enable_grad():
            q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
            return torch.autograd.grad(self.forward(q, k, v, bias, segments), (q, k, v), grad)


CPU_FLASH, CUDNN, FLASH, TILED, PLAIN = CpuFlash(), Cudnn(), Flash(), Tiled(), Plain()


@functools.cache
def _activate_newer_flash(device: torch.device) -> bool:
    from torch.nn.attention import activate_flash_attention_impl

    generation = torch.cuda.get_device_capability(device)[0]
    if generation == 9 and find_spec("flash_attn_interface"):
        activate_flash_attention_impl("FA3")
    elif generation == 10 and find_spec("flash_attn") and find_spec("flash_attn.cute"):
        activate_flash_attention_impl("FA4")
    else:
        return False
    return True


@functools.cache
def _flash_lags_matmul() -> bool:
    """PyTorch's flash kernel for CPUs is tuned for AMX, and makes poor use of AVX-512's bf16 instructions."""
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def choose(
    queries: int, keys: int, device: torch.device, dtype: torch.dtype, head_size: int, biased: bool, fused: bool
) -> Backend:
    """The kernel for one segment."""
    if queries == 0:
        return TILED if fused and device.type == "cuda" else PLAIN
    if device.type != "cuda":
        if fused and dtype == torch.bfloat16 and min(queries, keys) >= MATMUL_MIN_TOKENS and _flash_lags_matmul():
            from dfm.ops.attention.matmul import CPU_MATMUL

            return CPU_MATMUL
        return CPU_FLASH
    if dtype == torch.bfloat16 and not biased and head_size % 8 == 0 and head_size <= 128:
        if _activate_newer_flash(device):
            return FLASH
        if min(queries, keys) >= CUDNN_MIN_TOKENS:
            return CUDNN
        if not fused:
            return FLASH
    return TILED if fused else PLAIN
