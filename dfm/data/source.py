"""Where a run's samples come from: a prepared dataset, a blend of them, or mock data."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Protocol

import numpy as np
import safetensors.torch
from numpy.typing import NDArray
from torch import Tensor

from dfm.config.encoders import EncoderSpec
from dfm.config.schema import DatasetConfig
from dfm.data.blend import Blend
from dfm.data.manifest import EMPTY_CAPTION, SPLITS
from dfm.data.mock import MockSamples, mock_empty_text
from dfm.data.prepared import PreparedDataset, StoredSplit
from dfm.data.staging import EncodedSample
from dfm.data.task_encoder import deserialise
from dfm.errors import UserError
from dfm.grid import Grid, token_counts, token_grid
from dfm.seeds import derive_seed


class Part(Protocol):
    @property
    def shapes(self) -> NDArray[np.int64]: ...  # [samples, 3]: the latents' T, H, W

    def name(self, number: int) -> str: ...

    def read(self, number: int) -> EncodedSample: ...


class Samples:
    """The samples of several datasets, numbered through. With `weights` they are a blend, and else one dataset."""

    def __init__(self, parts: Sequence[Part], weights: Sequence[float] = ()) -> None:
        shapes = [part.shapes for part in parts]
        self._parts, self._starts = parts, [0, *accumulate(map(len, shapes))]
        self._shapes = np.concatenate([np.empty((0, 3), np.int64), *shapes])
        self.lengths = token_counts(self._shapes)
        self.shares = list(zip(map(len, shapes), weights, strict=False))

    def __len__(self) -> int:
        return len(self.lengths)

    def grid(self, number: int) -> Grid:
        return token_grid(self._shapes[number].tolist())

    def name(self, number: int) -> str:
        part, number = self._find(number)
        return part.name(number)

    def read(self, number: int) -> EncodedSample:
        part, number = self._find(number)
        return part.read(number)

    def _find(self, number: int) -> tuple[Part, int]:
        place = bisect_right(self._starts, number) - 1
        return self._parts[place], number - self._starts[place]


@dataclass(frozen=True)
class Source:
    encoders: EncoderSpec
    fingerprint: str
    """Changes whenever the training samples do."""
    train: Samples
    validation: Samples
    empty_text: Tensor  # [tokens, D]: the embedding of "", for caption dropout

    @property
    def samples(self) -> int:
        return len(self.train)

    @property
    def validation_samples(self) -> int:
        return len(self.validation)

    @property
    def longest(self) -> Grid:
        """The token grid of the longest sample, held out or not."""
        samples, number = self.find_longest()
        return samples.grid(number)

    def find_longest(self) -> tuple[Samples, int]:
        samples = max(self.train, self.validation, key=lambda samples: samples.lengths.max(initial=0))
        return samples, int(samples.lengths.argmax())


def open_source(config: DatasetConfig, mock_encoders: EncoderSpec) -> Source:
    """Read the indexes, and no shard. `mock_encoders` sizes mock data."""
    if config.mock:
        train, validation = (Samples([MockSamples(config, mock_encoders, split)]) for split in SPLITS)
        fingerprint = f"mock-{derive_seed(repr(config.mock_shapes), config.mock_text_tokens):016x}"
        return Source(mock_encoders, fingerprint, train, validation, mock_empty_text(mock_encoders))
    if not config.path:
        raise UserError("there is no data to train on; set dataset.path to a prepared dataset, or pass --mock")
    return stored_source(Blend.open(config.path))


def stored_source(blend: Blend) -> Source:
    several = len({samples.dataset for samples, _ in blend.train}) > 1
    return Source(
        blend.encoders,
        blend.fingerprint,
        Samples(
            [_StoredPart(share.samples, several) for share in blend.train], [share.weight for share in blend.train]
        ),
        Samples([_StoredPart(samples, several) for samples in blend.validation]),
        _empty_text(blend.reference),
    )


@dataclass(frozen=True)
class _StoredPart:
    samples: StoredSplit
    blended: bool

    @property
    def shapes(self) -> NDArray[np.int64]:
        return self.samples.shapes

    def name(self, number: int) -> str:
        dataset = self.samples.dataset.location.rpartition("/")[2]
        return f"{dataset}:{self.samples.name(number)}" if self.blended else self.samples.name(number)

    def read(self, number: int) -> EncodedSample:
        return replace(deserialise(*self.samples.members(number)), source=self.name(number))


def _empty_text(dataset: PreparedDataset) -> Tensor:
    try:
        return safetensors.torch.load(dataset.read(EMPTY_CAPTION))["text"]
    except safetensors.SafetensorError:
        raise UserError(f"{dataset.location}/{EMPTY_CAPTION} is damaged; copy it again, or prepare anew") from None
