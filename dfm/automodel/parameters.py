"""This rank's parameters: fp32 masters that the optimizer updates, and the copies that the model computes with.

TP splits a parameter first, as the model's plan says, and FSDP then splits the first axis of each part.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard

from dfm.automodel.mesh import Mesh
from dfm.automodel.nemo import MeshContext, ModelParallelizer, get_fsdp_dp_mesh
from dfm.models.build import Weights
from dfm.models.packed import PackedModel, Region


class Parameters(ABC):
    """Masters and frozen weights are plain local tensors by parameter name, so a step pays for no DTensor dispatch."""

    masters: dict[str, Tensor]
    frozen: dict[str, Tensor]

    def __init__(self, model: PackedModel, mesh: Mesh) -> None:
        self.model, self.mesh = model, mesh
        # With TP as the outer axis, plain `Shard` placements describe the nested split.
        ranks = mesh.context.device_mesh.mesh
        ranks = ranks.view(mesh.context.dp_replicate_size, -1, mesh.context.tp_size).permute(2, 0, 1)
        self._holders = DeviceMesh(mesh.storage_device.type, ranks, _init_backend=False)  # [TP, replicas, shards]

    @staticmethod
    def place(model: PackedModel, mesh: Mesh) -> "Parameters":
        """Give a model on the meta device its memory, with values still to be filled in."""
        return Sharded(model, mesh) if mesh.shards is not None or mesh.offload else Whole(model, mesh)

    @abstractmethod
    def expect_backward(self, last: bool) -> None:
        """Say whether the next backward pass is the step's last."""

    @abstractmethod
    def take_gradients(self) -> dict[str, Tensor]:
        """The masters' fp32 gradients, summed over micro-batches and over data- and context-parallel ranks."""

    @abstractmethod
    def publish(self) -> None:
        """Have the model compute with the masters' present values."""

    def fill(self, tensors: Mapping[str, Tensor], source: Weights) -> None:
        """Read this rank's region of each tensor that is laid out like the parameter of its name."""
        for name, tensor in tensors.items():
            if tensor.numel():
                tensor.copy_(source.read(name, self.region(name, tensor)))

    def region(self, name: str, shard: Tensor) -> Region:
        """Where this rank's shard lies in the full parameter."""
        rows, *others = self.model.region(name)
        first = rows.start
        if (shards := self.mesh.shards) is not None:
            first += shards.rank() * math.ceil((rows.stop - rows.start) / shards.size())
        return slice(first, first + len(shard)), *others

    def distributed(self, tensors: Mapping[str, Tensor]) -> dict[str, DTensor]:
        """The same memory, labelled with where it lies in the full tensors."""
        labelled = {}
        for name, tensor in tensors.items():
            axis, full = self.model.split_axis(name), torch.empty(self.model.full_shapes[name], device="meta")
            placements = [Replicate() if axis is None else Shard(axis), Replicate(), Shard(0)]
            labelled[name] = DTensor.from_local(
                tensor, self._holders, placements, shape=full.shape, stride=full.stride()
            )
        return labelled

    def _or_zeros(self, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """As in Megatron, a parameter that a step did not use has a zero gradient, and its moments still decay."""
        masters = self.masters.items()
        return {name: gradients[name] if name in gradients else torch.zeros_like(master) for name, master in masters}


class BlockParallelizer(ModelParallelizer):
    """One FSDP unit a block and one for the rest. The model has its TP, CP and recomputation already."""

    def parallelize(self, model: PackedModel, context: MeshContext, /) -> PackedModel:
        mesh = get_fsdp_dp_mesh(context.device_mesh)
        precision, offload = context.strategy_config.mp_policy, context.strategy_config.offload_policy
        self._apply_fsdp_sharding(model.blocks, mesh, precision, offload)
        self._fully_shard_module(
            model, mesh=mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=False
        )
        return model


class Sharded(Parameters):
    """FSDP2 holds the masters, and gathers a block's compute copies while it runs."""

    def __init__(self, model: PackedModel, mesh: Mesh) -> None:
        super().__init__(model, mesh)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else model.dtype)
        BlockParallelizer().parallelize(model, mesh.context)
        self._units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for unit in self._units:  # each loss is already a share of the global mean, so gradients add up
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        model.to_empty(device=mesh.storage_device)
        self._trained = {name: shard for name, shard in model.named_parameters() if shard.requires_grad}
        self.masters = {name: _local(shard) for name, shard in self._trained.items()}
        self.frozen = {name: _local(shard) for name, shard in model.named_parameters() if not shard.requires_grad}

    def expect_backward(self, last: bool) -> None:
        # Every micro-batch is reduce-scattered, which keeps gradients sharded; replicas meet once a step.
        for unit in self._units:
            unit.set_requires_all_reduce(last, recurse=False)

    def take_gradients(self) -> dict[str, Tensor]:
        gradients = {name: _local(shard.grad) for name, shard in self._trained.items() if shard.grad is not None}
        for shard in self._trained.values():
            shard.grad = None
        return self._or_zeros(gradients)

    def publish(self) -> None:
        for unit in self._units:
            unit.reshard()


class Whole(Parameters):
    """With no rank to share the weights with, FSDP would only copy them back and forth in every pass."""

    def __init__(self, model: PackedModel, mesh: Mesh) -> None:
        super().__init__(model, mesh)
        model.to(model.dtype).to_empty(device=mesh.device)
        self.masters, self.frozen = {}, {}
        self._copies: list[Tensor] = []
        self._gradients: dict[str, Tensor] = {}
        for name, parameter in model.named_parameters():
            (self.masters if parameter.requires_grad else self.frozen)[name] = parameter.detach()
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(_accumulate, self._gradients, name))
                if parameter.dtype != torch.float32:
                    self._copies.append(parameter.detach())
                    self.masters[name] = torch.empty_like(parameter, dtype=torch.float32)

    def expect_backward(self, last: bool) -> None:
        """There is no one to reduce with."""

    def take_gradients(self) -> dict[str, Tensor]:
        gradients = self._or_zeros(self._gradients)
        self._gradients.clear()
        return gradients

    def publish(self) -> None:
        if self._copies:
            torch._foreach_copy_(self._copies, list(self.masters.values()))


def _accumulate(sums: dict[str, Tensor], name: str, parameter: nn.Parameter) -> None:
    """Move a gradient into its fp32 sum as soon as it is ready, so that the bf16 gradients never exist all at once."""
    gradient, parameter.grad = parameter.grad, None
    assert gradient is not None
    sums[name] = sums[name].add_(gradient) if name in sums else gradient.float()


def _local(shard: Tensor) -> Tensor:
    assert isinstance(shard, DTensor)
    return shard._local_tensor.detach()
