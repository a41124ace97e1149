"""From `model.preset` or `model.pretrained` to an architecture. Only configs are read: no weights, and no torch."""

from pathlib import Path

from dfm.config.checks import SIZE_KEYS
from dfm.config.schema import ModelConfig
from dfm.errors import UserError
from dfm.models.architecture import Architecture
from dfm.models.families import DEFAULT_PRESET, FAMILIES, PRESETS
from dfm.training.run_folder import Origin, RunFolder


def resolve_model(config: ModelConfig) -> tuple[Architecture, Origin]:
    sizes = config.model_dump(include=set(SIZE_KEYS), exclude_none=True)
    if not config.pretrained:
        name = config.preset or DEFAULT_PRESET
        if name.lower() not in PRESETS:
            raise UserError(f"model.preset={name} is unknown; choose one of {', '.join(PRESETS)}")
        return PRESETS[name.lower()].model_copy(update=sizes), Origin()
    architecture, origin = resolve_pretrained(config.pretrained)
    for key, value in sizes.items():
        if value != (actual := getattr(architecture, key)):
            raise UserError(f"model.{key}={value}, but model.pretrained has {actual}; remove the key")
    return architecture, origin


def resolve_pretrained(source: str, component: str = "transformer") -> tuple[Architecture, Origin]:
    """`source` is a run folder, a Diffusers pipeline folder or a hub id."""
    if (run := RunFolder(Path(source).expanduser().resolve())).exists:
        record = run.record()
        pinned = {"named": source, "run": run.path, "step": run.checkpoint().step}
        return record.architecture, record.origin.model_copy(update=pinned)

    from dfm.encoders.sources import MODEL_INDEX, Component, canonical, fetch, read_json

    pipeline, transformer = read_json(fetch(source) / MODEL_INDEX), Component.find(source, component)
    for family in FAMILIES:
        if family.diffusers_class == transformer.kind:
            origin = Origin(named=source, pipeline=canonical(source), component=component)
            return family.from_diffusers(transformer.config, pipeline), origin
    supported = " or ".join(family.diffusers_class for family in FAMILIES)
    raise UserError(f"{source} holds a {transformer.kind}; use a pipeline with a {supported}")


def check_divisible(config: ModelConfig, architecture: Architecture) -> None:
    width, heads, tp = architecture.hidden_size, architecture.num_attention_heads, config.tensor_model_parallel_size
    if width % (2 * heads):
        raise UserError(
            f"model.hidden_size={width} must be a multiple of twice model.num_attention_heads={heads}, "
            "since RoPE turns pairs within a head"
        )
    for key in ("num_attention_heads", "ffn_hidden_size"):
        if (value := getattr(architecture, key)) % tp:
            raise UserError(f"model.tensor_model_parallel_size={tp} must divide model.{key}={value}")
    if (stages := config.pipeline_model_parallel_size) > architecture.num_layers:
        raise UserError(f"model.pipeline_model_parallel_size={stages} exceeds model.num_layers; use fewer stages")
    if (count := config.recompute_num_layers or 0) > (depth := -(-architecture.num_layers // stages)):
        raise UserError(f"model.recompute_num_layers={count} exceeds the {depth} blocks of a pipeline stage; lower it")
