"""A step's arithmetic and traffic, and a rough time for it that serves to rank layouts."""

from dataclasses import dataclass
from typing import NamedTuple

from dfm.training.memory import GIB, Recomputation, host_bytes
from dfm.training.share import Share

_LINK_EFFICIENCY = 0.7
_UNHIDDEN = 0.1  # of the traffic that overlaps with compute
_HOST_RATE = 20e9  # bytes a second, over PCIe and through Adam on the CPU


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: float  # bytes that CUDA reports
    flops: float  # assumed to be sustained, in bf16: 40 to 45% of the dense peak
    nvlink: float  # bytes a second, each way
    nvlink_gpus: int
    network: float  # bytes a second for each GPU, beyond NVLink


GPUS = {
    "h100": Gpu("H100", 79 * GIB, 450e12, 450e9, 8, 50e9),
    "h200": Gpu("H200", 139 * GIB, 450e12, 450e9, 8, 50e9),
    "b200": Gpu("B200", 178 * GIB, 900e12, 900e9, 8, 50e9),
    "gb200": Gpu("GB200", 184 * GIB, 1000e12, 900e9, 72, 50e9),
    "gb300": Gpu("GB300", 276 * GIB, 1100e12, 900e9, 72, 100e9),
}


class Flops(NamedTuple):
    """Of a step, over all GPUs."""

    model: float
    repeated: float  # by recomputation, and on the empty heads that even out context-parallel ranks


class Traffic(NamedTuple):
    """Bytes that one GPU sends in a step."""

    tensor: float
    context: float
    pipeline: float
    sharding: float  # gathering weights and reducing gradients among the ranks that share a copy of the state
    replicas: float  # summing gradients over those copies
    host: float


def count_flops(share: Share, recomputation: Recomputation) -> Flops:
    """The mean over the dataset. Samples of mixed sizes are taken to fill their packs."""
    architecture, (_, mean, variance) = share.architecture, share.lengths
    samples = share.microbatches * share.dp * (share.pack_tokens / mean if variance else share.pack_tokens // mean)
    # Of the mean sample. Only self-attention is not linear in the tokens.
    attention = 4 * architecture.hidden_size * (mean**2 + variance)
    model = architecture.flops(round(mean)) + 3 * architecture.num_layers * 4 * architecture.hidden_size * variance
    block = model / 3 / architecture.num_layers  # one forward pass
    rerun = share.pp * (recomputation.full * block + recomputation.selective * (block - attention))
    empty = (share.exchanged / share.split - 1) * attention * share.pp * (3 * share.depth + recomputation.full)
    return Flops(samples * model, samples * (rerun + empty))


def count_traffic(share: Share, recomputation: Recomputation) -> Traffic:
    config, rerun = share.config, recomputation.full + recomputation.selective
    # In each pass, each of three branches gathers and scatters, or all-reduces, which moves as much.
    passes = 6 * (2 * share.depth + rerun)
    if config.model.sequence_parallel and share.fused:  # the gathered inputs are rebuilt, and not kept
        passes += 3 * (share.depth - rerun)
    tensor = passes * _sent(share.gathered, share.tp)
    context = 4 * (2 * share.depth + rerun) * _sent(share.exchanged, share.cp)
    pipeline = min(2, share.pp - 1) * (share.stream + share.context) * 4 / share.element

    gathers = 2 * share.microbatches * share.held if "params" in share.sharded else share.trained
    reductions = share.trained * (share.microbatches if "grads" in share.sharded else 1)
    states = share.element * gathers + 4 * reductions
    unsplit = min(share.trained, share.architecture.outer_parameters) * config.model.sequence_parallel
    return Traffic(
        tensor=share.microbatches * tensor + 2 * _sent(4 * unsplit, share.tp),
        context=share.microbatches * context,
        pipeline=share.microbatches * pipeline,
        sharding=_sent(states, share.shards),
        replicas=2 * _sent(4 * share.trained / share.shards, share.replicas),
        host=4 * (gathers + reductions) / share.shards * config.fsdp.cpu_offload,
    )


def _sent(size: float, ranks: int) -> float:
    return size * (ranks - 1) / ranks


def step_seconds(share: Share, flops: Flops, traffic: Traffic, gpu: Gpu) -> float:
    """An estimate: activations' traffic waits its turn, and that of weights and gradients mostly hides."""

    def seconds(size: float, span: int, stride: int) -> float:
        """Over every `stride`th of `span` GPUs. A ring leaves an NVLink domain by all its members' ports."""
        local = max(1, gpu.nvlink_gpus // stride)
        rate = gpu.nvlink if span <= gpu.nvlink_gpus else min(gpu.nvlink, local * gpu.network)
        return size / (_LINK_EFFICIENCY * rate)

    pack_ranks, holders = share.tp * share.cp, share.tp * share.shards
    slowest_stage = share.depth * share.pp / share.architecture.num_layers
    compute = slowest_stage * sum(flops) / share.ranks / gpu.flops
    exposed = (
        seconds(traffic.tensor, share.tp, 1)
        + seconds(traffic.context, pack_ranks, gpu.nvlink_gpus)  # an all-to-all is no ring
        + seconds(traffic.pipeline, share.ranks, gpu.nvlink_gpus)
    )
    busy = (compute + exposed) * (1 + (share.pp - 1) / share.microbatches)
    states = seconds(traffic.sharding, holders, share.tp) + seconds(traffic.replicas, holders * share.replicas, holders)
    cover = compute if "grads" in share.sharded else compute / share.microbatches
    return busy + max(_UNHIDDEN * states, states - cover) + (traffic.host + 2 * host_bytes(share)) / _HOST_RATE
