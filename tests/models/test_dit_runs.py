"""DiT under EDM takes Wan's own tests of the engines and of resuming. test_matrix.py has the layouts."""

import pytest

from tests.engines import test_agreement, test_resume, test_training
from tests.engines.conftest import both_engines, engine  # noqa: F401 (fixtures)
from tests.engines.support import CP, LONG_RUN, SP, TP
from tests.support.dit import TINY_DIT
from tests.support.oracle import assert_same_gradients
from tests.support.runs import MOCK, gradients, save_pretrained, stock_gradients, train_run

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return MOCK | {"model.pretrained": save_pretrained(tmp_path_factory.mktemp("dit"), TINY_DIT)}


@pytest.fixture(scope="module")
def settings(engine, shared):  # noqa: F811
    return shared | {"engine": engine}


@pytest.fixture(scope="module")
def uninterrupted(settings, tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("uninterrupted"), settings | LONG_RUN, ranks=2)


@pytest.mark.parametrize("layout", [pytest.param(SP, id="sp2"), pytest.param(TP, id="tp2", marks=slow)])
def test_every_gradient_is_that_of_the_plain_model(tmp_path, settings, layout):
    expected_metrics, expected = stock_gradients(settings)
    metrics, actual = gradients(tmp_path, settings | layout, ranks=2)
    assert_same_gradients(actual, expected)
    assert {key: metrics[key] for key in expected_metrics} == pytest.approx(expected_metrics, rel=1e-5)


@slow
def test_the_same_command_resumes_bit_for_bit(tmp_path, settings, uninterrupted):
    test_resume.test_the_same_command_resumes_bit_for_bit(tmp_path, settings, uninterrupted)


def test_one_process_trains_and_resumes_in_bf16(tmp_path, settings):
    test_resume.test_one_process_trains_and_resumes_in_bf16(tmp_path, settings)


@slow
def test_a_run_moves_to_another_layout_and_back(tmp_path, settings, uninterrupted):
    test_resume.test_a_run_moves_to_another_layout_and_back(tmp_path, settings, uninterrupted, 2, SP)


@slow
def test_lora_follows_peft(tmp_path, settings):
    test_training.test_lora_follows_peft(tmp_path, settings, 2, CP | {"model.recompute_granularity": "full"})


@slow
@pytest.mark.usefixtures("both_engines")
def test_the_engines_agree_under_strong_decay_and_clipping(tmp_path, shared):
    test_agreement.test_strong_decay_and_clipping_agree_for_every_parameter(tmp_path, shared)
