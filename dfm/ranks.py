"""This process's place among those that `torchrun` started. A plain `python` is rank 0 of 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dfm.errors import UserError

if TYPE_CHECKING:
    import torch


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def device() -> "torch.device":
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def least[T: float](value: T) -> T:
    """The smallest of all ranks' values. Call on every rank."""
    import torch.distributed as dist

    if not dist.is_initialized():
        return value
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return min(values)


@contextmanager
def process_group(timeout_minutes: float = 30) -> Iterator[None]:
    """Join the other ranks, unless the caller already has: NCCL for GPU tensors, and gloo for CPU tensors."""
    from datetime import timedelta

    import torch
    import torch.distributed as dist

    backend = "gloo"
    if device().type == "cuda":
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device())  # Bridge and AutoModel leave this to whoever made the group
        if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
            # Packs differ in size, and with fixed segments a nearly full GPU would run out through fragmentation.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    if dist.is_initialized():
        present = dist.get_backend_config()
        if "cpu:" not in present or (device().type == "cuda" and "cuda:nccl" not in present):
            raise UserError(f'dfm cannot work over the process group {present}; call init_process_group("{backend}")')
        yield
        return
    store = None
    if world_size() == 1:
        store = dist.HashStore()  # a lone process has no one to meet, so it listens on loopback at most
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    timeout = timedelta(minutes=timeout_minutes)
    dist.init_process_group(backend, store=store, rank=rank(), world_size=world_size(), timeout=timeout)
    try:
        yield
    except BaseException:
        if world_size() == 1:  # with peers, tearing down could wait for ever on a collective that they never join
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
