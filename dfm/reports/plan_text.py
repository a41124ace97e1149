"""What `dfm plan` prints."""

import json
from collections.abc import Iterator

from dfm.reports.plan import Layout, Plan
from dfm.training.memory import GIB, host_bytes, usable_bytes

_LINKS = {
    "tensor": "tensor parallel",
    "context": "context parallel",
    "pipeline": "pipeline",
    "sharding": "weights, gradients",
    "replicas": "between replicas",
    "host": "to and from host",
}


def as_text(plan: Plan) -> str:
    sections = _setting(plan), _memory(plan.given), _step(plan.given), _best(plan), _generation(plan)
    return "\n\n".join(map("\n".join, sections))


def _setting(plan: Plan) -> Iterator[str]:
    share, config, architecture = plan.given.share, plan.given.share.config, plan.given.share.architecture
    lora = f", LoRA rank {config.lora.rank}" if config.lora.rank else ""
    data = config.dataset.path or "mock samples, as there is no dataset.path"
    yield f"model   {architecture.family}, {architecture.num_layers} layers of width {architecture.hidden_size}{lora}"
    yield f"data    {share.dp * share.microbatches} x {share.pack_tokens:,} tokens a step, from {data}"
    yield f"engine  {config.engine} on {share.ranks} x {plan.gpu.name} of {_gib(plan.gpu.memory)}, {config.precision}"
    yield f"layout  {_describe(plan.given)}"


def _memory(layout: Layout) -> Iterator[str]:
    yield "Memory of each GPU at its peak"
    for part, size in layout.memory._asdict().items():
        is_later = part == "gradients" and not size and not host_bytes(layout.share)
        yield _row(part, _gib(size)) + ": they come as the activations are freed" * is_later
    yield _row("total", _gib(layout.memory.total)) + _verdict(layout.memory.total, layout.usable)
    if in_host := host_bytes(layout.share):
        yield _row("in host memory", _gib(in_host))


def _step(layout: Layout) -> Iterator[str]:
    yield "Each step"
    yield _row("model FLOPs", f"{layout.flops.model / 1e12:,.1f} TFLOP")
    if layout.flops.repeated:
        yield _row("repeated work", f"{layout.flops.repeated / layout.flops.model:.0%} more")
    for link, size in layout.traffic._asdict().items():
        if size:
            yield _row(_LINKS[link], _gib(size)) + " sent by each GPU"


def _best(plan: Plan) -> Iterator[str]:
    if not plan.best:
        advice = "use more GPUs, shorter clips, lora.rank or, with engine=automodel, fsdp.cpu_offload"
        yield f"No layout fits; {advice}."
        return
    yield f"Layouts that fit. Times are estimates, from an assumed {plan.gpu.flops / 1e12:.0f} TFLOP/s a GPU."
    for layout in plan.best:
        yield f"  {_describe(layout)}: {_gib(layout.memory.total)}, {_speed(layout)}"
        overrides = (f"{key}={json.dumps(value).strip('"')}" for key, value in layout.overrides.items())
        yield f"      {' '.join(overrides) or 'as configured'}"
    if plan.given.fits and all(layout.overrides for layout in plan.best):
        yield f"  As configured: {_speed(plan.given)}"


def _generation(plan: Plan) -> Iterator[str]:
    generation = plan.generation
    size = "{} x {} x {} (frames, height, width)".format(*generation.size) if generation.size else None
    yield f"Generating {size or f'{generation.tokens:,} tokens, without the encoders,'} on one GPU"
    yield from (_row(stage, _gib(size)) for stage, size in generation.stages.items())
    yield _row("peak", _gib(generation.peak)) + _verdict(generation.peak, usable_bytes(plan.gpu.memory, 1))


def _describe(layout: Layout) -> str:
    share = layout.share
    tensor = "TP+SP" if share.config.model.sequence_parallel else "TP"
    splits = {"DP": share.dp, tensor: share.tp, "CP": share.cp, "PP": share.pp}
    parts = [f"{name} {size}" for name, size in splits.items() if size > 1] or ["one GPU"]
    parts += [f"FSDP over {share.shards}"] * bool(share.sharded and share.shards > 1)
    parts += ["CPU offload"] * share.config.fsdp.cpu_offload
    recomputed = [f"{count} {kind}" for kind, count in vars(layout.recomputation).items() if count]
    return ", ".join([*parts, f"recomputes {' and '.join(recomputed)}" if recomputed else "no recomputation"])


def _speed(layout: Layout) -> str:
    return f"an estimated {layout.estimated_step_s:.3g} s a step"


def _verdict(size: float, usable: float) -> str:
    return f": {'fits' if size <= usable else 'does NOT fit'} in the usable {_gib(max(0, usable))}"


def _row(label: str, value: str) -> str:
    return f"  {label:<20}{value:>16}"


def _gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"
