import imageio.v3 as iio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfm import encoders
from dfm.demo.squares import FPS, SCENES, SQUARE, Scene, read_scene
from dfm.encoders.video_file import to_frames, write_video

OPPOSITE = {"left": "right", "right": "left", "up": "down", "down": "up"}


def frames_of(colour, direction, start=0):
    scene = Scene(colour, direction)
    return to_frames(scene.draw(scene.starts()[start]))


def test_every_training_clip_reads_as_its_caption_and_backwards_as_the_opposite():
    vae = encoders.load_vae("builtin")
    for scene in SCENES:
        for start in scene.starts():
            drawn = scene.draw(start)
            assert (drawn.amax(0) > 0).sum((1, 2)).tolist() == [SQUARE**2] * drawn.shape[1]
            for pixels in (drawn, vae.decode(vae.encode(drawn[None]))[0]):
                assert read_scene(to_frames(pixels)) == scene
                assert read_scene(to_frames(pixels)[::-1]) == (scene.colour, OPPOSITE[scene.direction])


def test_directions_are_those_on_screen_also_in_a_video_file(tmp_path):
    write_video(tmp_path / "clip.mp4", Scene("yellow", "up").draw((24, 0)), FPS)
    frames = iio.imread(tmp_path / "clip.mp4", plugin="pyav")
    assert (frames[0, -4, 4] > 128).tolist() == (frames[-1, 4, 4] > 128).tolist() == [True, True, False]
    assert read_scene(frames) == ("yellow", "up")


RED = frames_of("red", "right")
WRONG = {
    "black": np.zeros_like(RED),
    "full": np.broadcast_to(RED[0, 0, 0], RED.shape),
    "still": RED[[2] * 5],
    "there and back": RED[[0, 2, 4, 2, 0]],
    "blinking": RED * np.array([1, 1, 0, 1, 1], np.uint8)[:, None, None, None],
    "diagonal": np.stack([np.roll(frame, 6 * number, axis=0) for number, frame in enumerate(RED)]),
    "two squares": RED + frames_of("red", "right", -1),
    "white": RED[..., [0, 0, 0]],
    "changing colour": np.concatenate([RED[:3], frames_of("green", "right")[3:]]),
}


@pytest.mark.parametrize("name", WRONG)
def test_other_clips_read_as_nothing(name):
    assert read_scene(WRONG[name]) is None


@given(st.integers(0, 2**32), st.floats(0.05, 0.95))
def test_scattered_red_cells_read_as_nothing(seed, density):
    cells = np.random.default_rng(seed).random((5, 6, 6)) < density
    assert read_scene(cells.repeat(8, 1).repeat(8, 2)[..., None] * np.array([255, 0, 0])) is None
