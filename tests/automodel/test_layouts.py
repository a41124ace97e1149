"""Every layout gives stock Diffusers' gradients."""

import pytest

from tests.support.oracle import assert_same_gradients
from tests.support.runs import MOCK, gradients, save_pretrained, stock_gradients

TP = {"model.tensor_model_parallel_size": 2}
SP = TP | {"model.sequence_parallel": True}
CP = {"model.context_parallel_size": 2}
HYBRID = {"fsdp.replicas": 2}
OFFLOAD = {"fsdp.cpu_offload": True}
slow = pytest.mark.slow

LAYOUTS = [
    pytest.param(1, {}, id="one"),
    pytest.param(2, {}, id="fsdp2"),
    pytest.param(4, HYBRID | {"train.global_batch_size": 8}, id="hybrid2x2"),
    pytest.param(2, TP, id="tp2"),
    pytest.param(2, CP, id="cp2"),
    pytest.param(4, SP | {"model.recompute_granularity": "selective"}, id="fsdp2-sp2-selective"),
    pytest.param(1, OFFLOAD | {"model.recompute_granularity": "full"}, id="offload-recomputed"),
    pytest.param(5, {"train.global_batch_size": 5}, id="fsdp5-uneven", marks=slow),
    pytest.param(4, SP | CP | OFFLOAD, id="sp2-cp2-offload", marks=slow),
    pytest.param(8, HYBRID | CP, id="hybrid2x2-cp2", marks=slow),
    pytest.param(8, HYBRID | TP, id="hybrid2x2-tp2", marks=slow),
]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return MOCK | {"engine": "automodel", "model.pretrained": save_pretrained(tmp_path_factory.mktemp("model"))}


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_gradients_are_those_of_stock_diffusers(tmp_path, settings, ranks, layout):
    batch = {key: value for key, value in layout.items() if key.startswith("train.")}
    expected_metrics, expected = stock_gradients(settings | batch)
    metrics, actual = gradients(tmp_path, settings | layout, ranks)
    assert_same_gradients(actual, expected)
    assert {key: metrics[key] for key in expected_metrics} == pytest.approx(expected_metrics, rel=1e-5)
