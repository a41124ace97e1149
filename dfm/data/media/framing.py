"""The size and length of the clips that a file is turned into."""

import math
from dataclasses import dataclass

import numpy as np

MAX_PIXELS = 10_000 * 12_500
"""In one frame. An 8K video has a quarter of this."""

type Size = tuple[int, int]
"""Height and width."""


class Unusable(Exception):
    """This file must be left out. The message says why."""


def require_sane(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise Unusable(f"has frames of {height}x{width}, above the limit of {MAX_PIXELS // 10**6} megapixels")


@dataclass(frozen=True)
class Framing:
    size: Size | None
    """None keeps the aspect ratio."""
    max_area: int
    multiple: int
    frames: int
    time_stride: int
    fps: float
    cut: bool = False
    """Make clips of the whole video, and not only of its start."""

    def scaled(self, height: float, width: float) -> Size:
        """The size to scale a picture to before `crop`, given the size that it is shown at."""
        if self.size:
            scale = max(self.size[0] / height, self.size[1] / width)
            scaled = round(height * scale), round(width * scale)
        else:
            scale = min(1, math.sqrt(self.max_area / (height * width))) + 1e-9  # an exact fit must not round down
            scaled = int(height * scale), int(width * scale)
        if min(scaled) < self.multiple:
            raise Unusable(
                f"is too small or narrow: {height:.0f}x{width:.0f} leaves a side under {self.multiple} pixels"
            )
        require_sane(*scaled)
        return scaled

    def crop(self, picture: np.ndarray) -> np.ndarray:
        """The centre of a scaled [H, W, 3] picture."""
        rows, columns = picture.shape[:2]
        height, width = self.size or (rows - rows % self.multiple, columns - columns % self.multiple)
        top, left = (rows - height) // 2, (columns - width) // 2
        return picture[top : top + height, left : left + width]
