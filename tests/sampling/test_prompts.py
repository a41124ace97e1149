import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dfm import encoders
from dfm.errors import UserError
from dfm.sampling.clips import open_image
from dfm.sampling.prompts import Prompt, Size, read_prompts

SPEC = encoders.describe("builtin")


def test_a_text_file_as_notepad_saves_it(tmp_path):
    (file := tmp_path / "prompts.txt").write_bytes('\ufeffa cat \r\n\r\n{"猫"}\u2028asleep\r\n'.encode())
    assert read_prompts(file) == [Prompt(prompt="a cat"), Prompt(prompt='{"猫"}\u2028asleep')]


def test_json_lines_have_their_own_settings_and_images_beside_them(tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text('{"prompt": "a", "seed": 0, "image": "a.png"}\n{"prompt": "b"}')
    assert read_prompts(file) == [Prompt(prompt="a", seed=0, image=tmp_path / "a.png"), Prompt(prompt="b")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b" \n", "no prompts"),
        ("p.txt", "a cat".encode("utf-16"), "UTF-8"),
        ("p.json", b'["a cat"]', "not a list of prompts"),
        ("p.jsonl", b'{"prompt": "a"}\na cat', "line 2, is not JSON"),
        ("p.jsonl", b'{"prompt": "a", "hieght": 32}', "line 1, hieght"),
        ("p.jsonl", b"[]", "line 1"),
    ],
)
def test_a_file_that_is_not_clear_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_prompts(tmp_path / name)


@given(st.integers(1, 200), st.integers(1, 200))
def test_a_size_is_possible_exactly_if_it_survives_the_way_to_tokens_and_back(frames, height):
    size = Size(frames, height, 32)
    _, time, rows, columns = size.latent_shape(SPEC)
    if Size.of_grid((time, rows // 2, columns // 2), SPEC) == size:
        size.check(SPEC)
    else:
        with pytest.raises(UserError, match=r"use \d+"):
            size.check(SPEC)


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_any_images_shape_gives_a_possible_size(height, width):
    size = Size(81, 480, 832).with_aspect(height, width, SPEC).check(SPEC)
    assert size.height >= size.width if height >= width else size.height <= size.width


def test_a_photo_is_read_upright_and_16_bits_are_scaled(tmp_path):
    grey, exif = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6), Image.Exif()
    exif[0x0112] = 6  # stored on its side
    Image.fromarray(np.rot90(grey).astype(np.uint16) * 257).save(tmp_path / "photo.png", exif=exif)
    assert np.array_equal(open_image(tmp_path / "photo.png"), np.dstack([grey] * 3))
