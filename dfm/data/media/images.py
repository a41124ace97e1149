"""Still and animated images, through Pillow."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, ImageSequence

from dfm.data.media.framing import MAX_PIXELS, Framing, Unusable, require_sane
from dfm.data.media.timeline import Shown

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # further pictures in a JPEG or TIFF are previews or pages


def image_frames(path: Path, framing: Framing) -> Iterator[Shown]:
    """Each frame must be rendered before the next is asked for."""
    try:
        image = Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise Unusable(f"has frames above the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise Unusable(f"cannot be decoded: it is not one of {', '.join(_FORMATS)}") from None
    with image:
        require_sane(image.height, image.width)
        if image.format not in _ANIMATED or not getattr(image, "is_animated", False):
            yield Shown(0, 0, partial(_render, image, framing))
            return
        start = 0.0
        for frame in ImageSequence.Iterator(image):
            frame.load()  # WebP tells a frame's duration only then
            milliseconds = frame.info.get("duration", 0)
            end = start + (milliseconds if milliseconds > 10 else 100) / 1000  # as browsers do
            yield Shown(start, end, partial(_render, frame, framing), 0.005 if image.format == "GIF" else 0.0005)
            start = end


def _render(stored: Image.Image, framing: Framing) -> np.ndarray:
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise Unusable("has 32-bit values with no stated range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA")).convert("RGB")
    elif image.mode != "CMYK":
        image = image.convert("RGB")
    height, width = framing.scaled(image.height, image.width)
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    if embedded := stored.info.get("icc_profile"):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
        if profile.profile.xcolor_space.strip() == image.mode:
            image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return framing.crop(np.asarray(image.convert("RGB")))
