"""Read the clips of one file, decoding no more of it than they need."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dfm.data.media.framing import Framing, Unusable
from dfm.data.media.timeline import Shown, resample

IMAGE = re.compile(r"\.(a?png|avif|bmp|gif|hei[cf]|jfif|jpe?g|tiff?|webp)$", re.IGNORECASE)
VIDEO = re.compile(r"\.(3gp|avi|flv|h264|m2ts|m4v|mkv|mov|mp4|mpe?g|m?ts|mxf|ogv|webm|wmv|y4m)$", re.IGNORECASE)


class Span(NamedTuple):
    """A file's own frames from `start` up to, but without, `stop`."""

    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Clip:
    span: Span
    start_time: float  # in seconds from the file's first frame
    frames: np.ndarray  # [F, H, W, 3] bytes


def read_clips(path: Path, framing: Framing, spans: Sequence[Span] = (Span(),)) -> Iterator[Clip]:
    """At least one clip for each span, or `Unusable`. Spans that follow one another share one pass over the file."""

    from dfm.data.media.images import image_frames
    from dfm.data.media.videos import video_frames

    decode = image_frames if IMAGE.search(path.name) else video_frames
    numbered: Iterator[tuple[int, Shown]] = iter(())
    position = None  # how many frames have been taken from `numbered`

    def within(span: Span) -> Iterator[Shown]:
        nonlocal numbered, position
        if position is None or position > span.start:
            numbered = zip(count(1), decode(path, framing))
        for position, frame in numbered:
            if position > span.start:
                yield frame
            if position == span.stop:
                return

    try:
        for span in spans:
            yield from _cut(resample(within(span), framing.fps), span, framing)
    except (Unusable, MemoryError):
        raise
    except Exception as error:  # on a damaged file, or damaged EXIF, Pillow can raise nearly anything
        raise Unusable(f"cannot be decoded: {getattr(error, 'strerror', None) or error}") from None


def _cut(pictures: Iterable[tuple[float, np.ndarray]], span: Span, framing: Framing) -> Iterator[Clip]:
    for number in count() if framing.cut else [0]:
        taken = list(islice(pictures, framing.frames))
        if not taken and number == 0:
            raise Unusable(
                f"ends before start_frame {span.start}" if span.start else "cannot be decoded: it has no frames"
            )
        length = len(taken) - (len(taken) - 1) % framing.time_stride
        if length <= 0 or (number > 0 and length == 1 < framing.frames):  # a video's tail is no still image
            return
        clip = Clip(span, taken[0][0], np.stack([picture for _, picture in taken[:length]]))
        del taken
        yield clip
