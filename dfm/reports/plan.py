"""`dfm plan` as a function. It needs no GPU, and imports torch only to look into a pretrained pipeline."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfm.config.checks import check, data_parallel_size
from dfm.config.schema import Config
from dfm.errors import UserError
from dfm.grid import token_counts
from dfm.models.architecture import Architecture
from dfm.reports.plan_generation import Generation, generation_memory
from dfm.reports.plan_speed import GPUS, Flops, Gpu, Traffic, count_flops, count_traffic, step_seconds
from dfm.training.memory import GIB, Memory, Recomputation, estimate, least_recomputation, usable_bytes
from dfm.training.origin import check_divisible, resolve_model
from dfm.training.run_folder import RunFolder
from dfm.training.share import Share

BEST = 5


@dataclass(frozen=True)
class Layout:
    overrides: dict[str, Any]  # what turns the given config into this layout
    share: Share
    recomputation: Recomputation
    memory: Memory
    usable: float  # bytes
    flops: Flops
    traffic: Traffic
    estimated_step_s: float

    @property
    def fits(self) -> bool:
        return self.memory.total <= self.usable


@dataclass(frozen=True)
class Plan:
    gpu: Gpu
    given: Layout
    best: list[Layout]  # those that fit, the fastest first; all train on the same batches as `given`
    generation: Generation  # of the longest sample


def plan(config: Config, gpus: int, gpu: str = "h100", gpu_memory_gib: float | None = None) -> Plan:
    """Count a config's memory, FLOPs and traffic on `gpus` GPUs of a type, and search for better layouts.

    `gpu_memory_gib` replaces the type's memory. A config without `dataset.path` is planned for its mock samples.
    """
    device = _device(gpus, gpu, gpu_memory_gib)
    model, load = config.model, config.checkpoint.load
    if load and RunFolder(load).checkpoints():
        model = model.model_copy(update={"pretrained": str(load)})
    architecture, origin = resolve_model(model)
    architecture, shapes = _with_data(config, architecture, is_new=not origin.named)
    lengths = token_counts(shapes)
    check_divisible(config.model, architecture)
    data_parallel_size(config, gpus)
    share = Share.of(config, architecture, gpus, lengths, fused=config.model.compile is not False)
    if share.pack_tokens < lengths.max():
        raise UserError(f"the longest sample has {lengths.max()} tokens; raise dataset.task_encoder_seq_length to that")

    others = (_lay_out(other, device, overrides) for overrides, other in _alternatives(share, device))
    best = sorted((it for it in others if it.fits), key=lambda it: (it.estimated_step_s, len(it.overrides)))
    longest = tuple(shapes[lengths.argmax()].tolist())
    return Plan(device, _lay_out(share, device, {}), best[:BEST], generation_memory(architecture, longest))


def _device(gpus: int, gpu: str, memory_gib: float | None) -> Gpu:
    if not 1 <= gpus <= 100_000:
        raise UserError(f"--gpus is {gpus}; give the number of GPUs, from 1 to 100,000")
    if gpu.lower() not in GPUS:
        raise UserError(f"--gpu {gpu} is unknown; choose one of {', '.join(GPUS)}, and set its size with --gpu-memory")
    if memory_gib is not None and not 0 < memory_gib < 10_000:
        raise UserError(f"--gpu-memory is {memory_gib:g}; give one GPU's memory in GiB, such as 24")
    return replace(GPUS[gpu.lower()], memory=memory_gib * GIB) if memory_gib else GPUS[gpu.lower()]


def _with_data(config: Config, architecture: Architecture, is_new: bool) -> tuple[Architecture, NDArray[np.int64]]:
    """The architecture as the run would have it, and the latent T, H, W of each sample."""
    if not config.dataset.path:
        return architecture, np.array(config.dataset.mock_shapes)
    from dfm.data.blend import Blend

    blend = Blend.open(config.dataset.path)
    shapes = np.concatenate([split.shapes for split in (*(share.samples for share in blend.train), *blend.validation)])
    return architecture.fitted_to(blend.encoders) if is_new else architecture, shapes


def _lay_out(share: Share, gpu: Gpu, overrides: dict[str, Any]) -> Layout:
    recomputation = least_recomputation(share, gpu.memory)
    flops, traffic = count_flops(share, recomputation), count_traffic(share, recomputation)
    memory, usable = estimate(share, recomputation), usable_bytes(gpu.memory, share.ranks)
    return Layout(
        overrides, share, recomputation, memory, usable, flops, traffic, step_seconds(share, flops, traffic, gpu)
    )


def _alternatives(share: Share, gpu: Gpu) -> Iterator[tuple[dict[str, Any], Share]]:
    """Each layout that `dfm train` accepts on top of the config, with the same engine and the same global batch."""
    config, heads = share.config, share.architecture.num_attention_heads
    is_megatron, batch, sizes = config.engine == "megatron", share.dp * share.microbatches, _divisors(share.ranks)
    for tp, cp, pp in product(sizes, sizes, sizes if is_megatron else [1]):
        if share.ranks % (tp * cp * pp) or tp > gpu.nvlink_gpus or tp * cp > heads:
            continue
        dp = share.ranks // (tp * cp * pp)
        layout = {
            "model.tensor_model_parallel_size": tp,
            "model.sequence_parallel": tp > 1,
            "model.context_parallel_size": cp,
            "model.pipeline_model_parallel_size": pp,
            "model.recompute_granularity": "auto",
            "model.recompute_method": None,
            "model.recompute_num_layers": None,
            "train.global_batch_size": config.train.global_batch_size if dp == share.dp else batch,
        }
        for sharding in _shardings(is_megatron, dp, cp):
            overrides, other = _overridden(config, layout | sharding)
            with suppress(UserError):
                data_parallel_size(other, share.ranks)
                check_divisible(other.model, share.architecture)
                check(other)
                yield overrides, replace(share, config=other)


def _shardings(is_megatron: bool, dp: int, cp: int) -> list[dict[str, Any]]:
    if is_megatron:
        return [{"ddp.use_megatron_fsdp": sharded} for sharded in ((False, True) if dp * cp > 1 else (False,))]
    on_gpu = [{"fsdp.replicas": replicas, "fsdp.cpu_offload": False} for replicas in _divisors(dp)]
    return [*on_gpu, {"fsdp.replicas": 1, "fsdp.cpu_offload": True}]


def _overridden(config: Config, values: dict[str, Any]) -> tuple[dict[str, Any], Config]:
    """The values that change something, and the config with them."""
    changes = {}
    for key, value in values.items():
        name, _, field = key.partition(".")
        if getattr(getattr(config, name), field) != value:
            changes[key] = value
            config = config.updated(name, **{field: value})
    return changes, config


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
