"""A pack: samples of any sizes laid end to end as one THD sequence, with no padding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from einops import rearrange
from torch import Tensor

from dfm.grid import PATCH, Grid, token_grid

_AXES = dict(zip(("pt", "ph", "pw"), PATCH, strict=True))


def patchify(latents: Tensor) -> Tensor:
    return rearrange(latents, "c (t pt) (h ph) (w pw) -> (t h w) (pt ph pw c)", **_AXES)


def unpatchify(tokens: Tensor, grid: Grid) -> Tensor:
    return rearrange(tokens, "(t h w) (pt ph pw c) -> c (t pt) (h ph) (w pw)", t=grid[0], h=grid[1], **_AXES)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without making the host wait, which takes pinned memory."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Sample:
    """One image or clip with one caption, encoded."""

    name: str
    latents: Tensor  # [C, T, H, W], normalised
    text: Tensor  # [text tokens, D], unpadded
    fps: float = 16.0
    condition: Tensor | None = None  # [C', T, H, W]: the channels that image-to-video models read beside the latents
    image: Tensor | None = None  # [image tokens, D']: CLIP's view of the first frame


@dataclass(frozen=True)
class Pack:
    """B samples of S tokens in all. Lengths and grids stay on the host, so that reading them never waits for a GPU."""

    names: tuple[str, ...]
    grids: tuple[Grid, ...]
    text_lengths: tuple[int, ...]
    tokens: Tensor  # [S, patch * C] in fp32, channel-last
    text: Tensor  # [sum(text_lengths), D]
    owners: Tensor  # [S]: each token's sample
    positions: Tensor  # [S, 3]: each token's time, row and column within its own sample
    fps: Tensor  # [B]
    condition: Tensor | None = None  # [S, patch * C']
    image: Tensor | None = None  # [B, image tokens, D']

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        grids = tuple(token_grid(sample.latents.shape) for sample in samples)
        conditions = [patchify(sample.condition) for sample in samples if sample.condition is not None]
        images = [sample.image for sample in samples if sample.image is not None]
        return cls(
            names=tuple(sample.name for sample in samples),
            grids=grids,
            text_lengths=tuple(len(sample.text) for sample in samples),
            tokens=torch.cat([patchify(sample.latents) for sample in samples]).float(),
            text=torch.cat([sample.text for sample in samples]),
            owners=torch.repeat_interleave(torch.tensor([math.prod(grid) for grid in grids])),
            positions=torch.cat([torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids]),
            fps=torch.tensor([sample.fps for sample in samples], dtype=torch.float32),
            condition=torch.cat(conditions) if conditions else None,
            image=torch.stack(images) if images else None,
        )

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(math.prod(grid) for grid in self.grids)

    def unpack(self, tokens: Tensor) -> list[Tensor]:
        """Turn [S, patch * C] tokens, laid out like this pack's, into each sample's [C, T, H, W] latents."""
        return [unpatchify(part, grid) for part, grid in zip(tokens.split(self.lengths), self.grids, strict=True)]

    def to(self, device: torch.device) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict = {name: to_device(value, device) for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **moved)
