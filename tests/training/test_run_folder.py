import shutil

import pytest

from dfm.errors import UserError
from dfm.training.run_folder import RunFolder
from dfm.training.weights import run_weights
from tests.support.runs import MOCK, save_pretrained, train_run, train_with


@pytest.fixture
def settings(tmp_path):
    return MOCK | {"model.pretrained": save_pretrained(tmp_path / "model"), "train.train_iters": 1}


def test_a_checkpoint_that_a_lora_builds_on_is_not_pruned(tmp_path, settings):
    base = train_run(tmp_path / "base", settings)
    lora = train_run(tmp_path / "lora", settings | {"model.pretrained": base.path, "lora.rank": 2})
    merged = run_weights(lora).read("blocks.0.attn1.to_q.weight")
    train_run(
        base.path, settings | {"train.train_iters": 3, "checkpoint.save_interval": 1, "checkpoint.most_recent_k": 1}
    )
    assert [checkpoint.step for checkpoint in base.checkpoints()] == [1, 3]
    assert run_weights(lora).read("blocks.0.attn1.to_q.weight").equal(merged)


def test_a_folder_that_is_being_trained_in_is_left_alone(tmp_path, settings):
    run = RunFolder(tmp_path / "run")
    with run.writing(), pytest.raises(UserError, match="another command is writing"):
        train_with(settings | {"engine": "automodel", "checkpoint.save": run.path})
    assert not run.exists


def test_files_that_dfm_did_not_write_are_not_replaced(tmp_path, settings):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        train_with(settings | {"checkpoint.save": tmp_path})
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize("keys", [["save", "load"], ["load"]])
def test_nvidias_checkpoints_are_not_passed_over_in_silence(tmp_path, settings, keys):
    (tmp_path / "latest_train_state.pt").touch()
    with pytest.raises(UserError, match="convert one to Diffusers"):
        train_with(settings | {"checkpoint.save": tmp_path / "new"} | {f"checkpoint.{key}": tmp_path for key in keys})


def test_a_lora_refuses_a_base_that_was_trained_anew_and_a_full_run_outlives_it(tmp_path, settings):
    base, on_base = train_run(tmp_path / "base", settings), settings | {"model.pretrained": tmp_path / "base"}
    lora, full = train_run(tmp_path / "lora", on_base | {"lora.rank": 2}), train_run(tmp_path / "full", on_base)
    shutil.rmtree(base.path)
    assert train_run(full.path, on_base | {"train.train_iters": 2}).checkpoint().step == 2
    train_run(base.path, settings | {"optimizer.lr": 0.1})
    with pytest.raises(UserError, match="not the one that this run started from"):
        run_weights(lora)
