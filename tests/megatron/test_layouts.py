"""The layout changes the speed and nothing else."""

import pytest

from dfm.training.weights import InitialWeights
from tests.engines.support import assert_close
from tests.megatron.layouts import LAYOUTS, LORA, TEN_STEPS, layouts
from tests.support.oracle import assert_same_gradients
from tests.support.runs import gradients, stock_gradients, train_run, trained


@pytest.fixture(scope="module")
def stock(settings):
    return stock_gradients(settings)


@pytest.fixture(scope="module")
def alone(settings, tmp_path_factory):
    return gradients(tmp_path_factory.mktemp("alone"), settings)


@pytest.fixture(scope="module")
def lora_reference(settings, tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("lora"), settings | TEN_STEPS | LORA)


def assert_same_step(actual, expected):
    for key in ("loss", "grad_norm"):
        assert actual[0][key] == pytest.approx(expected[0][key], rel=1e-5)
    assert_same_gradients(actual[1], expected[1])


def test_one_process_has_the_gradients_of_stock_diffusers(alone, stock):
    assert_same_step(alone, stock)


@layouts(quick=list(LAYOUTS)[1:12])
def test_every_gradient_is_that_of_one_process_and_of_stock_diffusers(settings, alone, stock, tmp_path, layout, ranks):
    step = gradients(tmp_path, settings | layout, ranks)
    assert_same_step(step, alone)
    assert_same_step(step, stock)


@layouts(quick=["dp2", "pp2", "fsdp2", "tp2-sp-cp2"])
def test_ten_steps_are_those_of_one_process(settings, reference, tmp_path, layout, ranks):
    assert_close(train_run(tmp_path, settings | TEN_STEPS | layout, ranks), reference)


@layouts(quick=[], slow=["fsdp2-tp2-sp"])
@pytest.mark.compiler
def test_fused_ops_rebuild_activations_from_sharded_weights(settings, reference, tmp_path, layout, ranks):
    assert_close(train_run(tmp_path, settings | TEN_STEPS | layout | {"model.compile": True}, ranks), reference)


@layouts(quick=["tp2", "pp2", "fsdp2"])
def test_lora_is_that_of_one_process(settings, lora_reference, tmp_path, layout, ranks):
    run = train_run(tmp_path, settings | TEN_STEPS | LORA | layout, ranks)
    assert_close(run, lora_reference)
    assert_same_gradients(trained(run), trained(lora_reference), tolerance=1e-3)


@layouts(quick=["fsdp2"], slow=["dp2", "pp2", "tp2-sp-cp2"])
def test_bf16_updates_fp32_masters_that_were_never_rounded(settings, stock, tmp_path, layout, ranks):
    small_steps = {"precision": "bf16", "optimizer.lr": 5e-6, "train.train_iters": 2}
    run = train_run(tmp_path, settings | small_steps | layout, ranks)
    assert run.lines()[0]["loss"] == pytest.approx(stock[0]["loss"], rel=1e-2)
    assert run.lines()[0]["grad_norm"] == pytest.approx(stock[0]["grad_norm"], rel=3e-2)
    before = InitialWeights(run.record())
    for name, after in trained(run).items():
        assert (after - before.read(name)).abs().max() < 1.1e-5, name
        assert (after != before.read(name)).float().mean() > 0.9, name
