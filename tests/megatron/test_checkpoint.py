"""Resuming under the layouts that only this engine has. tests/engines has the rest."""

import math
from collections import Counter
from unittest.mock import patch

import pytest

from dfm.training.stored_weights import StoredWeights
from dfm.training.weights import FileWeights
from tests.engines.support import assert_close, assert_identical, interrupted_copy
from tests.megatron.layouts import FSDP, LAYOUTS, LORA, SP, TEN_STEPS, TP, layouts
from tests.support.ranks import run_ranks
from tests.support.runs import train_run, train_with, trained

FOUR_STEPS = TEN_STEPS | {"train.train_iters": 4, "checkpoint.save_interval": 2, "precision": "bf16"}


@layouts(quick=["fsdp2"], slow=["pp2-dp2", "tp2-sp-cp2", "fsdp2-tp2-sp", "dp4-two-optimizers", "fsdp2-two-replicas"])
@pytest.mark.parametrize("adapters", [{}, pytest.param(LORA, marks=pytest.mark.slow)], ids=["whole", "lora"])
def test_the_same_layout_resumes_bit_for_bit(settings, tmp_path, layout, ranks, adapters):
    command = settings | FOUR_STEPS | layout | adapters
    uninterrupted = train_run(tmp_path / "whole", command, ranks)
    resumed = interrupted_copy(uninterrupted, 2, tmp_path / "resumed")
    assert_identical(train_run(resumed.path, command, ranks), uninterrupted)


@pytest.mark.parametrize(
    "route",
    [
        ["pp2", "fsdp2", "tp2-sp"],
        pytest.param(["fsdp2-tp2-sp", "pp3", "dp4-two-optimizers", "pp2-tp2", "one"], marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_a_run_moves_from_layout_to_layout(settings, reference, tmp_path, route):
    for leg, (layout, ranks) in enumerate(map(LAYOUTS.get, route), 1):
        run = train_run(tmp_path, settings | TEN_STEPS | layout | {"train.train_iters": 10 * leg // len(route)}, ranks)
    assert_close(run, reference)


def elements_read(source, settings):
    counts, read = Counter(), source.read

    def counting(self, name, region=()):
        tensor = read(self, name, region)
        counts[getattr(self, "prefix", "model.") + name] += tensor.numel()
        return tensor

    with patch.object(source, "read", counting):
        train_with(settings)
    return counts


@layouts(quick=["dp2"], slow=["fsdp2", "pp2-dp2"])
def test_ranks_read_each_weight_once_between_them(settings, reference, tmp_path, layout, ranks):
    sizes = {f"model.{name}": weight.numel() for name, weight in trained(reference).items()}
    for step, source in enumerate([FileWeights, StoredWeights], 1):  # from the pipeline, then from the checkpoint
        command = settings | layout | {"checkpoint.save": tmp_path, "train.train_iters": step}
        counts = run_ranks(ranks, elements_read, source, command)
        assert {name: sum(count[name] for count in counts) for name in sizes} == sizes
        assert max(sum(count[name] for name in sizes) for count in counts) < 0.6 * sum(sizes.values())


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, SP | FSDP], ids=["tp2", "fsdp-tp2-sp"])
def test_tensor_parallel_ranks_read_only_their_part(settings, reference, layout):
    name = "blocks.1.ffn.net.2.weight"
    command = settings | layout | {"checkpoint.save": None, "train.train_iters": 1}
    for count in run_ranks(2, elements_read, FileWeights, command):
        assert count[f"model.{name}"] == math.prod(trained(reference)[name].shape) // 2
