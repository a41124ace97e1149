"""Random samples of given shapes, for trying a model or timing it without a dataset."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from dfm.config.encoders import CLIP_TOKENS, EncoderSpec
from dfm.config.schema import DatasetConfig
from dfm.data.manifest import Split
from dfm.data.staging import EncodedSample
from dfm.seeds import generator

_KEPT_SAMPLES = 64


class MockSamples:
    """One sample for each of `dataset.mock_shapes`, the same in every epoch and on every rank."""

    def __init__(self, config: DatasetConfig, encoders: EncoderSpec, split: Split) -> None:
        self.shapes = np.array(config.mock_shapes, dtype=np.int64)
        self._text_tokens, self._encoders, self._split = config.mock_text_tokens, encoders, split
        self.read = lru_cache(_KEPT_SAMPLES)(self._make)

    def name(self, number: int) -> str:
        return f"mock-{self._split}-{number}"

    def _make(self, number: int) -> EncodedSample:
        encoders, shape, name = self._encoders, self.shapes[number].tolist(), self.name(number)
        return EncodedSample(
            source=name,
            latents=_noise(name, "latents", encoders.latent_channels, *shape),
            captions=[name],
            texts=[_noise(name, "text", self._text_tokens, encoders.text_width)],
            fps=encoders.fps,
            condition=_noise(name, "condition", channels, *shape)
            if (channels := encoders.condition_channels)
            else None,
            image=_noise(name, "image", CLIP_TOKENS, encoders.image_width) if encoders.image_width else None,
        )


def mock_empty_text(encoders: EncoderSpec) -> Tensor:
    return _noise("mock-empty", "text", 1, encoders.text_width)


def _noise(sample: str, part: str, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator(sample, part), device="cpu")
