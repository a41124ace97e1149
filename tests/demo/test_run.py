import json
from functools import partial

import imageio.v3 as iio
import pytest

from dfm.cli import main
from dfm.demo.run import demo
from dfm.errors import UserError
from tests.support.ranks import run_ranks


def test_a_short_demo_makes_everything_and_scores_badly(tmp_path):
    out = tmp_path / "my ${demo}"
    (result,) = run_ranks(1, partial(demo, steps=51, clips_per_prompt=1), out)
    stored = json.loads((out / "result.json").read_text())
    assert stored["accuracy"] == result.accuracy < 0.3
    assert len(stored["videos"]) == result.clips == 16
    assert iio.imread(out / stored["videos"][-1]["file"], plugin="pyav").shape == (5, 48, 48, 3)
    assert iio.imread(out / "grid.png").ndim == 3
    assert len(iio.imread(out / "all.gif")) == 5
    (again,) = run_ranks(1, partial(demo, steps=51, clips_per_prompt=1), out)
    assert again.accuracy == result.accuracy


def test_another_folder_is_left_alone(tmp_path):
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        demo(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_whole_demo_learns(tmp_path):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["demo", "--out", str(tmp_path)])
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["clips"] >= 64
    assert result["accuracy"] >= 0.9
