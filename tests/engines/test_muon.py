"""Muon in real runs of both engines."""

import pytest
import torch

from dfm.data.shards import write_dataset
from dfm.errors import UserError
from dfm.training.setup import set_up
from dfm.training.weights import InitialWeights
from tests.engines.support import CP, SP, TP, assert_identical, flat, interrupted_copy
from tests.support.oracle import relative_error
from tests.support.runs import config_of, stock_gradients, train_run, trained
from tests.support.stored import SPEC, numbered_sample

slow = pytest.mark.slow
MUON = {"optimizer.optimizer": "muon", "optimizer.weight_decay": 0.5}
FOUR_STEPS = MUON | {"train.train_iters": 4, "checkpoint.save_interval": 2, "ema.decay": 0.5}
ROUNDING = 0.1
"""PyTorch orthogonalises in bf16, which turns the last bit of a gradient into a few percent of an update."""

# Ways to shard that only one engine has.
REPLICATED = {
    "automodel": {"fsdp.replicas": 2},
    "megatron": {"ddp.num_distributed_optimizer_instances": 2, "ddp.bucket_size": 3000},
}
OFFLOADED_OR_PIPELINED = {
    "automodel": {"fsdp.cpu_offload": True},
    "megatron": {"model.pipeline_model_parallel_size": 2},
}
FULLY_SHARDED = {"automodel": {}, "megatron": {"ddp.use_megatron_fsdp": True}}


def is_matrix(name):
    return name.startswith("blocks.") and name.endswith(".weight") and "norm" not in name


def changes(after, before):
    return {name: after[name] - before[name] for name in after}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(1, {}, id="one", marks=slow),
        pytest.param(4, TP, id="tp2-dp2"),
        pytest.param(4, SP | CP, id="sp2-cp2", marks=slow),
        pytest.param(4, REPLICATED, id="replicated", marks=slow),
        pytest.param(2, OFFLOADED_OR_PIPELINED, id="offloaded-or-pipelined", marks=slow),
        pytest.param(2, FULLY_SHARDED, id="fully-sharded", marks=slow),
    ],
)
def test_a_step_is_that_of_torch_on_stock_gradients(tmp_path, engine, settings, ranks, layout):
    one_step = settings | MUON | {"train.train_iters": 1, "optimizer.adam_eps": 1e-4}
    run = train_run(tmp_path, one_step | layout.get(engine, layout), ranks)
    gradients, initial = stock_gradients(one_step)[1], InitialWeights(run.record())
    before, after = ({name: initial.read(name) for name in gradients} for _ in range(2))
    for name, gradient in gradients.items():
        after[name].grad = gradient
    torch.nn.utils.clip_grad_norm_(after.values(), 1.0)
    matrices = [after[name] for name in after if is_matrix(name)]
    torch.optim.Muon(matrices, lr=1e-3, weight_decay=0.5, adjust_lr_fn="match_rms_adamw").step()
    rest = [{"params": it, "weight_decay": 0.5 * (it.ndim > 1)} for name, it in after.items() if not is_matrix(name)]
    torch.optim.AdamW(rest, lr=1e-3, eps=1e-4).step()

    actual, expected = changes(trained(run), before), changes(after, before)
    errors = {name: relative_error(actual[name], expected[name]) for name in expected if is_matrix(name)}
    assert len(errors) == 20
    assert max(errors.values()) < ROUNDING, errors
    others = ({name: it for name, it in side.items() if not is_matrix(name)} for side in (actual, expected))
    assert relative_error(*map(flat, others)) < 1e-3


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory, settings):
    return train_run(tmp_path_factory.mktemp("muon"), settings | FOUR_STEPS, ranks=2)


def test_a_run_resumes_bit_for_bit(tmp_path, settings, four_steps):
    run = interrupted_copy(four_steps, 2, tmp_path / "run")
    assert_identical(train_run(run.path, settings | FOUR_STEPS, ranks=2), four_steps)


@pytest.mark.parametrize(
    ("ranks", "layout"), [pytest.param(1, {}, marks=slow, id="one"), pytest.param(2, SP, id="sp2")]
)
def test_a_run_resumes_in_another_layout(tmp_path, settings, four_steps, ranks, layout):
    run = train_run(interrupted_copy(four_steps, 2, tmp_path / "run").path, settings | FOUR_STEPS | layout, ranks)
    actual, expected = (changes(trained(it), trained(it, 2)) for it in (run, four_steps))
    assert max(relative_error(actual[name], expected[name]) for name in filter(is_matrix, expected)) < ROUNDING
    assert run.lines()[-1]["loss"] == pytest.approx(four_steps.lines()[-1]["loss"], rel=1e-3)


def test_a_run_keeps_its_optimizer(settings, four_steps):
    changed = settings | FOUR_STEPS | {"checkpoint.save": four_steps.path, "optimizer.optimizer": "adam"}
    with pytest.raises(UserError, match=r"optimizer\.optimizer was muon and is adam"):
        set_up(config_of(changed), world_size=1)


@slow
def test_a_non_finite_step_changes_nothing_in_bf16(tmp_path, from_scratch):
    samples = [numbered_sample(number, (2, 4, 4)) for number in range(4)]
    samples[2].latents[0, 0, 0, 0] = 1e30
    write_dataset(tmp_path / "data", samples, SPEC, empty_text=torch.zeros(1, 5))
    command = from_scratch | MUON | {"precision": "bf16", "dataset.path": tmp_path / "data", "train.train_iters": 6}
    command |= {"checkpoint.save_interval": 1, "checkpoint.most_recent_k": -1}
    run = train_run(tmp_path / "run", command, ranks=2)
    history = {step: flat(trained(run, step)) for step in range(1, 7)}
    unchanged = [torch.equal(history[step], history[step - 1]) for step in range(2, 7)]
    assert unchanged == [line["grad_norm"] is None for line in run.lines()[1:]]
    assert any(unchanged)
    assert history[6].isfinite().all()
    assert_identical(train_run(interrupted_copy(run, 4, tmp_path / "resumed").path, command, ranks=2), run)
