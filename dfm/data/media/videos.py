"""Video files, through PyAV."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter

from dfm.data.media.framing import MAX_PIXELS, Framing, Unusable, require_sane
from dfm.data.media.timeline import Shown

# Without full chroma, FFmpeg's tables make pictures darker by a level and a half.
_SCALING = Interpolation.BICUBIC | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND
_UNTAGGED = 2
_MAX_SLACK = 0.002  # a coarser clock counts whole frames, and is exact


def video_frames(path: Path, framing: Framing) -> Iterator[Shown]:
    limit: dict = {"max_pixels": str(MAX_PIXELS)}
    with av.open(path, options=limit) as container:
        streams = [
            item for item in container.streams.video if av.stream.Disposition.attached_pic not in item.disposition
        ]
        if not streams:
            raise Unusable("cannot be decoded: it has no video stream")
        stream = max(streams, key=lambda item: av.stream.Disposition.default in item.disposition)
        if stream.codec_context is None:
            raise Unusable("cannot be decoded: its codec is unknown")
        require_sane(stream.codec_context.height, stream.codec_context.width)
        stream.codec_context.thread_count = 1  # files are decoded side by side instead
        stream.codec_context.options = limit
        frames = container.decode(stream)
        if (first := next(frames, None)) is None:
            return
        render = _Renderer(first, float(stream.sample_aspect_ratio or 1), framing)
        slack = min(float(stream.time_base or 0), _MAX_SLACK)
        for (start, frame), (end, _) in pairwise(_timed(chain([first], frames), stream)):
            yield Shown(start, end, partial(render, frame), slack)


def _timed(frames: Iterator[av.VideoFrame], stream: av.VideoStream) -> Iterator[tuple[float, av.VideoFrame]]:
    """Each frame with its seconds since the first, then the last one again with the time at which it ends."""
    unit, usual = float(stream.time_base or 0), 1 / float(stream.guessed_rate or 25)
    avi = stream.container.format.name == "avi"  # it stores no times of showing, and FFmpeg's guesses are out of order
    now, duration, before = 0.0, 0.0, None
    for frame in frames:
        stamp = frame.dts if avi else frame.best_effort_timestamp
        # Raw streams have no timestamps, and those of joined recordings start again.
        now += (stamp - before) * unit if stamp is not None and before is not None and stamp > before else duration
        yield now, frame
        duration, before = frame.duration * unit or usual, stamp
    yield now + duration, frame


class _Renderer:
    """Scales before it converts to RGB or turns, which is most of the speed. The first frame decides the geometry."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: float, framing: Framing) -> None:
        self.framing, self.reformatter = framing, VideoReformatter()
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        # A stored point (x, y) is shown at (a x + c y, b x + d y).
        self.transposed = abs(b) > abs(a)
        down, across = (b, c) if self.transposed else (d, a)
        self.flips = tuple(axis for axis, direction in enumerate((down, across)) if direction < 0)
        order = -1 if self.transposed else 1
        shown = (first.height, first.width * pixel_aspect)[::order]
        self.height, self.width = framing.scaled(*shown)[::order]

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        colours: dict = {}
        if frame.colorspace == _UNTAGGED and (frame.width >= 1280 or frame.height > 576):
            colours = {"src_colorspace": "itu709"}  # players take untagged HD for BT.709
        if frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):  # HDR, as phones record by default
            colours = {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
        alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        picture = self.reformatter.reformat(
            frame, self.width, self.height, "rgba" if alpha else "rgb24", interpolation=_SCALING, threads=1, **colours
        ).to_ndarray()
        if alpha:
            picture = (picture[..., :3] * (picture[..., 3:] / np.float32(255))).round().astype(np.uint8)
        return self.framing.crop(np.flip(picture.swapaxes(0, 1) if self.transposed else picture, self.flips))
