"""From frames with timestamps to frames at a steady rate."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np


class Shown(NamedTuple):
    """A frame, and the seconds between which it is on screen. Only the frames that are kept get rendered."""

    start: float
    end: float
    render: Callable[[], np.ndarray]  # [H, W, 3] bytes, scaled and cropped
    slack: float = 0  # how far the file's clock may have rounded `end` up


def resample(frames: Iterable[Shown], fps: float) -> Iterator[tuple[float, np.ndarray]]:
    """The time and picture at each tick of the new rate, from the first frame on."""
    tick, origin = 0, 0.0
    for frame in frames:
        if tick == 0:
            origin = frame.start
        picture = None
        while tick == 0 or origin + tick / fps < frame.end - frame.slack - 1e-6:
            picture = frame.render() if picture is None else picture
            yield origin + tick / fps, picture
            tick += 1
