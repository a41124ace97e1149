"""The optimizer, the EMA, validation and LoRA, against closed forms and stock parts."""

import math

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from dfm.models.lora import is_adapter
from dfm.training.loss import build_objective, noise_batch
from dfm.training.run_folder import VALIDATION
from dfm.training.setup import set_up
from dfm.training.weights import InitialWeights
from tests.engines.support import CP, LONG_RUN, SP, STEPS, TP, assert_identical, flat, interrupted_copy
from tests.support.oracle import assert_same_gradients, relative_error, stock_prediction
from tests.support.runs import config_of, train_run, trained
from tests.support.stored import write_numbered

slow = pytest.mark.slow


def stock_run(settings, rates):
    """The losses and trained weights of a plain loop over stock Diffusers, PEFT and PyTorch's AdamW."""
    setup = set_up(config_of(settings), world_size=1)
    config, model, start = setup.config, setup.record.architecture.stock_model(), InitialWeights(setup.record)
    if setup.record.lora:
        rank, alpha = setup.record.lora
        linears = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=linears), model)
    named = {name.replace(".base_layer", "").replace(".default", ""): value for name, value in model.named_parameters()}
    for name, parameter in named.items():
        parameter.data = start.read(name)
    named = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    groups = [
        {"params": [parameter for parameter in named.values() if parameter.ndim > 1]},
        {"params": [parameter for parameter in named.values() if parameter.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, eps=config.optimizer.adam_eps, weight_decay=config.optimizer.weight_decay)
    losses = []
    for rate, batch in zip(rates, setup.loader.batches(1, 0, 1), strict=False):
        packs = noise_batch(batch, build_objective(config.diffusion), (config.rng.seed, "train")).microbatches
        prediction = torch.cat([stock_prediction(model, pack.inputs) for pack in packs])
        loss = torch.nn.functional.mse_loss(prediction, torch.cat([pack.target for pack in packs]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(named.values(), config.optimizer.clip_grad)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, {name: parameter.detach() for name, parameter in named.items()}


def assert_follows(run, losses, weights):
    assert [line["loss"] for line in run.lines()] == pytest.approx(losses, rel=1e-4)
    start = InitialWeights(run.record())
    moves = ({name: after - start.read(name) for name, after in ends.items()} for ends in (trained(run), weights))
    assert_same_gradients(*moves, tolerance=1e-3)


# Adam hides a gradient's scale, unless its epsilon is as large as the gradient.
SCALE_SHOWS = {"optimizer.adam_eps": 1e-3, "optimizer.lr": 0.03, "optimizer.clip_grad": 0.1, "train.train_iters": 3}


def test_the_optimizer_is_clipped_adamw(tmp_path, settings):
    command = settings | SCALE_SHOWS | {"optimizer.weight_decay": 1}
    assert_follows(train_run(tmp_path, command, ranks=2), *stock_run(command, [0.03] * 3))


def test_the_rate_warms_up_and_follows_a_cosine(uninterrupted):
    cosine = [1e-4 + 9e-4 * math.cos(math.pi * taken / 16) ** 2 for taken in range(8)]
    assert [line["lr"] for line in uninterrupted.lines()] == pytest.approx([0, 5e-4, *cosine])


def test_the_ema_is_the_weighted_sum_of_past_weights(uninterrupted):
    start = InitialWeights(uninterrupted.record())
    past = [flat({name: start.read(name) for name in trained(uninterrupted)})]
    past += [flat(trained(uninterrupted, step)) for step in range(1, STEPS + 1)]
    decays = [0, *(min(LONG_RUN["ema.decay"], step / (step + 9)) for step in range(1, STEPS + 1))]
    expected = sum((1 - decays[k]) * math.prod(decays[k + 1 :]) * past[k].double() for k in range(STEPS + 1))
    assert relative_error(flat(trained(uninterrupted, ema=True)) - past[-1], expected - past[-1]) < 1e-3


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_small_steps_change_nearly_all_weights_in_bf16(tmp_path, settings, ranks):
    defaults = {key: value for key, value in settings.items() if key != "precision"}
    run = train_run(tmp_path, defaults | {"optimizer.lr": 5e-6, "train.train_iters": 8}, ranks)
    after, start = trained(run), InitialWeights(run.record())
    moves = flat(after) - flat({name: start.read(name) for name in after})
    assert (moves != 0).float().mean() > 0.99
    assert moves.abs().max() < 8 * 1e-5  # so the masters did not start from weights rounded to bf16


def test_validation_compares_across_steps_and_layouts(tmp_path, from_scratch):
    command = from_scratch | {"dataset.path": write_numbered(tmp_path / "data", 20, val_share=0.3)}
    command |= {"train.global_batch_size": 2, "train.train_iters": 4, "optimizer.lr": 1e-2}
    validated = command | {"train.eval_interval": 1}

    def losses(name, settings, ranks):
        run = train_run(tmp_path / name, settings, ranks)
        assert [line["step"] for line in run.lines(VALIDATION)] == [1, 2, 3, 4]
        return run, [line["loss"] for line in run.lines(VALIDATION)]

    run, sharded = losses("sharded", validated, 2)
    assert sharded == sorted(set(sharded), reverse=True)
    assert losses("split", validated | SP, 2)[1] == pytest.approx(sharded, rel=1e-4)
    assert len(set(losses("standing", validated | {"optimizer.lr": 1e-30}, 1)[1])) == 1
    assert_identical(run, train_run(tmp_path / "unvalidated", command, 2))


LORA = SCALE_SHOWS | {"lora.rank": 3, "lora.alpha": 12}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(1, {}, id="one"),
        pytest.param(2, TP, id="tp2"),
        pytest.param(4, SP, id="dp2-sp2"),
        pytest.param(2, CP | {"model.recompute_granularity": "full"}, id="cp2-recomputed", marks=slow),
        pytest.param(4, {}, id="dp4", marks=slow),
    ],
)
def test_lora_follows_peft(tmp_path, settings, ranks, layout):
    assert_follows(train_run(tmp_path, settings | LORA | layout, ranks), *stock_run(settings | LORA, [0.03] * 3))


def test_lora_checkpoints_hold_only_the_adapters_and_resume(tmp_path, settings):
    command = settings | LORA | {"precision": "bf16", "ema.decay": 0.5, "checkpoint.save_interval": 1}
    run = train_run(tmp_path / "run", command, ranks=2)
    assert all(map(is_adapter, trained(run)))
    stored = b"".join(file.read_bytes() for file in run.checkpoint().path.rglob(".metadata"))
    assert b"to_q.lora_A.weight" in stored and b"to_q.weight" not in stored
    assert_identical(train_run(interrupted_copy(run, 1, tmp_path / "resumed").path, command, ranks=2), run)
