"""How latents are cut into tokens. Nothing here imports torch."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Grid = tuple[int, int, int]
"""Extents in time, height and width."""

PATCH: Grid = (1, 2, 2)
"""The latents that make one token, in every model."""


def token_grid(latent_shape: Sequence[int]) -> Grid:
    """The tokens along each axis of latents whose shape ends in T, H, W."""
    time, height, width = (extent // patch for extent, patch in zip(latent_shape[-3:], PATCH, strict=True))
    return time, height, width


def token_count(latent_shape: Sequence[int]) -> int:
    return math.prod(token_grid(latent_shape))


def token_counts(latent_shapes: NDArray[np.int64]) -> NDArray[np.int64]:
    """[samples, 3] -> [samples]"""
    return (latent_shapes // PATCH).prod(axis=1)


def fills_patches(latent_shape: Sequence[int]) -> bool:
    return not any(extent % patch for extent, patch in zip(latent_shape[-3:], PATCH, strict=True))
