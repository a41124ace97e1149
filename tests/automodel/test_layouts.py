"""Every layout gives stock Diffusers' gradients."""

import pytest

from dfm.config.checks import data_parallel_size
from dfm.errors import UserError
from tests.engines.support import CP, SP, TP, assert_close, assert_identical, interrupted_copy
from tests.support.oracle import assert_same_gradients
from tests.support.runs import config_of, gradients, stock_gradients, train_run

HYBRID = {"fsdp.replicas": 2}
OFFLOAD = {"fsdp.cpu_offload": True}
slow = pytest.mark.slow

LAYOUTS = [
    pytest.param(1, {}, id="one"),
    pytest.param(2, {}, id="fsdp2", marks=slow),
    pytest.param(4, HYBRID | {"train.global_batch_size": 8}, id="hybrid2x2", marks=slow),
    pytest.param(2, TP, id="tp2", marks=slow),
    pytest.param(2, CP, id="cp2", marks=slow),
    pytest.param(4, SP | {"model.recompute_granularity": "selective"}, id="fsdp2-sp2-selective"),
    pytest.param(1, OFFLOAD | {"model.recompute_granularity": "full"}, id="offload-recomputed"),
    pytest.param(2, {"model.compile": True}, id="fsdp2-fused", marks=[slow, pytest.mark.compiler]),
    pytest.param(5, {"train.global_batch_size": 5}, id="fsdp5-uneven", marks=slow),
    pytest.param(6, TP | {"train.global_batch_size": 3}, id="fsdp3-tp2", marks=slow),
    pytest.param(4, SP | CP | OFFLOAD, id="sp2-cp2-offload", marks=slow),
    pytest.param(8, HYBRID | CP, id="hybrid2x2-cp2", marks=slow),
    pytest.param(8, HYBRID | TP, id="hybrid2x2-tp2", marks=slow),
]


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_gradients_are_those_of_stock_diffusers(tmp_path, settings, ranks, layout):
    batch = {key: value for key, value in layout.items() if key.startswith("train.")}
    expected_metrics, expected = stock_gradients(settings | batch)
    metrics, actual = gradients(tmp_path, settings | layout, ranks)
    assert_same_gradients(actual, expected)
    assert {key: metrics[key] for key in expected_metrics} == pytest.approx(expected_metrics, rel=1e-5)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(4, HYBRID | OFFLOAD, id="hybrid2x2-offload", marks=slow),
        pytest.param(4, HYBRID | OFFLOAD | {"lora.rank": 4}, id="hybrid2x2-offload-lora", marks=slow),
        pytest.param(4, TP | {"lora.rank": 1}, id="fsdp2-tp2-lora-with-empty-shards"),
        pytest.param(10, SP | {"train.global_batch_size": 5}, id="fsdp5-sp2-uneven", marks=slow),
    ],
)
def test_a_layout_resumes_exactly_and_on_one_rank(tmp_path, settings, ranks, layout):
    common = settings | {"train.train_iters": 3, "checkpoint.save_interval": 1, "ema.decay": 0.1}
    run = train_run(tmp_path / "run", common | layout, ranks)
    assert_identical(train_run(interrupted_copy(run, 2, tmp_path / "same").path, common | layout, ranks), run)
    alone = common | {key: value for key, value in layout.items() if key.startswith(("train.", "lora."))}
    assert_close(train_run(interrupted_copy(run, 1, tmp_path / "alone").path, alone), run)


def test_replicas_that_leave_nothing_to_shard_are_refused(settings):
    with pytest.raises(UserError, match=r"fsdp\.replicas=2 leaves each replica one"):
        data_parallel_size(config_of(settings | HYBRID), world_size=2)
