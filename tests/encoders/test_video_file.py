import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from dfm.encoders.video_file import write_video
from dfm.errors import UserError

FRAMES = np.stack([np.full((16, 32, 3), (200, 20 * number, 40), np.uint8) for number in range(8)])
PIXELS = torch.from_numpy(FRAMES).permute(3, 0, 1, 2) / 127.5 - 1


def test_an_mp4_keeps_its_colours_and_rate(tmp_path):
    write_video(path := tmp_path / "new" / "a: b.MP4", PIXELS, 24)
    with av.open(path) as container:
        assert container.streams.video[0].average_rate == 24
        frames = list(container.decode(video=0))
    assert frames[0].colorspace == 6
    assert np.abs(np.stack([frame.to_ndarray(format="rgb24") for frame in frames]) - FRAMES.astype(int)).max() <= 5


def test_a_gif_keeps_its_length(tmp_path):
    write_video(tmp_path / "a.gif", PIXELS, 16)
    with Image.open(tmp_path / "a.gif") as gif:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 500
        assert np.array_equal(gif.convert("RGB"), FRAMES[-1])


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_one_frame_is_exact(tmp_path, name):
    write_video(tmp_path / name, PIXELS[:, :1], 16)
    assert np.array_equal(Image.open(tmp_path / name).convert("RGB"), FRAMES[0])


@pytest.mark.parametrize("name", ["a.png", "a.avi"])
def test_a_name_that_cannot_hold_the_clip_is_refused(tmp_path, name):
    with pytest.raises(UserError, match="mp4"):
        write_video(tmp_path / name, PIXELS, 16)
    assert not list(tmp_path.iterdir())
