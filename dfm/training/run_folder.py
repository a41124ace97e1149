"""A run on disk. Nothing here imports torch.

config.yaml                     the resolved config
run.json                        `RunRecord`: all that is needed to use the checkpoints
metrics.jsonl                   one line a step
validation.jsonl                one line a validation
checkpoints/iter_N/             an engine's files
checkpoints/iter_N/dfm.json     `CheckpointRecord`; written last, so a checkpoint without it does not count
checkpoints/iter_N/keep         if present, the checkpoint is never pruned
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel, JsonValue

from dfm.config.encoders import EncoderSpec
from dfm.config.schema import Engine, ObjectiveName, OptimizerName
from dfm.errors import UserError
from dfm.files import only_writer, write_whole
from dfm.formats import parse_record
from dfm.models.families import AnyArchitecture

FORMAT_VERSION = 1
METRICS, VALIDATION = "metrics.jsonl", "validation.jsonl"
_KEEP = "keep"
_MEGATRON_TRACKERS = "latest_train_state.pt", "latest_checkpointed_iteration.txt"
_CONFIG, _RECORD, _CHECKPOINTS, _COMPLETE = "config.yaml", "run.json", "checkpoints", "dfm.json"


def is_gone(place: str | Path | None) -> bool:
    """Whether it names a folder, and not a hub id, that is no longer there."""
    return place is not None and Path(place).is_absolute() and not Path(place).exists()


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class Origin(BaseModel):
    """Where a run's initial weights came from: a pipeline, a step of another run, or else the seed."""

    named: str | None = None  # `model.pretrained` as it was typed
    pipeline: str | None = None  # a hub id or an absolute folder; inherited from `run`, for exports to copy from
    component: str = "transformer"
    run: Path | None = None
    step: int | None = None
    stamp: str | None = None  # of that step's checkpoint
    boundary: float | None = None  # in a pipeline of two experts, the noise level at which they meet
    objective: ObjectiveName | None = None  # that the weights were trained with, where it is known

    @property
    def levels(self) -> tuple[float, float]:
        """The noise levels that the component serves."""
        if self.boundary is None:
            return 0.0, 1.0
        return (self.boundary, 1.0) if self.component == "transformer" else (0.0, self.boundary)


class RunRecord(_Versioned):
    engine: Engine
    architecture: AnyArchitecture
    encoders: EncoderSpec
    origin: Origin
    seed: int
    objective: ObjectiveName
    lora: tuple[int, float] | None  # rank and alpha
    ema: bool
    longest: tuple[int, int, int]  # the token grid of the dataset's longest sample
    data: dict[str, JsonValue]  # what decides which samples a step gets, by config key
    optimizer: OptimizerName = "adam"
    empty_caption_is_zeros: bool = False  # as in data that was imported without its text encoder
    birth: str = ""  # tells it from an earlier run in the same folder
    home: Path | None = None  # where the run folder was when this was written

    def moved_to(self, home: Path) -> Self:
        """A project may move as a whole, so a folder that is gone is sought in its old place relative to the run."""

        def followed[T: BaseModel](part: T, *names: str) -> T:
            for name in names:
                if self.home and is_gone(old := getattr(part, name)):
                    new = (home / os.path.relpath(old, self.home)).resolve()
                    part = part.model_copy(update={name: type(old)(new)}) if new.exists() else part
            return part

        origin, encoders = followed(self.origin, "pipeline", "run"), followed(self.encoders, "vae", "text_encoder")
        return self.model_copy(update={"origin": origin, "encoders": encoders, "home": home})


class Location(BaseModel):
    """Where a checkpoint keeps the trained parameters, whole and in fp32, each as `prefix + name`."""

    storage: Literal["dcp", "safetensors"]
    folder: str = "."  # within the checkpoint
    prefix: str = ""


class CheckpointRecord(_Versioned):
    step: int
    stamp: str | None = None  # tells it from the same step of a run that was later trained in the same folder
    weights: Location
    ema: Location | None
    attention_density: float = 1.0  # that these weights are to be run at


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: CheckpointRecord

    @property
    def step(self) -> int:
        return self.record.step

    def location(self, ema: bool) -> Location:
        if location := self.record.ema if ema else self.record.weights:
            return location
        raise UserError(f"{self.path.parent.parent} kept no EMA; leave out --ema, or train with ema.decay")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / _RECORD).is_file()

    @property
    def config_file(self) -> Path:
        return self.path / _CONFIG

    def record(self) -> RunRecord:
        if not self.exists:
            raise UserError(f"{self.path} is not a run folder, as it has no {_RECORD}; check the path")
        return _parse(RunRecord, self.path / _RECORD).moved_to(self.path.resolve())

    def settings(self) -> dict[str, Any]:
        """The resolved config, by dotted key."""
        try:
            return dict(_flatten(dict(yaml.safe_load(self.config_file.read_bytes()))))
        except (OSError, yaml.YAMLError, TypeError, ValueError):
            raise UserError(f"{self.config_file} is missing or damaged; resume the run to write it again") from None

    def checkpoint_path(self, step: int) -> Path:
        return self.path / _CHECKPOINTS / f"iter_{step:07d}"

    def checkpoints(self) -> list[Checkpoint]:
        """The complete ones, oldest first."""
        markers = (self.path / _CHECKPOINTS).glob(f"iter_*/{_COMPLETE}")
        found = (Checkpoint(marker.parent, _parse(CheckpointRecord, marker)) for marker in markers)
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    def checkpoint(self, step: int | None = None) -> Checkpoint:
        """The one of `step`, or the latest."""
        by_step = {checkpoint.step: checkpoint for checkpoint in self.checkpoints()}
        if not by_step:
            raise UserError(f"{self.path} has no complete checkpoint; train until one is saved")
        if step is not None and step not in by_step:
            raise UserError(f"{self.path} has no checkpoint of step {step}; it has steps {list(by_step)}")
        return by_step[step or max(by_step)]

    def lines(self, name: str = METRICS) -> list[dict[str, Any]]:
        """The whole lines of a log. A run that was killed may have left half of one."""
        log = self.path / name
        try:
            return [json.loads(line) for line in log.read_bytes().split(b"\n")[:-1]] if log.exists() else []
        except ValueError:
            raise UserError(f"a line of {log} is not JSON; remove it") from None

    def append(self, name: str, line: dict[str, Any]) -> None:
        with (self.path / name).open("a") as log:
            log.write(json.dumps(line) + "\n")

    def refuse_megatron_checkpoints(self) -> None:
        if not self.exists and any((self.path / name).exists() for name in _MEGATRON_TRACKERS):
            raise UserError(
                f"{self.path} holds checkpoints of NVIDIA's DFM or Megatron, which dfm cannot resume; convert one to "
                "Diffusers, set model.pretrained to that, and name a new folder"
            )

    def refuse_foreign_files(self) -> None:
        if self.path.is_file():
            raise UserError(f"checkpoint.save={self.path} is a file; name a folder")
        self.refuse_megatron_checkpoints()
        taken = [name for name in (_CONFIG, METRICS, VALIDATION, _CHECKPOINTS) if (self.path / name).exists()]
        if taken and not self.exists:
            raise UserError(f"checkpoint.save={self.path} has a {taken[0]} that dfm did not write; name a new folder")

    def writing(self) -> AbstractContextManager[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot make checkpoint.save={self.path}: {error.strerror}; name another folder") from None
        return only_writer(self.path)

    def begin(self, record: RunRecord, config_text: str, first_step: int) -> None:
        """Start or resume here, and forget what an interrupted run did after its last checkpoint."""
        if any(checkpoint.step >= first_step for checkpoint in self.checkpoints()):
            raise UserError(f"{self.path} got a newer checkpoint while this command started; run it again")
        if record.lora and record.origin.run and record.origin.step:
            base = RunFolder(record.origin.run).checkpoint_path(record.origin.step)
            if os.access(base, os.W_OK):  # adapters are useless without it, and its own run may go on and prune it
                (base / _KEEP).touch()
        record = record.model_copy(update={"home": self.path.resolve()})
        write_whole(self.path / _RECORD, record.model_dump_json(indent=2).encode())
        write_whole(self.config_file, config_text.encode())
        for name in (METRICS, VALIDATION):
            if (self.path / name).exists():
                kept = (line for line in self.lines(name) if line["step"] < first_step)
                write_whole(self.path / name, "".join(json.dumps(line) + "\n" for line in kept).encode())
        for folder in (self.path / _CHECKPOINTS).glob("iter_*"):
            if folder == self._own_name(folder) and not (folder / _COMPLETE).exists():
                shutil.rmtree(folder)

    def commit(self, record: CheckpointRecord, keep: int) -> None:
        """Mark a checkpoint as complete, and only then delete all but the last `keep` (-1 keeps all)."""
        write_whole(self.checkpoint_path(record.step) / _COMPLETE, record.model_dump_json(indent=2).encode())
        ours = [old.path for old in self.checkpoints() if old.path == self._own_name(old.path)]
        for folder in ours[:-keep] if keep > 0 else []:
            if not (folder / _KEEP).exists():
                (folder / _COMPLETE).unlink()
                shutil.rmtree(folder)

    def _own_name(self, folder: Path) -> Path | None:
        """A copy that someone has named `iter_0000500_best` is theirs to delete."""
        number = folder.name.removeprefix("iter_")
        return self.checkpoint_path(int(number)) if number.isdecimal() else None


def _parse[T: _Versioned](kind: type[T], file: Path) -> T:
    return parse_record(kind, file.read_bytes(), file, "restore it from a copy")


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]
