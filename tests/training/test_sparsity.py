import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dfm.config.load import load_config
from dfm.errors import UserError
from dfm.models.families import PRESETS
from dfm.training.setup import set_up
from dfm.training.sparsity import Sparsity
from tests.support.models import packed_twin, random_inputs, run_backward, stock_twin
from tests.support.oracle import assert_same_gradients, relative_error, stock_prediction
from tests.support.runs import TINY, config_of

RUN = {"engine": "automodel", "dataset.mock": True, "train.train_iters": 8}
DEEP = TINY.model_copy(update={"num_layers": 4})
SAMPLES = [((3, 3, 5), 4), ((1, 1, 1), 2), ((2, 4, 2), 7)]


def test_the_schedules():
    attention = {"model.attention_density": 0.125, "model.attention_ease_iters": 3, "model.attention_dense_iters": 2}
    config = config_of(RUN | attention | {"model.routing_share": 0.5, "model.routing_dense_iters": 3})
    steps = [Sparsity.at(config, PRESETS["wan-1.3b"], step) for step in range(1, 9)]
    assert [step.density for step in steps] == pytest.approx([1, 0.5, 0.25, 0.125, 0.125, 0.125, 1, 1])
    assert [step.routed_layers for step in steps] == [range(2, 28)] * 5 + [range(0)] * 3
    assert Sparsity.at(config_of(RUN), TINY, 1) == Sparsity()


def test_skipped_flops_are_not_counted():
    dit, tokens = PRESETS["dit-b"], 2048

    def block(queries, keys):
        return 3 * (28 * queries * 768**2 + 4 * queries * keys * 768)

    patches = 3 * 16 * 16 * tokens * 768
    assert Sparsity().flops(dit, tokens) == pytest.approx(dit.flops(tokens))
    assert Sparsity(0.125).flops(dit, tokens) == pytest.approx(patches + 12 * block(2048, 256))
    routed = Sparsity(0.125, 0.5, range(2, 10))
    assert routed.flops(dit, tokens) == pytest.approx(patches + 4 * block(2048, 256) + 8 * block(1024, 128))


@given(st.lists(st.tuples(*[st.integers(1, 9)] * 3), min_size=1, max_size=3), st.floats(0.01, 0.99))
def test_each_sample_keeps_its_share_of_its_own_tokens(grids, share):
    inputs = random_inputs(TINY, [(grid, 1) for grid in grids])
    route = Sparsity(1, share, range(1, 2)).apply(inputs, (0,)).route
    assert len(route.kept.unique()) == len(route.kept)
    for sample, (kept, length) in enumerate(zip(route.kept.split(route.lengths), inputs.pack.lengths, strict=True)):
        assert len(kept) == length - math.floor(share * length) > 0
        assert (inputs.pack.owners[kept] == sample).all()


def test_routes_depend_on_the_key_and_differ_between_samples():
    inputs, sparsity = random_inputs(TINY, [((2, 4, 4), 1)] * 2), Sparsity(1, 0.5, range(1, 2))
    first, again, other = (sparsity.apply(inputs, (key,)).route.kept for key in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first[:16], first[16:] - 32)


@pytest.mark.parametrize("takes_first_frame", [False, True])
def test_routing_equals_stock_blocks_run_on_the_kept_tokens(takes_first_frame):
    architecture = DEEP.model_copy(update={"takes_first_frame": takes_first_frame})
    stock, inputs = stock_twin(architecture), random_inputs(architecture, SAMPLES)
    model, routed = packed_twin(architecture, stock), Sparsity(1, 0.6, range(1, 3)).apply(inputs, (0,))
    assert (model._layout(routed.thinned(routed.route)).owners.diff() >= 0).all()  # as the adaLN kernels require
    is_kept = torch.zeros(len(inputs.pack.tokens), dtype=torch.bool).index_fill(0, routed.route.kept, True)

    def on_kept_tokens(forward, masks):
        def run(x, text, time, rotation):
            kept = next(masks).nonzero()[:, 0]
            time = time[:, kept] if time.ndim == 4 else time
            return x.index_copy(1, kept, forward(x[:, kept], text, time, [part[:, kept] for part in rotation]))

        return run

    for block in stock.double().blocks[1:3]:
        block.forward = on_kept_tokens(block.forward, iter(is_kept.split(inputs.pack.lengths)))
    actual, expected = run_backward(model, model(routed)), run_backward(stock, stock_prediction(stock, inputs))
    assert relative_error(actual[0], expected[0]) < 1e-5
    assert_same_gradients(actual[1], expected[1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.attention_density": 0}, "attention_density=0 is not valid"),
        ({"model.attention_ease_iters": 2}, "no effect without model.attention_density"),
        ({"model.attention_density": 0.5, "model.attention_dense_iters": 8}, "leaves none"),
        ({"model.attention_density": 0.5, "lora.rank": 2}, "LoRA must end dense"),
        ({"model.routing_outer_layers": 1}, "no effect without model.routing_share"),
        ({"model.routing_share": 0.5, "model.routing_dense_iters": 8}, "takes all"),
        ({"model.routing_share": 0.5, "model.num_layers": 4}, "leaves none of the 4 blocks"),
        ({"optimizer.muon_momentum": 0.9}, "no effect without optimizer.optimizer=muon"),
        ({"optimizer.optimizer": "muon", "lora.rank": 2}, "lora.rank freezes"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        set_up(config_of(RUN | settings), world_size=1)


@pytest.mark.parametrize("engine", ["megatron", "automodel"])
def test_the_fast_preset_turns_on_all_three_methods(engine):
    config = load_config(Path(__file__).parents[2] / "examples/fast.yaml", [f"engine={engine}", "dataset.mock=true"])
    record = set_up(config, world_size=8).record
    assert Sparsity.at(config, record.architecture, 1) == Sparsity(0.25, 0.5, range(2, 28))
    assert record.optimizer == "muon"
