"""AutoModel's mesh and parallelizer, imported without Megatron.

AutoModel tries to import Megatron-FSDP for another of its strategies. That loads all of Megatron-Core, with seconds of
delay and a page of warnings, so it is hidden for the length of the import.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    if package in sys.modules:
        yield
        return
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]


with _hidden("megatron_fsdp"):
    from nemo_automodel.components.distributed import FSDP2Config, MeshContext, ModelParallelizer, ParallelismSizes
    from nemo_automodel.components.distributed.mesh_utils import get_flat_mesh, get_fsdp_dp_mesh

__all__ = ["FSDP2Config", "MeshContext", "ModelParallelizer", "ParallelismSizes", "get_flat_mesh", "get_fsdp_dp_mesh"]
