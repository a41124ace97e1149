"""Pixels to a file that people can watch."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dfm.errors import UserError

_BT601 = 6  # FFmpeg's number for the matrix that RGB frames are converted with


def to_frames(pixels: Tensor) -> np.ndarray:
    """[3, F, H, W] in [-1, 1] -> [F, H, W, 3] bytes, rounded as Diffusers' pipelines do."""
    levels = (pixels.float() * 0.5 + 0.5).clamp_(0, 1).mul_(255).round_()
    return levels.to(torch.uint8).permute(1, 2, 3, 0).contiguous().cpu().numpy()


def check_video_path(path: Path, frames: int) -> None:
    """Refuse a name that `write_video` would refuse, before the work of making the frames."""
    suffix = path.suffix.lower()
    if suffix not in (".mp4", ".gif", ".png") or path.is_dir():
        raise UserError(f"cannot write {path}; name a file that ends in .mp4, .gif or .png")
    if suffix == ".png" and frames > 1:
        raise UserError(f"{path} cannot hold {frames} frames; ask for 1 frame, or name an .mp4 or .gif file")


@contextmanager
def quick_collections() -> Iterator[None]:
    """imageio collects garbage twice for each video, which takes long over all that torch has imported."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@quick_collections()
def write_video(path: Path, pixels: Tensor, fps: float) -> None:
    """Write [3, F, H, W] pixels in [-1, 1] as mp4 or gif, or one frame as png."""
    import imageio.v3 as iio

    check_video_path(path, pixels.shape[1])
    frames, suffix = to_frames(pixels), path.suffix.lower()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:  # imageio would read some names as URLs or as members of an archive
        if suffix == ".png":
            iio.imwrite(file, frames[0], plugin="pillow", extension=suffix)
        elif suffix == ".gif":
            # GIF counts in hundredths of a second. Rounding each frame's start keeps the speed right.
            starts = [10 * round(100 * number / fps) for number in range(len(frames) + 1)]
            durations = [end - start for start, end in pairwise(starts)]
            duration = durations if len(frames) > 1 else durations[0]
            iio.imwrite(file, frames, plugin="pillow", extension=suffix, is_batch=True, duration=duration, loop=0)
        else:
            with iio.imopen(file, "w", plugin="pyav", extension=suffix) as video:
                video.init_video_stream("libx264", fps=float(fps), pixel_format="yuv420p")
                stream: Any = video._video_stream  # imageio has no options for quality or colour tags
                stream.codec_context.options, stream.codec_context.colorspace = {"crf": "16"}, _BT601
                for frame in frames:
                    video.write_frame(frame)
