"""How much memory one rank needs, by part, and the least recomputation that fits."""

import math
from dataclasses import astuple, dataclass

from dfm.config.schema import Config
from dfm.models.architecture import Architecture

USABLE_SHARE = 0.95
"""Of a GPU's memory. The rest goes to the CUDA context, library workspaces and fragmentation."""


@dataclass(frozen=True)
class Recomputation:
    """In each pipeline stage, the first `full` blocks run again whole, and the next `selective` all but attention."""

    full: int = 0
    selective: int = 0


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest rank."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    working: float

    @property
    def total(self) -> float:
        return sum(astuple(self))


def stage_depth(config: Config, architecture: Architecture) -> int:
    return math.ceil(architecture.num_layers / config.model.pipeline_model_parallel_size)


def estimate(
    config: Config, architecture: Architecture, tokens: int, ranks: int, recomputation: Recomputation
) -> Memory:
    model, size = config.model, 2 if config.precision == "bf16" else 4
    tp, cp, pp = model.tensor_model_parallel_size, model.context_parallel_size, model.pipeline_model_parallel_size
    width, ffn, depth = architecture.hidden_size, architecture.ffn_hidden_size, stage_depth(config, architecture)

    block = architecture.block_parameters / tp
    held = depth * block + architecture.outer_parameters
    trained = depth * config.lora.rank * (18 * width + 2 * ffn) if config.lora.rank else held
    shards = ranks // (tp * pp * config.fsdp.replicas)
    moments = 8 + 4 * (config.ema.decay is not None)
    if config.engine == "megatron" and not config.ddp.use_megatron_fsdp:
        weights, gradients = size * held, 4 * trained
        optimizer = (moments + 4 * (size == 2)) * trained / shards
    else:  # only the blocks in use, and what is outside the blocks, are gathered
        resident = 0 if config.fsdp.cpu_offload else 1 / shards
        weights = size * (2 * block + architecture.outer_parameters) + size * (held - trained) * resident
        gradients = 4 * (block + trained * resident)
        optimizer = (moments + 4) * trained * resident

    # One activation of the model's width: as the residual stream holds it, and as a rank's own heads do.
    split = size * width * math.ceil(tokens / cp) / tp
    stream = split if model.sequence_parallel else split * tp
    hidden = split * ffn / width
    # Kept: each branch's input and both gated outputs; q, k, v, the cross-attention q and both results; the MLP's
    # hidden layer. Under CP, the exchanged q, k and result too.
    whole = 5 * stream + (9 if cp > 1 else 6) * split + hidden
    kept = depth - recomputation.full - recomputation.selective
    packs_in_flight = min(pp, (config.train.global_batch_size or 1) * tp * cp * pp // ranks or 1)
    saved = kept * whole + recomputation.selective * (stream + 2 * split) + recomputation.full * stream
    rerun = whole + 3 * (stream + split) if kept < depth else 0
    return Memory(weights, gradients, optimizer, packs_in_flight * saved, rerun + 3 * hidden + 2 * stream)


def least_recomputation(
    config: Config, architecture: Architecture, tokens: int, ranks: int, device_bytes: float
) -> Recomputation:
    """What the config asks for or, under `auto`, the cheapest choice that fits. If none does, the smallest."""
    model, depth = config.model, stage_depth(config, architecture)
    if model.recompute_granularity != "auto":
        count = (model.recompute_num_layers or 0) if model.recompute_method == "block" else depth
        return Recomputation(**{model.recompute_granularity: count} if model.recompute_granularity else {})
    ladder = [Recomputation(0, count) for count in range(depth)]
    ladder += [Recomputation(count, depth - count) for count in range(depth + 1)]
    budget = USABLE_SHARE * device_bytes
    fitting = (rung for rung in ladder if estimate(config, architecture, tokens, ranks, rung).total <= budget)
    return next(fitting, ladder[-1])
