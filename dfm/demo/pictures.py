"""The demo's clips at a glance. Each clip is [frames, H, W, 3] bytes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image, ImageDraw

from dfm.demo.squares import DIRECTIONS, FPS, FRAMES, SCENES, SIDE
from dfm.encoders.video_file import write_video

_GAP, _LABEL = 16, 20  # in pixels


def _framed(clips: Sequence[np.ndarray]) -> np.ndarray:
    return np.pad(np.stack(clips), ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)), constant_values=255)


def save_grid(file: Path, clips: Sequence[np.ndarray]) -> None:
    """One clip of each scene, as a strip of frames under its prompt."""
    width, height, columns = FRAMES * (SIDE + 2) + _GAP, SIDE + _LABEL + _GAP, len(DIRECTIONS)
    page = Image.new("RGB", (columns * width + _GAP, len(SCENES) // columns * height + _GAP), "white")
    for number, (scene, clip) in enumerate(zip(SCENES, _framed(clips), strict=True)):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        ImageDraw.Draw(page).text((left, top), scene.caption, fill="black", font_size=14)
        page.paste(Image.fromarray(np.hstack(list(clip))), (left, top + _LABEL))
    page.save(file, optimize=True)


def save_montage(file: Path, clips: Sequence[np.ndarray]) -> None:
    """All the clips playing at once, with a column for each scene."""
    tiled = rearrange(_framed(clips), "(row column) f h w c -> c f (row h) (column w)", column=len(SCENES))
    write_video(file, torch.from_numpy(tiled) / 127.5 - 1, FPS)
