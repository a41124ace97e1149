"""How much memory one rank needs, by part, and the least recomputation that fits."""

from dataclasses import dataclass
from typing import NamedTuple

from dfm.training.share import Share

GIB = 2**30


@dataclass(frozen=True)
class Recomputation:
    """In each pipeline stage, the first `full` blocks run again whole, and the next `selective` all but attention."""

    full: int = 0
    selective: int = 0


class Memory(NamedTuple):
    """Bytes on the fullest rank, at its fullest moment."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    working: float

    @property
    def total(self) -> float:
        return sum(self)


def usable_bytes(device_bytes: float, ranks: int) -> float:
    """The rest goes to fragmentation, which was 5% on an H100, the CUDA context, and NCCL's buffers."""
    return 0.93 * device_bytes - 2 * GIB * (ranks > 1)


def least_recomputation(share: Share, device_bytes: float) -> Recomputation:
    """What the config asks for or, under `auto`, the cheapest choice that fits. If none does, the smallest."""
    model, depth = share.config.model, share.depth
    if model.recompute_granularity != "auto":
        count = (model.recompute_num_layers or 0) if model.recompute_method == "block" else depth
        return Recomputation(**{model.recompute_granularity: count} if model.recompute_granularity else {})
    ladder = [Recomputation(0, count) for count in range(depth)]
    ladder += [Recomputation(count, depth - count) for count in range(depth + 1)]
    budget = usable_bytes(device_bytes, share.ranks)
    return min(ladder, key=lambda rung: max(budget, estimate(share, rung).total))


def estimate(share: Share, recomputation: Recomputation) -> Memory:
    """The backward pass frees activations and may allocate gradients, so the peak is where a run of like blocks starts
    or ends."""
    weights, gradients, optimizer = (0.0, 0.0, 0.0) if share.config.fsdp.cpu_offload else _states(share)
    kinds, copies = _block_kinds(share), _passing_copies(share)
    counts = recomputation.full, recomputation.selective, share.depth - recomputation.full - recomputation.selective
    one_pack = sum(count * kind.saved for count, kind in zip(counts, kinds, strict=True))
    carried = share.stream * 4 / share.element if share.pp > 1 else 0
    other_packs = (min(share.pp, share.microbatches) - 1) * (one_pack + carried)
    # AutoModel frees the gradients after each step, so they return block by block in its first backward pass.
    absent = gradients / share.depth if share.config.engine == "automodel" and share.microbatches == 1 else 0

    moments, blocks, saved = [], 0, other_packs + carried
    for count, kind in zip(counts, kinds, strict=True):
        for left in (1, count) if count else ():
            present, activations = gradients - absent * (blocks + left), saved + left * kind.saved
            moments.append(Memory(weights, present, optimizer, activations, kind.working + copies))
        blocks, saved = blocks + count, saved + count * kind.saved
    return max(moments, key=sum)


def host_bytes(share: Share) -> float:
    """What `fsdp.cpu_offload` keeps in host memory for each rank."""
    return sum(_states(share)) if share.config.fsdp.cpu_offload else 0


def _states(share: Share) -> tuple[float, float, float]:
    """Compute copies of the weights, fp32 gradients, and the optimizer's masters, moments and average."""
    config, trained = share.config, share.trained
    # FSDP2 rounds its masters as it gathers them, and in fp32 there is nothing to round.
    masters_serve = share.element == 4 or (config.engine == "automodel" and bool(share.sharded))
    weight_shards, gradient_shards = (share.shards if part in share.sharded else 1 for part in ("params", "grads"))
    weights = (share.element * (share.held - trained) + (4 if masters_serve else 2) * trained) / weight_shards
    second_moments = trained - share.depth * share.block * (config.optimizer.optimizer == "muon")
    optimizer = (1 + (not masters_serve) + (config.ema.decay is not None)) * trained + second_moments
    return weights, 4 * trained / gradient_shards, 4 * optimizer / share.shards


def _passing_copies(share: Share) -> float:
    """The batches, the embedders' weights in fp32 and, under FSDP, the weights and gradients in transit."""
    outer, trained = share.architecture.outer_parameters, share.adapters or share.block
    gathered = share.element * (3 * share.block + outer) if "params" in share.sharded else 0
    waiting = (8 if share.config.engine == "megatron" else 6) * trained if "grads" in share.sharded else 0
    # This step's and the next one's packs: noisy tokens and targets, of 4 latents each in fp32.
    batches = 2 * share.microbatches * share.pack_tokens * 2 * 4 * 4 * share.architecture.latent_channels
    return 3 * outer * (share.element == 2) + gathered + waiting + batches


class _Block(NamedTuple):
    saved: float  # from its forward pass until its backward pass
    working: float  # more than that, during its backward pass


def _block_kinds(share: Share) -> tuple[_Block, _Block, _Block]:
    """A block that is recomputed in full, selectively, and not at all."""
    stream, split, hidden, architecture = share.stream, share.split, share.hidden, share.architecture
    gates = 3 if architecture.family == "dit" else 2
    images = 2 if architecture.image_width else 0  # a second cross-attention's result, and the sum of the two
    # Each branch's input and the gated outputs; q, k, v, the cross-attention's q, and both results; the MLP's hidden
    # layer; the context's keys and values. Under CP the exchanged q, k, v and result take v's place.
    kept = (3 + gates) * stream + (6 + images) * split + hidden + 2 * share.context / share.tp
    kept += 4 * share.exchanged - split if share.cp > 1 else 0
    kept += 10 * (share.config.lora.rank or 0) * share.gathered / architecture.hidden_size
    # Fused, these are rebuilt in the backward pass: the three adaLNs' outputs, the normed q and k, and the GELU.
    rebuilt = 3 * share.gathered + (3 if share.cp == 1 else 1) * split + hidden + share.context / share.tp
    if not share.fused:  # each norm and gate keeps fp32 intermediates, and in bf16 an fp32 copy of its input
        kept += rebuilt + ((6 + gates) * stream + 3 * split) * 4 / share.element
        kept += ((6 + gates) * stream + 6 * split) * (share.element == 2)
        rebuilt = 0
    elif share.config.model.fp8 and share.config.engine == "megatron":
        kept += (7 * share.gathered + hidden) / 2  # Transformer Engine keeps an FP8 copy of each linear's input
    working = 2 * hidden + stream + share.gathered
    rerun = kept + rebuilt + working - hidden
    attention = share.exchanged + (1 + images / 2) * split
    return _Block(stream, rerun - stream), _Block(stream + attention, rerun - stream - attention), _Block(kept, working)
