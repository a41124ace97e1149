"""Changing `engine` changes no number."""

import pytest
import torch

from dfm.training.weights import InitialWeights
from tests.engines.support import CP, LONG_RUN, SMALL, TP, assert_close, assert_equal_weights, flat
from tests.support.oracle import assert_same_gradients, relative_error
from tests.support.runs import MOCK, gradients, train_run, trained

AUTOMODEL_LAYOUTS = [
    pytest.param(1, {}, id="one"),
    pytest.param(2, {}, id="fsdp2"),
    pytest.param(4, {"fsdp.replicas": 2}, id="hybrid2x2"),
    pytest.param(2, TP, id="tp2"),
    pytest.param(2, CP, id="cp2"),
]
TEN_STEPS = LONG_RUN | {"checkpoint.save_interval": None}


@pytest.fixture(scope="module")
def shared(both_engines, pretrained):
    return MOCK | {"model.pretrained": pretrained}


@pytest.fixture(scope="module")
def megatron_gradients(shared, tmp_path_factory):
    return gradients(tmp_path_factory.mktemp("step"), shared | {"engine": "megatron"})[1]


@pytest.fixture(scope="module")
def megatron_run(shared, tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("run"), shared | TEN_STEPS | {"engine": "megatron"})


@pytest.mark.parametrize(("ranks", "layout"), AUTOMODEL_LAYOUTS)
def test_every_gradient_agrees(tmp_path, shared, megatron_gradients, ranks, layout):
    _, actual = gradients(tmp_path, shared | layout | {"engine": "automodel"}, ranks)
    assert_same_gradients(actual, megatron_gradients)


@pytest.mark.parametrize(("ranks", "layout"), AUTOMODEL_LAYOUTS)
def test_ten_steps_agree(tmp_path, shared, megatron_run, ranks, layout):
    assert_close(train_run(tmp_path, shared | TEN_STEPS | layout | {"engine": "automodel"}, ranks), megatron_run)


def test_strong_decay_and_clipping_agree_for_every_parameter(tmp_path, shared):
    """Adam hides a gradient's scale, unless its epsilon is as large as the gradient."""
    strong = {"optimizer.weight_decay": 1, "optimizer.clip_grad": 0.1, "optimizer.adam_eps": 1e-3, "optimizer.lr": 0.03}
    strong |= {"optimizer.adam_beta1": 0.7, "optimizer.adam_beta2": 0.8, "train.train_iters": 3}
    runs = [train_run(tmp_path / name, shared | strong | {"engine": name}) for name in ("automodel", "megatron")]
    assert all(line["grad_norm"] > 0.1 for line in runs[0].lines())
    start = InitialWeights(runs[0].record())
    moves = ({name: after - start.read(name) for name, after in trained(run).items()} for run in runs)
    assert_same_gradients(*moves, tolerance=1e-3)


def test_bf16_runs_agree_as_far_as_bf16_can(tmp_path, shared):
    bf16 = shared | {"precision": "bf16", "train.train_iters": 4}
    ours, theirs = (train_run(tmp_path / name, bf16 | {"engine": name}) for name in ("automodel", "megatron"))
    assert [line["loss"] for line in ours.lines()] == pytest.approx([line["loss"] for line in theirs.lines()], rel=2e-3)
    assert relative_error(flat(trained(ours)), flat(trained(theirs))) < 2e-3


def test_a_run_starts_from_the_other_engines_weights(tmp_path, both_engines, engine, uninterrupted):
    other = {"automodel": "megatron", "megatron": "automodel"}[engine]
    standstill = {"scheduler.lr_warmup_iters": 1, "train.train_iters": 1}  # a warm-up starts at a rate of 0
    run = train_run(tmp_path, MOCK | TP | standstill | {"engine": other, "model.pretrained": uninterrupted.path}, 2)
    assert_equal_weights(trained(run), trained(uninterrupted))
    assert run.lines()[0]["loss"] < uninterrupted.lines()[0]["loss"]  # the same samples and noise


def test_training_from_scratch_starts_from_the_same_weights(tmp_path, both_engines):
    scratch = MOCK | SMALL | {"scheduler.lr_warmup_iters": 1, "train.train_iters": 1}
    sharded = trained(train_run(tmp_path / "automodel", scratch | {"engine": "automodel"}, 2))
    assert_equal_weights(trained(train_run(tmp_path / "megatron", scratch | TP | {"engine": "megatron"}, 2)), sharded)
    assert torch.count_nonzero(sharded["blocks.0.ffn.net.2.weight"]) == 24 * 40
