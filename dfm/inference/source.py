"""A trained model, wherever it is kept. Opening one reads only configs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from dfm import encoders
from dfm.config.encoders import EncoderSpec
from dfm.config.schema import Density
from dfm.encoders.sources import MODEL_INDEX, NOTES, Component, canonical, fetch
from dfm.errors import UserError
from dfm.formats import parse_record
from dfm.models.architecture import Architecture
from dfm.models.build import Weights
from dfm.sampling.prompts import Size
from dfm.training.experts import EXPERTS, runs_in
from dfm.training.origin import encoders_of, resolve_pretrained, scheduler_of
from dfm.training.run_folder import Origin, RunFolder, is_gone
from dfm.training.weights import FileWeights, run_weights

DEFAULT_SIZE = Size(frames=81, height=480, width=832)


class Notes(BaseModel):
    """What an export keeps of its run beside Diffusers' files, which have no place for it."""

    format_version: int = 1
    size: Size
    fps: float
    sparse_attention: dict[str, Density] = {}
    """The density of each transformer that needs sparse attention, which stock Diffusers does not have."""
    empty_caption_is_zeros: bool = False


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    encoders: EncoderSpec
    scheduler: dict[str, Any]  # the config of a Diffusers scheduler
    size: Size  # to generate by default
    experts: dict[str, Callable[[], Weights]] = field(repr=False)  # by pipeline component, the noisiest first
    boundary: float | None = None  # the noise level below which a second expert takes over
    sparse_attention: dict[str, float] = field(default_factory=dict)  # the density of each expert that is not dense
    empty_caption_is_zeros: bool = False

    def with_encoders(self, vae: str | Path | None, text_encoder: str | Path | None) -> Self:
        """Find encoders in other places. They are checked against the recorded ones when they are loaded."""
        if vae and self.encoders.image_width and not (fetch(str(vae)) / "image_encoder").is_dir():
            raise UserError(f"{vae} has no image_encoder, which this model finds beside its VAE; name a whole pipeline")
        places = {"vae": vae, "text_encoder": text_encoder}
        changes = {name: canonical(place) for name, place in places.items() if place}
        return replace(self, encoders=self.encoders.model_copy(update=changes))


def open_model(
    source: str | Path,
    step: int | None = None,
    ema: bool = False,
    vae: str | Path | None = None,
    text_encoder: str | Path | None = None,
) -> Model:
    """`source` is a run folder, a Diffusers pipeline folder or a hub id. `step` and `ema` choose within a run."""
    if runs := runs_in(Path(source).expanduser()):
        return _from_runs(runs, step, ema, vae or text_encoder).with_encoders(vae, text_encoder)
    if step is not None or ema:
        raise UserError(f"{source} is not a run folder, so it has no steps and no EMA; leave out --step and --ema")
    if not (fetch(str(source)) / MODEL_INDEX).is_file():
        raise UserError(f"{source} is neither a run nor a Diffusers pipeline; a LoRA goes after --lora")
    return _from_pipeline(str(source)).with_encoders(vae, text_encoder)


def _from_pipeline(source: str) -> Model:
    architecture, origin = resolve_pretrained(source)
    spec = encoders.describe(source, fingerprints=False)
    notes = Notes(size=DEFAULT_SIZE, fps=spec.fps)
    if (file := fetch(source) / NOTES).is_file():
        notes = parse_record(Notes, file.read_bytes(), file, "delete it, and give --height, --width and --frames")
    if not origin.objective:
        raise UserError(f"{source} has no scheduler/scheduler_config.json; download or export it again")
    scheduler = scheduler_of(origin, origin.objective)
    experts, zeros = _stored_experts(origin), notes.empty_caption_is_zeros
    return Model(architecture, spec, scheduler, notes.size, experts, origin.boundary, notes.sparse_attention, zeros)


def _stored_experts(origin: Origin) -> dict[str, Callable[[], Weights]]:
    def weights(component: str) -> Weights:
        return FileWeights(Component.find(str(origin.pipeline), component).weights())

    return {name: partial(weights, name) for name in (EXPERTS.values() if origin.boundary else [origin.component])}


def _from_runs(runs: list[RunFolder], step: int | None, ema: bool, stand_in: str | Path | None) -> Model:
    trained: dict[str, Callable[[], Weights]] = {}
    sparse = {}
    for run in runs:
        record, checkpoint = run.record(), run.checkpoint(step)
        checkpoint.location(ema)  # refuses a missing EMA before anything loads
        trained[record.origin.component] = partial(run_weights, run, checkpoint.step, ema)
        if checkpoint.record.attention_density < 1:
            sparse[record.origin.component] = checkpoint.record.attention_density
    if stand_in and is_gone(record.origin.pipeline) and not record.origin.boundary:
        record.origin.pipeline = canonical(stand_in)  # it has only the encoders and the scheduler to give
    origin, spec = record.origin, encoders_of(record)
    experts = _stored_experts(origin) | trained if origin.boundary else trained  # a run of one expert keeps the other
    size, scheduler = Size.of_grid(record.longest, spec), scheduler_of(origin, record.objective)
    return Model(
        record.architecture, spec, scheduler, size, experts, origin.boundary, sparse, record.empty_caption_is_zeros
    )
