"""Check what `prepare` was asked for, before anything is read or written."""

import math
from pathlib import Path

from dfm.config.encoders import EncoderSpec
from dfm.data.media.framing import MAX_PIXELS, Framing
from dfm.encoders import describe, describe_pair
from dfm.errors import UserError
from dfm.grid import PATCH

MAX_AREA = 480 * 832
MAX_FPS = 1000


def choose_encoders(
    model: str | Path | None, vae: str | Path | None, text_encoder: str | Path | None, fingerprints: bool
) -> EncoderSpec:
    if model and not vae and not text_encoder:
        return describe(model, fingerprints)
    if vae and text_encoder and not model:
        return describe_pair(vae, text_encoder, fingerprints)
    raise UserError("give either --model (a Wan pipeline, or `builtin`), or both --vae and --text-encoder")


def choose_framing(
    spec: EncoderSpec,
    height: int | None,
    width: int | None,
    max_area: int | None,
    frames: int,
    fps: float | None,
    cut: bool,
) -> Framing:
    multiple, stride = spec.space_stride * PATCH[1], spec.time_stride
    if (height is None) != (width is None):
        raise UserError("give both --height and --width, or neither to keep each file's aspect ratio")
    for name, side in (("height", height), ("width", width)):
        if side is not None and (side < multiple or side % multiple):
            nearest = max(1, round(side / multiple)) * multiple
            raise UserError(f"--{name} {side} is not a positive multiple of {multiple}; try {nearest}")
    size = (height, width) if height and width else None
    if size and max_area is not None:
        raise UserError("--max-area has no effect with --height and --width; drop one or the other")
    area = math.prod(size) if size else MAX_AREA if max_area is None else max_area
    if not multiple**2 <= area <= MAX_PIXELS:
        raise UserError(f"frames of {area} pixels are out of range; ask for {multiple**2} to {MAX_PIXELS}")
    if frames < 1 or (frames - 1) % stride:
        below = max(1, frames - (frames - 1) % stride)
        raise UserError(f"--frames {frames} is not of the form {stride}n+1; try {below} or {below + stride}")
    if fps is not None and not 0 < fps <= MAX_FPS:
        raise UserError(f"--fps {fps:g} is out of range; give a rate above 0, up to {MAX_FPS}")
    return Framing(size, area, multiple, frames, stride, float(fps or spec.fps), cut)
