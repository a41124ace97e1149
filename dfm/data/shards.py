"""Turn encoded samples into a finished Energon dataset.

The shards depend on the samples alone: not on how many ranks encoded them, nor in how many sittings.
"""

import hashlib
import io
import re
import shutil
import tarfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NoReturn

import numpy as np
import safetensors.torch
from pydantic import JsonValue, TypeAdapter
from torch import Tensor

from dfm.config.encoders import EncoderSpec
from dfm.data import manifest
from dfm.data.manifest import SPLITS, Counts, Index, Manifest, Skipped, Split
from dfm.data.staging import STAGING, EncodedSample, Stage, Stored, committed
from dfm.errors import UserError
from dfm.files import LOCK, only_writer, replacing, write_whole
from dfm.seeds import derive_seed

SHARD_BYTES = 2**30
_SHARD_FILE = re.compile(r"(train|val)-[0-9a-f]{16}\.tar(\.idx|\.partial)?")
_ENERGON_CONFIG = "__module__: megatron.energon\n__class__: CrudeWebdataset\n"


@dataclass(frozen=True)
class Recipe:
    """How the samples of a dataset are made, and from what."""

    encoders: EncoderSpec
    settings: dict[str, JsonValue] = field(default_factory=dict)
    source: str | None = None

    def terms(self) -> dict[str, object]:
        """What must stay the same within a dataset. Encoders may move, as long as their weights don't change."""
        return self.encoders.model_dump(exclude={"vae", "text_encoder"}) | self.settings


class DatasetFolder:
    """A folder that is, or is becoming, a dataset. Any other folder with files in it is refused."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path, self.recipe = path, recipe
        self._claim = path / STAGING / "recipe.json"
        self.previous = self._previous_recipe()
        before = (self.previous or recipe).terms()
        for name, value in recipe.terms().items():
            if before.get(name) != value:
                raise UserError(
                    f"{path} was made with {name} {before.get(name)}, not {value}, and a dataset never mixes "
                    "encoders or settings; use the same ones, or a new output folder"
                )

    def _previous_recipe(self) -> Recipe | None:
        if (self.path / manifest.MANIFEST).is_file():
            found = Manifest.parse((self.path / manifest.MANIFEST).read_bytes(), self.path)
            return Recipe(found.encoders, found.settings, found.source)
        if self._claim.is_file():
            holds_samples = (self.path / manifest.INDEX).exists() or any(committed(self.path))
            return TypeAdapter(Recipe).validate_json(self._claim.read_bytes()) if holds_samples else None
        if self.path.is_file() or (
            self.path.is_dir() and {item.name for item in self.path.iterdir()} - {STAGING, LOCK}
        ):
            raise UserError(f"{self.path} exists and is not a dfm dataset; choose a new or empty output folder")
        return None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Make the folder ready for `Stage`s, and keep other commands out of it."""
        try:
            self._claim.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror}; choose another output folder") from None
        with only_writer(self.path):
            write_whole(self._claim, TypeAdapter(Recipe).dump_json(self.recipe))
            yield

    def stored(self) -> dict[tuple[str, int], list[Stored]]:
        """The clips already encoded, by their source and its stamp."""
        found = defaultdict(list)
        if (self.path / manifest.INDEX).is_file():
            content = (self.path / manifest.INDEX).read_bytes()
            for index in (Index.parse(content, split, self.path) for split in SPLITS):
                sizes = [file.stat().st_size if file.is_file() else 0 for file in map(self.path.joinpath, index.shards)]
                lost = set()
                for source, (key, shape, *middle, shard, offset, size) in zip(
                    index.sources, index.rows.tolist(), strict=True
                ):
                    fields = [source, key.decode(), shape.tolist(), *middle, index.shards[shard], offset, size]
                    sample = Stored._make(fields)
                    found[source, sample.stamp].append(sample)
                    if offset + size > sizes[shard]:
                        lost.add((source, sample.stamp))
                for name in lost:
                    del found[name]
        return dict(found) | {(clips[0].source, clips[0].stamp): clips for clips in committed(self.path)}

    def finish(
        self, samples: Sequence[Stored], empty_text: Tensor, skipped: Sequence[Skipped], val_share: float
    ) -> Manifest:
        """Make the dataset hold exactly these samples. If this is killed, `stored` still finds them all."""
        (self.path / "shards").mkdir(exist_ok=True)
        splits = _split(sorted(samples), val_share)
        indexes = {split: self._write_split(split, members) for split, members in splits.items()}
        shards = [shard for index in indexes.values() for shard in index.shards]
        fingerprint = hashlib.sha256()
        for split, index in indexes.items():
            fingerprint.update(split.encode() + index.rows["checksum"].tobytes())
        cut_captions = sum(int(index.rows["cut_captions"].sum()) for index in indexes.values())
        counts = Counts(
            train=len(splits["train"]), val=len(splits["val"]), skipped=len(skipped), cut_captions=cut_captions
        )
        result = Manifest(**vars(self.recipe), val_share=val_share, counts=counts, fingerprint=fingerprint.hexdigest())

        (self.path / manifest.MANIFEST).unlink(missing_ok=True)  # readers must not see half of the change
        write_whole(self.path / manifest.INDEX, manifest.dump_indexes(indexes))
        write_whole(self.path / manifest.EMPTY_CAPTION, safetensors.torch.save({"text": empty_text.cpu().contiguous()}))
        write_whole(self.path / manifest.SKIPPED, manifest.dump_skipped(skipped))
        _index_for_energon(self.path, shards)
        write_whole(self.path / manifest.MANIFEST, result.model_dump_json(indent=2).encode())

        wanted = set(shards)
        for file in (self.path / "shards").iterdir():
            if _SHARD_FILE.fullmatch(file.name) and f"shards/{file.name}".removesuffix(".idx") not in wanted:
                file.unlink()
        for journal in (self.path / STAGING).glob("*.journal"):  # before the data that they point to
            journal.unlink()
        shutil.rmtree(self.path / STAGING)
        return result

    def give_up(self, skipped: Sequence[Skipped]) -> NoReturn:
        """Fail because nothing is usable."""
        if self.previous is not None or not skipped:  # an earlier dataset stays as it is
            raise _nothing_usable(skipped)
        write_whole(self.path / manifest.SKIPPED, manifest.dump_skipped(skipped))
        raise UserError(f"{_nothing_usable(skipped)} (all are in {self.path / manifest.SKIPPED})")

    def _write_split(self, split: Split, samples: Sequence[Stored]) -> Index:
        rows, shards = np.zeros(len(samples), manifest.ROW), []
        place = 0
        for number, members in enumerate(_cut_into_shards(samples)):
            shards.append(f"shards/{split}-{derive_seed(*(sample.checksum for sample in members)):016x}.tar")
            if any(sample.file != shards[-1] for sample in members):
                self._write_shard(shards[-1], members)
            offset = 0
            for sample in members:
                rows[place] = (*sample[1:-3], number, offset, sample.size)
                place, offset = place + 1, offset + sample.size
        return Index(rows, [sample.source for sample in samples], shards)

    def _write_shard(self, name: str, samples: Sequence[Stored]) -> None:
        with replacing(self.path / name) as shard:
            for file, run in groupby(samples, key=lambda sample: sample.file):
                with (self.path / file).open("rb") as origin:
                    for sample in run:
                        origin.seek(sample.offset)
                        shard.write(origin.read(sample.size))
            shard.write(bytes(2 * tarfile.BLOCKSIZE))


def write_dataset(
    folder: Path,
    samples: Iterable[EncodedSample],
    encoders: EncoderSpec,
    *,
    empty_text: Tensor,
    settings: Mapping[str, JsonValue] | None = None,
    skipped: Sequence[Skipped] = (),
    val_share: float = 0.0,
) -> Manifest:
    """Write a new dataset in one go. `empty_text` is the [tokens, D] embedding of "".

    `skipped` is read after `samples` is spent, so a generator may append to it. Samples are ordered by source.
    """
    dataset = DatasetFolder(folder, Recipe(encoders, dict(settings or {})))
    if (folder / manifest.MANIFEST).exists():
        raise UserError(f"{folder} already holds a dataset; choose a new output folder")
    clips: Counter[str] = Counter()
    stored = []
    with dataset.writing():
        with Stage(folder) as stage:
            for sample in samples:
                stored.append(stage.add(sample, clips[sample.source]))
                clips[sample.source] += 1
        if not stored:
            dataset.give_up(skipped)
        return dataset.finish(stored, empty_text, skipped, val_share)


def _nothing_usable(skipped: Sequence[Skipped]) -> UserError:
    if not skipped:
        return UserError("there are no samples to write; check the source folder")
    first = skipped[0]
    return UserError(
        f"no file is usable ({len(skipped)} skipped); fix them, starting with {first.source}: {first.reason}"
    )


def _draw(*key: str) -> float:
    return derive_seed(*key) / 2**64


def _split(samples: Sequence[Stored], val_share: float) -> dict[Split, list[Stored]]:
    """A source's split follows from its name, so it stays put as others come, and takes all its clips along."""
    splits: dict[Split, list[Stored]] = {"train": [], "val": []}
    for sample in samples:
        splits["val" if _draw("val", sample.source) < val_share else "train"].append(sample)
    return splits if splits["train"] else {"train": splits["val"], "val": []}


def _cut_into_shards(samples: Sequence[Stored]) -> Iterator[Sequence[Stored]]:
    """Each sample decides for itself whether a shard ends after it, so a change rewrites only the shard it is in."""
    start = 0
    for end, sample in enumerate(samples, 1):
        if end == len(samples) or _draw("shard", sample.key) < sample.size / SHARD_BYTES:
            yield samples[start:end]
            start = end


def _index_for_energon(folder: Path, shards: list[str]) -> None:
    from megatron.energon import BaseWebdatasetFactory

    patterns = [(split, f"shards/{split}-") for split in SPLITS]
    (folder / ".nv-meta" / "index.sqlite").unlink(missing_ok=True)  # a killed run may have left it half written
    # Energon prints, and Python warns that it forks. Its workers only read the shards, and use no thread of ours.
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        BaseWebdatasetFactory.prepare_dataset(
            folder, shards, split_parts_patterns=patterns, workers=min(8, len(shards))
        )
    write_whole(folder / ".nv-meta" / "dataset.yaml", _ENERGON_CONFIG.encode())
