"""From `model.preset` or `model.pretrained` to an architecture. Only configs are read: no weights, and no torch."""

from pathlib import Path
from typing import Any

from dfm.config.checks import SIZE_KEYS
from dfm.config.encoders import EncoderSpec
from dfm.config.schema import ModelConfig, ObjectiveName
from dfm.diffusion.schedulers import DEFAULT_SCHEDULERS, objective_of
from dfm.errors import UserError
from dfm.models.architecture import Architecture
from dfm.models.families import DEFAULT_PRESET, FAMILIES, PRESETS
from dfm.training.experts import EXPERTS, expert_name, holds_experts
from dfm.training.run_folder import Origin, RunFolder, RunRecord


def resolve_model(config: ModelConfig) -> tuple[Architecture, Origin]:
    sizes = config.model_dump(include=set(SIZE_KEYS), exclude_none=True)
    if not config.pretrained:
        name = config.preset or DEFAULT_PRESET
        if name.lower() not in PRESETS:
            raise UserError(f"model.preset={name} is unknown; choose one of {', '.join(PRESETS)}")
        return PRESETS[name.lower()].model_copy(update=sizes), Origin()
    architecture, origin = resolve_pretrained(config.pretrained, config.expert)
    for key, value in sizes.items():
        if value != (actual := getattr(architecture, key)):
            raise UserError(f"model.{key}={value}, but model.pretrained has {actual}; remove the key")
    return architecture, origin


def resolve_pretrained(source: str, expert: str | None = None) -> tuple[Architecture, Origin]:
    """`source` is a run folder, a Diffusers pipeline folder or a hub id. Of two experts, the default is the first."""
    architecture, origin = _resolve(source, EXPERTS[expert or "high_noise"])
    if expert and not (origin.boundary and origin.component == EXPERTS[expert]):
        raise UserError(f"{source} has no {expert} expert; remove model.expert, or name a model that has two experts")
    return architecture, origin


def _resolve(source: str, component: str) -> tuple[Architecture, Origin]:
    folder = Path(source).expanduser().resolve()
    if holds_experts(folder):
        folder /= expert_name(component)
        RunFolder(folder).record()
    if (run := RunFolder(folder)).exists:
        record = run.record()
        latest = run.checkpoint()
        pinned = {
            "named": source,
            "run": run.path,
            "step": latest.step,
            "stamp": latest.record.stamp,
            "objective": record.objective,
        }
        return record.architecture, record.origin.model_copy(update=pinned)

    from dfm.encoders.sources import MODEL_INDEX, Component, canonical, fetch, read_json

    pipeline = read_json(fetch(source) / MODEL_INDEX)
    boundary = pipeline.get("boundary_ratio")
    if boundary is not None and not 0 < boundary < 1:
        raise UserError(f"{source} has boundary_ratio={boundary}; in its {MODEL_INDEX}, set that between 0 and 1")
    transformer = Component.find(source, component if boundary else "transformer")
    for family in FAMILIES:
        if family.diffusers_class == transformer.kind:
            origin = Origin(named=source, pipeline=canonical(source), component=component, boundary=boundary)
            if scheduler := _stored_scheduler(origin):
                origin.objective = objective_of(scheduler)
            return family.from_diffusers(transformer.config, pipeline), origin
    supported = " or ".join(family.diffusers_class for family in FAMILIES)
    raise UserError(f"{source} holds a {transformer.kind}; use a pipeline with a {supported}")


def scheduler_of(origin: Origin, objective: ObjectiveName) -> dict[str, Any]:
    """The config of the Diffusers scheduler that goes with a model: its pipeline's, if that serves the objective."""
    stored = _stored_scheduler(origin)
    return stored if stored and objective_of(stored) == objective else DEFAULT_SCHEDULERS[objective]


def _stored_scheduler(origin: Origin) -> dict[str, Any] | None:
    from dfm.encoders.sources import fetch, read_json

    file = fetch(origin.pipeline) / "scheduler/scheduler_config.json" if origin.pipeline else None
    return read_json(file) if file and file.is_file() else None


def encoders_of(record: RunRecord) -> EncoderSpec:
    """A pipeline's encoders fit the data it was tuned on, whose own may have stayed on the machine that prepared it."""
    from dfm.encoders import describe

    if not record.origin.pipeline:
        return record.encoders
    kept = record.encoders.model_dump(include={"fps", "vae_fingerprint", "text_fingerprint"})
    is_mock = record.encoders == record.architecture.mock_encoders()
    return describe(record.origin.pipeline, fingerprints=False).model_copy(update={} if is_mock else kept)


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
    if config.routing_share and 2 * config.routing_outer_layers >= architecture.num_layers:
        raise UserError(
            f"model.routing_outer_layers={config.routing_outer_layers} at each end leaves none of the "
            f"{architecture.num_layers} blocks to route around; lower it, or remove model.routing_share"
        )
    if (stages := config.pipeline_model_parallel_size) > architecture.num_layers:
        raise UserError(f"model.pipeline_model_parallel_size={stages} exceeds model.num_layers; use fewer stages")
    if (count := config.recompute_num_layers or 0) > (depth := -(-architecture.num_layers // stages)):
        raise UserError(f"model.recompute_num_layers={count} exceeds the {depth} blocks of a pipeline stage; lower it")
