"""What `dataset.path` names: one prepared dataset, or an Energon metadataset that blends several.

Energon's own reader imports whatever module the file names, and PyTorch with it, so the file is read as plain data.
"""

import hashlib
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import yaml
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, field_validator

from dfm.config.encoders import EncoderSpec
from dfm.data import storage
from dfm.data.manifest import Split
from dfm.data.prepared import PreparedDataset, StoredSplit
from dfm.errors import UserError

_DEEPEST_NESTING = 8


class Share(NamedTuple):
    samples: StoredSplit
    weight: float


@dataclass(frozen=True)
class Blend:
    train: list[Share]
    validation: list[StoredSplit]
    reference: PreparedDataset
    """The dataset whose encoders and empty caption stand for all."""
    fingerprint: str

    @property
    def encoders(self) -> EncoderSpec:
        return self.reference.manifest.encoders

    @classmethod
    def open(cls, path: str | Path) -> Self:
        location = storage.locate(path)
        open_dataset = cache(PreparedDataset)
        train = _shares(location, "train", open_dataset)
        for samples, _ in train:
            if not samples:
                raise UserError(f"{samples.dataset.location} has no {samples.split} samples; add some, or leave it out")
        trained_on = {samples for samples, _ in train}
        held_out = dict.fromkeys(samples for samples, _ in _shares(location, "val", open_dataset))
        validation = [samples for samples in held_out if samples and samples not in trained_on]
        datasets = [samples.dataset for samples, _ in train] + [samples.dataset for samples in validation]
        reference = min(datasets, key=lambda dataset: dataset.manifest.encoders.vae_fingerprint is None)
        for dataset in datasets:
            _check_same_encoders(reference, dataset)
        return cls(train, validation, reference, _fingerprint(train))


def names_metadataset(path: str) -> bool:
    return path.lower().endswith((".yaml", ".yml"))


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class _Reference(_Strict):
    path: str
    split_part: Split | None = None
    subflavors: dict[str, Any] | None = None  # labels for other task encoders


class _Weighted(_Reference):
    weight: PositiveFloat = 1.0


class _Repeated(_Reference):
    repetitions: PositiveFloat = 1.0


class _Mixture(_Strict):
    blend: list[_Weighted] = Field([], validation_alias=AliasChoices("blend", "datasets"))
    blend_epochized: list[_Repeated] = []


class _Metadataset(_Strict):
    module: Literal["megatron.energon"] = Field("megatron.energon", alias="__module__")
    kind: Literal["Metadataset", "MetadatasetV2"] = Field("Metadataset", alias="__class__")
    splits: dict[str, _Mixture]

    @field_validator("splits", mode="before")
    @classmethod
    def _blend_lone_datasets(cls, splits: Any) -> Any:
        if not isinstance(splits, dict):
            return splits
        return {name: {"blend": [it]} if isinstance(it, dict) and "path" in it else it for name, it in splits.items()}


def _parse(location: str) -> _Metadataset:
    try:
        return _Metadataset.model_validate(yaml.safe_load(storage.read(location)))
    except FileNotFoundError:
        raise UserError(f"the metadataset {location} does not exist; check the path") from None
    except yaml.YAMLError as error:
        raise UserError(f"{location} is not valid YAML ({storage.one_line(error)}); correct it") from None
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or "its top level"
        problem = "dfm does not support this key" if fault["type"] == "extra_forbidden" else fault["msg"]
        raise UserError(f"{location}: {key}: {problem}; docs/packing.md shows what a metadataset holds") from None


def _shares(location: str, split: Split, open_dataset: Callable[[str], PreparedDataset], depth: int = 0) -> list[Share]:
    """The datasets under a path, each weighted by how often it is drawn from."""
    if not names_metadataset(location):
        samples = StoredSplit(open_dataset(location), split)
        return [Share(samples, len(samples))]
    if depth > _DEEPEST_NESTING:
        raise UserError(f"the metadataset {location} includes itself; remove that entry")
    splits = _parse(location).splits
    mixture = splits.get(split) or splits.get("train")  # without `val`, each dataset's own held-out samples serve
    if mixture is None or bool(mixture.blend) == bool(mixture.blend_epochized):
        raise UserError(
            f"{location} needs either `blend` or `blend_epochized` under splits.{split}; list datasets there"
        )

    def under(entry: _Reference) -> list[Share]:
        inner = storage.locate(entry.path, posixpath.dirname(location))
        return _shares(inner, entry.split_part or split, open_dataset, depth + 1)

    shares = [
        Share(it.samples, it.weight * entry.repetitions) for entry in mixture.blend_epochized for it in under(entry)
    ]
    for entry in mixture.blend:
        members = under(entry)
        total = sum(member.weight for member in members) or 1
        shares += [Share(member.samples, entry.weight * member.weight / total) for member in members]
    return shares


def _check_same_encoders(reference: PreparedDataset, dataset: PreparedDataset) -> None:
    """An imported dataset may have no fingerprints, and then goes with any encoders of its sizes."""
    for name, value in dataset.manifest.encoders.model_dump(exclude={"vae", "text_encoder", "fps"}).items():
        expected = getattr(reference.manifest.encoders, name)
        if value != expected and not (name.endswith("fingerprint") and None in (value, expected)):
            raise UserError(
                f"{reference.location} and {dataset.location} were made with different encoders "
                f"({name} is {expected} and {value}); prepare them with the same ones to blend them"
            )


def _fingerprint(train: list[Share]) -> str:
    """It covers what decides the training data, and not where the files are."""
    if len(train) == 1 and train[0].samples.split == "train":
        return train[0].samples.dataset.manifest.fingerprint
    total = sum(weight for _, weight in train)
    terms = [(samples.dataset.manifest.fingerprint, samples.split, weight / total) for samples, weight in train]
    return hashlib.sha256(repr(terms).encode()).hexdigest()
