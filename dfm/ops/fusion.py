"""The three ways to run the pointwise ops: as written, compiled, or as Triton kernels."""

import ctypes
import functools
import math
import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dfm.errors import UserError
from dfm.ops import pointwise


@dataclass(frozen=True)
class Ops:
    modulate: Callable[..., Tensor] = pointwise.modulate
    gated_add: Callable[..., Tensor] = pointwise.gated_add
    mean_square: Callable[..., Tensor] = pointwise.mean_square
    norm_rope: Callable[..., Tensor] = pointwise.norm_rope
    gelu: Callable[..., Tensor] = pointwise.gelu
    fused: bool = False


def compile_once[T](function: Callable[..., T], varying: int | None = None, axes: int = 1) -> Callable[..., T]:
    """Compile once for all packs: the first `axes` of each tensor, or of the first `varying`, may change freely."""
    compiled = torch.compile(function, dynamic=False, fullgraph=True)

    def call(*arguments: Any) -> T:
        for argument in arguments[:varying]:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, list(range(min(axes, argument.ndim))))
        # Each op has a few variants for each model, and a process may build several models.
        with torch._dynamo.config.patch(recompile_limit=256):
            return compiled(*arguments)

    return call


def _gelu_by_sigmoid(x: Tensor) -> Tensor:
    """The same function, as (1 + tanh(u)) / 2 = sigmoid(2u). A CPU's vectorised tanh is far slower than its exp."""
    y = x.float()
    return (y * torch.sigmoid(math.sqrt(8 / math.pi) * (y + 0.044715 * y * y * y))).to(x.dtype)


@functools.cache
def compiled_ops() -> Ops:
    norm_rope = compile_once(pointwise.norm_rope)
    return Ops(
        modulate=compile_once(pointwise.modulate),
        gated_add=compile_once(pointwise.gated_add),
        mean_square=compile_once(pointwise.mean_square),
        # The gain's gradient is summed outside: Inductor compiles a sum over tokens anew when they pass 4,096.
        norm_rope=lambda x, gain, *rest: norm_rope(x, gain.expand_as(x), *rest),
        gelu=compile_once(_gelu_by_sigmoid),
        fused=True,
    )


@functools.cache
def kernel_ops() -> Ops:
    from dfm.ops.kernels import adaln, norm_rope

    return replace(
        compiled_ops(),
        modulate=adaln.modulate,
        gated_add=adaln.gated_add,
        norm_rope=norm_rope.norm_rope,
        gelu=pointwise.gelu,
    )


def can_compile() -> bool:
    """Both Triton and `torch.compile` build small extension modules."""
    return bool(shutil.which(os.environ.get("CXX", "g++"))) and Path(sysconfig.get_path("include"), "Python.h").exists()


def should_fuse(asked: bool | None, device: torch.device, repays_on_cpu: bool) -> bool:
    available = can_compile()
    if asked and not available:
        raise UserError(
            "model.compile=true needs g++, or the compiler that CXX names, and Python's headers; install them"
        )
    return available and (device.type == "cuda" or repays_on_cpu) if asked is None else asked


def select_ops(device: torch.device, fused: bool) -> Ops:
    if not fused:
        return Ops()
    if device.type == "cuda":
        return kernel_ops()
    _keep_freed_memory()
    return compiled_ops()


def _keep_freed_memory() -> None:
    """Have glibc reuse large blocks, as a GPU's allocator does. Otherwise each step faults all its pages in again."""
    libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)
