from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dfm.training.weights import SeededWeights
from tests.support.runs import TINY

WIDE = TINY.model_copy(update={"ffn_hidden_size": 2500, "num_layers": 1})
NAME = "blocks.0.ffn.net.0.proj.weight"


def seeded(seed):
    return SeededWeights(SimpleNamespace(architecture=WIDE, lora=None, seed=seed))


def spans(extent):
    return st.lists(st.integers(0, extent), min_size=2, max_size=2, unique=True).map(lambda ends: slice(*sorted(ends)))


@given(spans(2500), spans(72))
def test_any_region_is_that_part_of_the_whole(rows, columns):
    weights = seeded(1)
    assert torch.equal(weights.read(NAME, (rows, columns)), weights.read(NAME)[rows, columns])


def test_initial_weights_have_their_moments_and_follow_the_seed():
    weight = seeded(1).read(NAME)
    assert weight.std().item() == pytest.approx(torch.nn.init.xavier_uniform_(weight.clone()).std().item(), rel=0.01)
    assert not torch.equal(weight[:100], weight[1024:1124])
    assert not torch.equal(weight, seeded(2).read(NAME))
    assert not seeded(1).read("proj_out.weight").any()
