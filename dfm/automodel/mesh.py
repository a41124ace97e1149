"""AutoModel's device mesh, and this rank's place in it."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from dfm.automodel.nemo import FSDP2Config, MeshContext, ParallelismSizes, get_flat_mesh, get_fsdp_dp_mesh
from dfm.ops.parallel import Parallel
from dfm.training.job import Job


@dataclass(frozen=True)
class Mesh:
    context: MeshContext
    data: DeviceMesh  # the ranks that read different packs
    fsdp: DeviceMesh  # [replicas,] shards; the shards span data- and context-parallel ranks
    parallel: Parallel
    device: torch.device
    offload: bool

    @classmethod
    def build(cls, job: Job) -> Self:
        config, device, offload = job.config, job.device, job.config.fsdp.cpu_offload
        strategy = FSDP2Config(
            # The model keeps timesteps, modulation and RoPE in fp32, so FSDP must not cast what passes through it.
            mp_policy=MixedPrecisionPolicy(job.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy(),
        )
        sizes = ParallelismSizes(
            dp_replicate_size=config.fsdp.replicas,
            tp_size=config.model.tensor_model_parallel_size,
            cp_size=config.model.context_parallel_size,
        )
        context = MeshContext.build(strategy_config=strategy, parallelism_sizes=sizes)
        whole, fsdp = context.device_mesh, get_fsdp_dp_mesh(context.device_mesh)
        for group in (*whole.get_all_groups(), *fsdp.get_all_groups()):
            group.set_timeout(timedelta(minutes=config.dist.distributed_timeout_minutes))
        parallel = Parallel(_group(whole, "tp"), _group(whole, "cp"), config.model.sequence_parallel)
        return cls(context, get_flat_mesh(whole, "dp"), fsdp, parallel, device, offload)

    @property
    def shards(self) -> ProcessGroup | None:
        """The ranks that hold one copy of this TP rank's weights between them."""
        return _group(self.fsdp, self.fsdp.ndim - 1)

    @property
    def storage_device(self) -> torch.device:
        """Where master weights, gradients and optimizer state live."""
        return torch.device("cpu") if self.offload else self.device


def _group(mesh: DeviceMesh, axis: str | int) -> ProcessGroup | None:
    group = mesh.get_group(axis)
    return group if group.size() > 1 else None
