"""Run Megatron, which names CUDA throughout, on a CPU. Only its own modules see the altered `torch`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any, Self

import torch
from torch import nn
from torch.distributed import DeviceMesh

from dfm.megatron.compat.imports import megatron_modules

CPU = torch.device("cpu")


class _Altered:
    def __init__(self, original: Any, **changes: Any) -> None:
        vars(self).update(changes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _Stream:
    """Work on a CPU is done when its call returns, so there is never anything to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    wait = wait_stream = wait_event = __init__

    def record_event(self) -> Self:
        return self


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, **kwargs: factory(*args, **kwargs | {"device": CPU})


def redirect_cuda() -> None:
    cuda = _Altered(
        torch.cuda,
        is_available=lambda: True,
        current_device=lambda: CPU,
        synchronize=_nothing,
        Stream=_Stream,
        current_stream=_Stream,
        stream=nullcontext,
        is_current_stream_capturing=lambda: False,
        get_rng_state=_nothing,
        set_rng_state=_nothing,
    )
    altered = _Altered(torch, cuda=cuda, tensor=_on_cpu(torch.tensor), zeros=_on_cpu(torch.zeros))
    for module in megatron_modules():
        if vars(module).get("torch") is torch:
            vars(module)["torch"] = altered
    _redirect_fsdp(altered)


def _redirect_fsdp(altered: _Altered) -> None:
    def mesh_from_group(groups: Any, device_type: str, **options: Any) -> DeviceMesh:
        return DeviceMesh.from_group(groups, "cpu", **options)

    adapter, fsdp, buffers = (
        vars(import_module(f"megatron.core.distributed.fsdp.{name}"))
        for name in ("mcore_adapter_v1", "src.megatron_fsdp.megatron_fsdp", "src.megatron_fsdp.param_and_grad_buffer")
    )
    adapter["DeviceMesh"] = _Altered(DeviceMesh, from_group=mesh_from_group)
    fsdp["torch"] = _Altered(altered, device=lambda name: CPU)
    buffers["check_gpu_memory"] = buffers["validate_uneven_dtensor"] = _nothing  # both only look, at the GPU


@contextmanager
def passing_for_cuda(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """The distributed optimizer tells precisions apart by comparing `type()` with the names of CUDA tensor types."""
    on_cpu = [parameter for parameter in parameters if parameter.is_cpu]
    for parameter in on_cpu:
        name = parameter.type().replace("torch.", "torch.cuda.")
        vars(parameter)["type"] = lambda name=name: name
    try:
        yield
    finally:
        for parameter in on_cpu:
            del vars(parameter)["type"]
