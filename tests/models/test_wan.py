from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dfm.models.build import build_model
from dfm.models.layout import Inputs
from dfm.models.wan.architecture import PRESETS
from tests.support.models import packed_twin, random_inputs, retained_bytes, run_backward, stock_twin
from tests.support.oracle import assert_same_gradients, relative_error, stock_prediction
from tests.support.runs import TINY

grids = st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 5))
# A lone token attends only to itself, so its q and k have no gradient to compare.
samples = st.lists(st.tuples(grids, st.sampled_from([1, 2, 9, 511, 512])), min_size=1, max_size=4).filter(
    lambda pack: any(max(grid) > 1 for grid, _ in pack)
)
MIXED = [((3, 3, 5), 7), ((1, 3, 3), 2), ((2, 1, 4), 512), ((1, 1, 1), 1)]

VARIANTS = {
    "text-to-video": TINY,
    "image-to-video": TINY.model_copy(update={"condition_channels": 8, "image_width": 10}),
    "image-to-video without CLIP": TINY.model_copy(update={"condition_channels": 8}),
    "first frame given": TINY.model_copy(update={"takes_first_frame": True}),
}


@pytest.mark.parametrize("variant", VARIANTS)
@given(samples=samples)
@settings(max_examples=12)
def test_forward_and_gradients_match_stock_diffusers(variant, samples):
    stock, inputs = stock_twin(VARIANTS[variant]).double(), random_inputs(VARIANTS[variant], samples)
    expected, expected_gradients = run_backward(stock, stock_prediction(stock, inputs))
    model = packed_twin(VARIANTS[variant], stock)
    actual, gradients = run_backward(model, model(inputs))
    assert relative_error(actual, expected) < 1e-5
    assert_same_gradients(gradients, expected_gradients)


@pytest.mark.parametrize("recompute", [(2, 0), (0, 2), (1, 1)])
def test_recomputation_changes_no_bit(recompute):
    stock, inputs = stock_twin(TINY), random_inputs(TINY, MIXED)
    plain, model = packed_twin(TINY, stock), packed_twin(TINY, stock)
    model.recompute_first(*recompute)
    torch.testing.assert_close(run_backward(model, model(inputs)), run_backward(plain, plain(inputs)), rtol=0, atol=0)


def test_each_recomputation_mode_keeps_less_and_only_full_runs_attention_again():
    stock, inputs = stock_twin(TINY), random_inputs(TINY, [((4, 8, 8), 7)])
    kept, attention_calls = [], []
    for recompute in [(0, 0), (0, 1), (0, 2), (1, 1), (2, 0)]:
        model = packed_twin(TINY, stock)
        model.recompute_first(*recompute)
        kept.append(retained_bytes(model, inputs))
        with torch.profiler.profile() as trace:
            model(inputs).sum().backward()
        attention_calls.append(sum(event.name.endswith("flash_attention_for_cpu") for event in trace.events()))
    assert all(more > less for more, less in pairwise(kept)), kept
    assert attention_calls == [4, 4, 4, 6, 8]


def test_pipeline_stages_chain_to_the_whole_model():
    architecture = VARIANTS["image-to-video"].model_copy(update={"num_layers": 4})
    stock, inputs = stock_twin(architecture), random_inputs(architecture, MIXED)
    stages = [packed_twin(architecture, stock, stage=stage, stages=3) for stage in range(3)]
    carried = None
    for stage in stages:
        carried = stage(inputs, carried)
    assert relative_error(carried, stock_prediction(stock, inputs)) < 1e-5
    assert sorted(name for stage in stages for name in stage.full_shapes) == sorted(stock.state_dict())


def test_generation_memo_gives_the_same_prediction():
    model, inputs = packed_twin(TINY, stock_twin(TINY)), random_inputs(TINY, MIXED)
    remembering = Inputs(inputs.pack, inputs.timesteps, memo={})
    with torch.no_grad():
        model(remembering)
        assert torch.equal(model(remembering), model(inputs))
    assert len(remembering.memo) == 1 + TINY.num_layers


@pytest.mark.parametrize("name", PRESETS)
def test_presets_count_their_parameters(name):
    architecture = PRESETS[name]
    counted = sum(shape.numel() for shape in build_model(architecture).full_shapes.values())
    assert counted == architecture.num_layers * architecture.block_parameters + architecture.outer_parameters


def test_flops_are_the_published_counts():
    assert round(PRESETS["wan-1.3b"].flops(32760) / 1e12) == 849
    assert round(PRESETS["wan-14b"].flops(37440) / 1e12) == 6184
