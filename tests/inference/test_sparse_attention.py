"""Weights that were trained with sparse attention are always run with it."""

import json

import imageio.v3 as iio
import pytest

from dfm.inference.export import export
from tests.support.generation import difference, our_frames
from tests.support.runs import train_run

PROMPT, SIZE = "a red cat", {"height": 144, "width": 240, "frames": 1, "steps": 2}  # a whole tile and a small one


@pytest.fixture(scope="module")
def run(tmp_path_factory, tuning_of):
    """Sparse after step 2, and dense after step 3."""
    sparse = {"model.attention_density": 0.3, "model.attention_dense_iters": 1, "train.train_iters": 3}
    often = {"checkpoint.save_interval": 2, "train.eval_interval": 2, "train.eval_iters": 0}
    samples = {"samples.prompts": [PROMPT]} | {f"samples.{key}": value for key, value in SIZE.items()}
    return train_run(tmp_path_factory.mktemp("sparse"), tuning_of("t2v") | sparse | often | samples)


def test_previews_the_run_and_its_export_agree_and_are_not_dense(run, tmp_path, capsys):
    out = export(run.path, tmp_path / "out", step=2)
    assert "need sparse attention at density 0.3" in capsys.readouterr().err
    (exported,), (from_run,) = our_frames(out, PROMPT, **SIZE), our_frames(run.path, PROMPT, step=2, **SIZE)
    assert difference(exported, from_run) == 0
    assert difference(exported[0], iio.imread(run.path / "samples/step_0000002/00.png")) <= 1

    notes = json.loads((out / "dfm.json").read_text())
    assert notes.pop("sparse_attention") == {"transformer": 0.3}
    (out / "dfm.json").write_text(json.dumps(notes))
    assert difference(exported, our_frames(out, PROMPT, **SIZE)[0]) > 2


def test_a_closing_dense_phase_gives_an_ordinary_export(run, tmp_path, capsys):
    out = export(run.path, tmp_path / "out")
    assert "sparse" not in capsys.readouterr().err
    assert json.loads((out / "dfm.json").read_text())["sparse_attention"] == {}
