"""Each op alone on a GPU, forward and backward, in every form that we could run it: python -m benchmarks.ops"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.testing import do_bench

from dfm.ops import pointwise
from dfm.ops.attention import Segments, Sparse, backends
from dfm.ops.fusion import kernel_ops

TOKENS = 32760


def _randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def _milliseconds(function: Callable[[], Any]) -> float:
    return round(do_bench(function, warmup=10, rep=60, return_mode="median"), 3)


def _differentiated(op: Callable[..., Tensor], arguments: tuple[Any, ...], grad: Tensor) -> None:
    inputs = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    torch.autograd.grad(op(*arguments), inputs, grad)


def pointwise_times(heads: int, ffn: int) -> Iterator[tuple[str, dict[str, float]]]:
    width, owners = heads * 128, torch.arange(TOKENS, device="cuda") * 4 // TOKENS
    x, y, table = _randn(TOKENS, width), _randn(TOKENS, width), partial(_randn, 4, width, dtype=torch.float32)
    rotation = pointwise.rope_rotation(torch.randint(50, (TOKENS, 3), device="cuda"), 128)
    cases = {
        "modulate": (x, table(), table(), owners, 1e-6),
        "gated_add": (x, y, table(), owners),
        "norm_rope": (_randn(TOKENS, heads, 128), _randn(heads, 128), rotation, None, False, 1e-6),
        "gelu": (_randn(TOKENS, ffn),),
    }
    for name, arguments in cases.items():
        forms = {
            "ours": getattr(kernel_ops(), name),
            "compiled": torch.compile(getattr(pointwise, name), dynamic=False),
        }
        grad = torch.randn_like(arguments[0])
        times = {form: _milliseconds(partial(_differentiated, op, arguments, grad)) for form, op in forms.items()}
        yield f"{name} at width {width}", times


def _attention(backend: backends.Backend, segments: Segments) -> float:
    q, grad = torch.randn(2, sum(segments.queries), 12, 128, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, sum(segments.keys), 12, 128, device="cuda", dtype=torch.bfloat16)
    inputs = q, k, v, None, segments
    return _milliseconds(lambda: backend.backward(grad, *inputs, backend.forward(*inputs)))


def attention_times() -> Iterator[tuple[str, dict[str, float]]]:
    kernels = {"cudnn": backends.CUDNN, "flash": backends.FLASH, "tiled": backends.TILED}
    shapes = [(1, TOKENS, TOKENS), (21, 1560, 1560), (1, 1560, 1560), (1, 1024, 1024), (64, 512, 512), (128, 256, 256)]
    for count, queries, keys in [*shapes, (1, TOKENS, 129), (1, TOKENS, 512), (21, 1560, 129), (21, 1560, 512)]:
        segments = Segments((queries,) * count, (keys,) * count)
        times = {name: _attention(kernel, segments) for name, kernel in kernels.items()}
        yield f"attention of {count} x {queries} queries to {keys} keys", times
    sparse = Sparse.of((21, 30, 52), 0.125, fused=True, device_type="cuda")
    yield (
        f"attention at density 0.125 over {TOKENS} tokens",
        {"tiled": _attention(sparse, Segments((TOKENS,), (TOKENS,)))},
    )


def main() -> None:
    print(json.dumps(dict([*pointwise_times(12, 8960), *pointwise_times(40, 13824), *attention_times()])))


if __name__ == "__main__":
    main()
