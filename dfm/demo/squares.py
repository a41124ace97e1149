"""Clips of a coloured square that crosses a dark ground, and how to read one back."""

from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FRAMES, SIDE, SQUARE, SPEED = 5, 48, 24, 6  # all but the first in pixels
FPS = 4
COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}  # in rows and columns

_TRAVEL = SPEED * (FRAMES - 1)
_CELL = 8  # squares start on the built-in VAE's grid, so that it keeps their edges sharp


class Scene(NamedTuple):
    colour: str
    direction: str

    @property
    def caption(self) -> str:
        return f"a {self.colour} square moving {self.direction}"

    def starts(self) -> list[tuple[int, ...]]:
        """Every top left corner from which the square stays in view."""
        steps, room = DIRECTIONS[self.direction], SIDE - SQUARE
        return list(product(*(range(_TRAVEL * (step < 0), room - _TRAVEL * (step > 0) + 1, _CELL) for step in steps)))

    def draw(self, start: tuple[int, ...]) -> Tensor:
        """[3, FRAMES, SIDE, SIDE] in [-1, 1]"""
        clip = torch.zeros(3, FRAMES, SIDE, SIDE)
        for frame in range(FRAMES):
            top, left = (at + SPEED * frame * step for at, step in zip(start, DIRECTIONS[self.direction], strict=True))
            clip[:, frame, top : top + SQUARE, left : left + SQUARE] = torch.tensor(COLOURS[self.colour])[:, None, None]
        return 2 * clip - 1


SCENES = [Scene(*pair) for pair in product(COLOURS, DIRECTIONS)]


def read_scene(frames: np.ndarray) -> Scene | None:
    """What [frames, H, W, 3] bytes show, or None unless it is one patch of one colour that moves along one axis."""
    pixels = frames / 255
    lit = pixels.max(axis=3) > 0.4
    areas = lit.sum(axis=(1, 2)) / SQUARE**2
    if areas.min() < 0.5 or areas.max() > 2:
        return None
    places = [np.argwhere(frame) for frame in lit]
    if max(place.std(axis=0).max() for place in places) > 0.45 * SQUARE:  # a square's own is 0.29 of its side
        return None
    hues = pixels[lit] > pixels[lit].max(axis=1, keepdims=True) / 2
    colour = next((name for name, hue in COLOURS.items() if (hues == hue).all(axis=1).mean() > 0.8), None)
    velocity = np.polyfit(np.arange(len(frames)), [place.mean(axis=0) for place in places], 1)[0]
    along = {name: velocity @ step for name, step in DIRECTIONS.items()}
    direction = max(along, key=along.__getitem__)
    is_clear = along[direction] > max(SPEED / 2, 2 * np.abs(velocity).min())
    return Scene(colour, direction) if colour and is_clear else None
