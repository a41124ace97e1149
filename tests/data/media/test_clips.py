import io
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from dfm.data.media.clips import Span, read_clips
from dfm.data.media.framing import Framing, Unusable
from tests.support.clips import picture, real_clip, scene, write_clip

FRAMING = Framing(size=None, max_area=480 * 832, multiple=16, frames=81, time_stride=4, fps=16)


def read(path, **changes):
    (clip,) = read_clips(path, replace(FRAMING, **changes))
    return clip.frames


def assert_shows(frames, expected, within=1.5):
    assert frames.shape == expected.shape
    assert np.abs(frames.astype(int) - expected).mean(axis=(1, 2)).max() <= within


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_display_matrix_is_obeyed(tmp_path, turns, mirrored):
    # A player turns the picture anticlockwise, then mirrors it.
    stored = np.rot90(scene()[:, :, ::-1] if mirrored else scene(), -turns, axes=(1, 2))
    path = write_clip(tmp_path / "a.mp4", stored, setup=lambda _, s: s.set_display_rotation(90 * turns, hflip=mirrored))
    assert_shows(read(path), scene())


def test_wide_pixels_in_a_turned_video(tmp_path):
    def setup(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    stored = np.rot90(scene(), -1, axes=(1, 2))[:, :, ::2]
    assert_shows(read(write_clip(tmp_path / "a.mp4", stored, setup=setup)), scene(), within=2.5)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "h264"])
@pytest.mark.parametrize("fps", [8, 16, 25, 60])
def test_any_rate_in_any_container_plays_at_its_speed(tmp_path, suffix, fps):
    source = scene(2 * fps, fps)
    on_screen = source[np.arange(29) * fps // 16]
    assert_shows(read(write_clip(tmp_path / f"a.{suffix}", source, fps)), on_screen, within=2)


def test_a_variable_rate_with_a_late_start(tmp_path):
    times = np.array([0, 0.5, 0.75, 0.8, 0.85, 1.0, 1.01])
    path = write_clip(tmp_path / "a.mkv", np.stack([picture(time) for time in times]), times=times + 7)
    assert_shows(read(path, fps=4), np.stack([picture(time) for time in (0, 0, 0.5, 0.75, 1.0)]))


@pytest.mark.parametrize(
    "options",
    [
        {"colorspace": 1, "color_range": 1},
        {"colorspace": 1, "color_range": 2},
        {"colorspace": 5, "color_range": 2},
        {"colorspace": 9, "pixel_format": "yuv444p10le"},
        {"codec": "png", "pixel_format": "rgb48be"},
    ],
)
def test_colours_come_back(tmp_path, options):
    assert_shows(read(write_clip(tmp_path / "a.mov", **options)), scene(), within=2)


def test_untagged_hd_is_bt709(tmp_path):
    def untag(_, stream):
        stream.codec_context.colorspace = 2

    frames = scene(1, height=16, width=1280)
    assert_shows(read(write_clip(tmp_path / "a.mp4", frames, colorspace=1, setup=untag)), frames)


def test_hdr_reference_white_is_white(tmp_path):
    white = np.full((1, 16, 16, 3), 191, np.uint8)  # 75% of the HLG signal
    hlg = {"colorspace": 9, "color_primaries": 9, "color_trc": 18}
    assert read(write_clip(tmp_path / "a.mp4", white, pixel_format="yuv420p10le", **hlg)).min() > 240


def test_transparency_shows_black_in_videos_and_images(tmp_path):
    alpha = np.broadcast_to(np.repeat(np.uint8([0, 128, 255]), 16)[:, None], (1, 32, 48, 1))
    frames = np.concatenate([scene(1), alpha], axis=3)
    Image.fromarray(frames[0]).save(tmp_path / "a.png")
    for path in (tmp_path / "a.png", write_clip(tmp_path / "a.mov", frames, codec="png", pixel_format="rgba")):
        assert_shows(read(path), scene(1) * (alpha / 255), within=0.5)


@pytest.mark.parametrize("with_video", [True, False])
def test_audio_may_come_first(tmp_path, with_video):
    with av.open(write_clip(tmp_path / "plain.mkv")) as plain, av.open(tmp_path / "a.mkv", "w") as container:
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        video = container.add_stream_from_template(plain.streams.video[0]) if with_video else None
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
        silence.sample_rate = 8000
        container.mux(audio.encode(silence))
        for packet in plain.demux():
            if packet.size and video:
                packet.stream = video
                container.mux(packet)
    if with_video:
        assert_shows(read(tmp_path / "a.mkv"), scene())
    else:
        with pytest.raises(Unusable, match="no video stream"):
            read(tmp_path / "a.mkv")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_orientation_is_obeyed(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to show
    quality = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(suffix, {})
    Image.fromarray(np.rot90(picture())).save(path := tmp_path / f"a.{suffix}", exif=exif, **quality)
    assert_shows(read(path), scene(1))


def test_grey_palette_cmyk_and_profiled_images(tmp_path):
    colour, grey = Image.fromarray(picture()), picture()[..., 0]
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    colour.quantize().save(tmp_path / "palette.png")
    colour.convert("CMYK").save(tmp_path / "cmyk.tif")
    colour.save(tmp_path / "profiled.png", icc_profile=profile)
    colour.save(tmp_path / "misnamed.jpg", "PNG")
    for path in list(tmp_path.iterdir()):
        assert_shows(read(path), scene(1))
    for levels in (grey, grey.astype(np.uint16) * 257):
        Image.fromarray(levels).save(tmp_path / "grey.png")
        assert_shows(read(tmp_path / "grey.png"), np.repeat(grey[None, ..., None], 3, axis=3), within=0)


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_animations_keep_their_timing(tmp_path, suffix):
    first, *rest = map(Image.fromarray, frames := scene(3, fps=1))
    first.save(
        path := tmp_path / f"a.{suffix}", save_all=True, append_images=rest, duration=[100, 300, 100], lossless=True
    )
    assert_shows(read(path, fps=10), frames[[0, 1, 1, 1, 2]], within=0)


def test_a_fixed_size_covers_and_crops_the_centre(tmp_path):
    frames = scene(1, height=64, width=96)
    assert_shows(read(write_clip(tmp_path / "a.mp4", frames), size=(32, 32)), scene(1)[:, :, 8:40], within=2.5)


def test_a_real_720p_clip():
    assert read(real_clip(), frames=5).shape == (5, 464, 832, 3)


@given(st.integers(16, 5000), st.integers(16, 5000), st.integers(200, 900))
def test_frames_are_never_enlarged_nor_above_the_area(height, width, side):
    assume(max(height, width) < 50 * min(height, width))
    framing = replace(FRAMING, max_area=side**2)
    scaled = framing.scaled(height, width)
    rows, columns, _ = framing.crop(np.empty((*scaled, 3), np.uint8)).shape
    assert rows % 16 == columns % 16 == 0
    assert height >= scaled[0] >= rows > scaled[0] - 16
    assert rows * columns <= side**2
    assert abs(scaled[0] / height - scaled[1] / width) <= 1 / min(height, width)


@pytest.mark.parametrize(("length", "clips"), [(3, [1]), (18, [9, 9]), (21, [9, 9]), (25, [9, 9, 5])])
def test_cutting_uses_the_whole_video(tmp_path, length, clips):
    found = list(read_clips(write_clip(tmp_path / "a.mp4", scene(length)), replace(FRAMING, frames=9, cut=True)))
    assert [len(clip.frames) for clip in found] == clips
    assert [clip.start_time for clip in found] == [9 * number / 16 for number in range(len(clips))]
    assert_shows(np.concatenate([clip.frames for clip in found]), scene(sum(clips)))


def test_spans_may_touch_and_overlap(tmp_path):
    path, spans = write_clip(tmp_path / "a.mp4", scene(30)), [Span(2, 7), Span(7, 16), Span(10, 15), Span(21)]
    for span, clip in zip(spans, read_clips(path, FRAMING, spans), strict=True):
        assert_shows(clip.frames, scene(30)[span.start : span.stop])
    with pytest.raises(Unusable, match="start_frame 30"):
        list(read_clips(path, FRAMING, [Span(30)]))


@pytest.mark.parametrize("suffix", ["mp4", "webm", "png", "gif", "webp"])
@given(st.data())
def test_damage_is_reported_or_survived(tmp_path, suffix, data):
    path = tmp_path / f"a.{suffix}"
    if suffix in ("mp4", "webm"):
        content = write_clip(path, codec="libx264" if suffix == "mp4" else "libvpx-vp9").read_bytes()
    else:
        first, *rest = map(Image.fromarray, scene(3))
        first.save(buffer := io.BytesIO(), suffix, save_all=True, append_images=rest)
        content = buffer.getvalue()
    cut = data.draw(st.integers(0, len(content) - 1))
    path.write_bytes(content[:cut] + bytes(data.draw(st.sampled_from([0, len(content) - cut]))))
    try:
        assert read(path).shape[1:] == (32, 48, 3)
    except Unusable as reason:
        assert "cannot be decoded" in str(reason)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_sizes_out_of_range_are_refused(tmp_path):
    Image.new("1", (12_000, 12_000)).save(tmp_path / "huge.png")
    Image.new("1", (16_000, 12_000)).save(tmp_path / "huger.png")
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W12000 H12000 F16:1 C420\nFRAME\n")
    for path in list(tmp_path.iterdir()):
        with pytest.raises(Unusable, match="limit of 125 megapixels"):
            read(path)
    Image.new("RGB", (100, 15)).save(tmp_path / "tiny.png")
    with pytest.raises(Unusable, match="too small"):
        read(tmp_path / "tiny.png")
