"""Everything that is decided before a run starts, and every refusal that needs its data or its folder."""

from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from dfm import encoders
from dfm.config.checks import data_parallel_size
from dfm.config.encoders import EncoderSpec
from dfm.config.schema import Config
from dfm.data.loader import Loader
from dfm.data.source import Source, open_source
from dfm.errors import UserError
from dfm.models.architecture import Architecture
from dfm.training.experts import expert_name
from dfm.training.origin import check_divisible, resolve_model
from dfm.training.run_folder import Checkpoint, Origin, RunFolder, RunRecord, is_gone

_BATCH_KEY = "train.global_batch_size"


@dataclass(frozen=True)
class Setup:
    config: Config  # with the defaults that depend on the data and the ranks filled in
    record: RunRecord
    source: Source
    loader: Loader
    resume: Checkpoint | None


def set_up(config: Config, world_size: int) -> Setup:
    resumed = _run_to_resume(config)
    previous = resumed.record() if resumed else None
    if previous and not config.train.global_batch_size:
        config = config.updated("train", global_batch_size=previous.data[_BATCH_KEY])
    data_ranks = data_parallel_size(config, world_size)
    batch_size = config.train.global_batch_size or data_ranks

    architecture, origin = _model(config, previous)
    objective = config.diffusion.objective or origin.objective or architecture.default_objective
    config = config.updated("diffusion", objective=objective)
    check_divisible(config.model, architecture)
    source = open_source(config.dataset, architecture.mock_encoders())
    if origin.pipeline or origin.run:
        _check_fit(config, source.encoders, origin, is_new=previous is None)
    else:
        architecture = architecture.fitted_to(source.encoders)
    if config.train.eval_interval and config.train.eval_iters and not source.validation_samples:
        raise UserError(
            f"train.eval_interval needs held-out samples, and {config.dataset.path} has none; "
            "prepare it again with a larger --val-share, or set train.eval_iters=0"
        )
    loader = Loader(
        source,
        config.dataset,
        global_batch_size=batch_size,
        seed=config.rng.seed,
        caption_dropout=config.diffusion.caption_dropout,
        cost=architecture.flops,
    )
    lora, save = config.lora, config.checkpoint.save
    record = RunRecord(
        engine=config.engine,
        architecture=architecture,
        encoders=source.encoders.model_copy(update=_moved_encoders(source.encoders, previous)),
        origin=origin,
        seed=config.rng.seed,
        objective=objective,
        lora=(lora.rank, lora.alpha or lora.rank) if lora.rank else None,
        ema=config.ema.decay is not None,
        longest=source.longest,
        optimizer=config.optimizer.optimizer,
        empty_caption_is_zeros=config.diffusion.caption_dropout > 0 and not source.empty_text.any(),
        birth=previous.birth if previous and save and RunFolder(save).checkpoints() else uuid4().hex,
        data={
            "the dataset's fingerprint": source.fingerprint,
            _BATCH_KEY: batch_size,
            "dataset.task_encoder_seq_length": loader.pack_tokens,
            "dataset.packing_buffer_size": config.dataset.packing_buffer_size,
        },
    )
    if resumed and previous:
        _refuse_changes(resumed, previous, record)
    config = config.updated("train", global_batch_size=batch_size)
    config = config.updated("dataset", task_encoder_seq_length=loader.pack_tokens)
    return Setup(config, record, source, loader, resumed.checkpoint() if resumed else None)


def _run_to_resume(config: Config) -> RunFolder | None:
    save, load = (path and RunFolder(path.resolve()) for path in (config.checkpoint.save, config.checkpoint.load))
    if load:
        load.refuse_megatron_checkpoints()
    if save:
        save.refuse_foreign_files()
        if save.checkpoints():
            return save
    return load if load and load != save and config.checkpoint.load_optim else None


def _model(config: Config, previous: RunRecord | None) -> tuple[Architecture, Origin]:
    load, save = config.checkpoint.load, config.checkpoint.save
    model = config.model
    if load and not config.checkpoint.load_optim and load.resolve() != (save and save.resolve()):
        if not previous:
            RunFolder(load).record()
        model = model.model_copy(update={"pretrained": str(load)})
    if previous and previous.origin.run and previous.origin.named == model.pretrained:
        return previous.architecture, previous.origin  # that run may have gone on since, or be gone
    return resolve_model(model)


def _moved_encoders(data: EncoderSpec, previous: RunRecord | None) -> dict[str, str]:
    """A dataset keeps the places that it was prepared with, and a run follows them when the project moves."""
    names = ("vae", "text_encoder")
    return {name: getattr(previous.encoders, name) for name in names if previous and is_gone(getattr(data, name))}


def _check_fit(config: Config, data: EncoderSpec, origin: Origin, is_new: bool) -> None:
    if config.dataset.mock or not is_new:
        return
    model = RunFolder(origin.run).record().encoders if origin.run else encoders.describe(str(origin.pipeline))
    if reason := encoders.mismatch(data, model):
        raise UserError(
            f"{config.dataset.path} does not fit {origin.named}: {reason}; prepare the data with that model's encoders"
        )


def _identity(record: RunRecord) -> dict[str, Any]:
    return {
        "engine": record.engine,
        **{f"model.{key}": value for key, value in record.architecture},
        "model.pretrained": str(record.origin.run or record.origin.pipeline),
        "model.expert": record.origin.boundary and expert_name(record.origin.component),
        "lora.rank and lora.alpha": record.lora,
        "whether ema.decay is set": record.ema,
        "diffusion.objective": record.objective,
        "optimizer.optimizer": record.optimizer,
        "rng.seed": record.seed,
        **record.data,
    }


def _refuse_changes(run: RunFolder, previous: RunRecord, record: RunRecord) -> None:
    before, now = _identity(previous), _identity(record)
    if previous.origin.named == record.origin.named:  # the project may have moved, with its relative paths
        del now["model.pretrained"]
    changes = [f"{key} was {before.get(key)} and is {value}" for key, value in now.items() if before.get(key) != value]
    if changes:
        raise UserError(
            f"cannot resume {run.path}: {', '.join(changes)}; undo that, "
            "or start from its weights with model.pretrained=RUN and a new checkpoint.save"
        )
