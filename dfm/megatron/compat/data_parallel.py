"""Megatron's data-parallel wrappers, taught that a block reads some of its children's weights without calling them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallelV1

from dfm.models.packed import PackedBlock, PackedModel


def _outside_blocks(model: PackedModel) -> list[Any]:
    return [parameter for name, parameter in model.named_parameters() if not name.startswith("blocks.")]


class BlockwiseDataParallel(DistributedDataParallel):
    """Megatron waits for a parameter's overlapped all-gather when the module that owns it is called, so a norm gain
    would be read while stale. This waits for all of a block's parameters when the block is called."""

    def __init__(self, module: Any, **options: Any) -> None:
        model = module.model
        # Buckets are gathered in order of registration, and the first call waits for all that is outside the blocks.
        model.blocks = model._modules.pop("blocks")
        super().__init__(module=module, **options)

    def enable_forward_pre_hook(self) -> None:
        model = self.module.model
        units = {model: _outside_blocks(model)} | {block: block.parameters() for block in model.blocks.values()}
        for unit, parameters in units.items():
            buckets = dict.fromkeys(self.param_to_bucket_group[p] for p in parameters if p.requires_grad)
            self.remove_forward_pre_hook_handles[unit] = unit.register_forward_pre_hook(partial(self._await, buckets))

    def disable_forward_pre_hook(self, param_sync: bool = True) -> None:
        while self.remove_forward_pre_hook_handles:
            self.remove_forward_pre_hook_handles.popitem()[1].remove()
        if param_sync:
            self.start_param_sync(force_sync=True)

    def _await(self, buckets: Any, *call: Any) -> None:
        for bucket in buckets:
            self._finish_param_sync_for_bucket_group(bucket)


class LoneDataParallel(DistributedDataParallel):
    """With one data-parallel rank, Megatron still reduces and gathers the whole model, and gloo copies it to do so.
    This also saves two passes over the gradients: a step's first ones overwrite the buffer, which is never cleared."""

    def zero_grad_buffer(self) -> None:
        self.stale = set(self.params_with_grad)

    def _make_backward_post_hook(self, parameter: Any) -> Callable[..., None]:
        def collect(*unused: Any) -> None:
            if parameter.grad is not None:
                (torch.Tensor.copy_ if parameter in self.stale else torch.Tensor.add_)(
                    parameter.main_grad, parameter.grad
                )
                self.stale.discard(parameter)
                parameter.grad = None

        return collect

    def finish_grad_sync(self, force_all_reduce: bool = False) -> None:
        for parameter in self.stale:
            parameter.main_grad.zero_()

    def _start_bucket_group_param_sync(self, bucket_group: Any, force_sync: bool) -> None:
        pass


class BlockwiseFsdp(FullyShardedDataParallelV1):
    """Shards a model that is still on the meta device, and leaves its values for the caller to fill in."""

    def __init__(self, module: Any, device: torch.device, **options: Any) -> None:
        model = module.model
        for owner in model.modules():
            owner.reset_parameters = lambda: None  # every rank would draw every weight, to keep its share
        super().__init__(module=module, device=device, fsdp_unit_modules=[PackedBlock], **options)
        outside = [parameter.orig_param for parameter in _outside_blocks(model)]
        model.register_forward_pre_hook(lambda *call: self.module.all_gather_and_wait_parameters_ready(outside))

    def release(self) -> None:
        """The garbage collector cannot see through these hooks, so they would keep the model alive after its run."""
        for hook in self.module.grad_acc_hooks.values():
            hook.remove()
