"""What the tests of both engines share."""

import shutil
import time

import pytest
import torch

from dfm.training.run_folder import RunFolder
from tests.support.oracle import relative_error
from tests.support.ranks import start_ranks
from tests.support.runs import train_with, trained

TP = {"model.tensor_model_parallel_size": 2}
SP = TP | {"model.sequence_parallel": True}
CP = {"model.context_parallel_size": 2}
SMALL = {"model.num_layers": 1, "model.hidden_size": 24, "model.ffn_hidden_size": 40, "model.num_attention_heads": 2}

STEPS = 10
# Every part of the state matters: the rate rises and falls, gradients are clipped, and there is an average.
LONG_RUN = {
    "train.train_iters": STEPS,
    "scheduler.lr_warmup_iters": 2,
    "scheduler.lr_decay_style": "cosine",
    "optimizer.min_lr": 1e-4,
    "ema.decay": 0.4,
    "checkpoint.save_interval": 1,
    "checkpoint.most_recent_k": -1,
}


def numbers(run):
    """Each step's metrics, less its timings."""
    return [
        {key: line[key] for key in ("step", "loss", "grad_norm", "lr", "samples", "tokens")} for line in run.lines()
    ]


def saved_steps(run):
    return [checkpoint.step for checkpoint in run.checkpoints()]


def interrupted_copy(run, step, folder):
    """The run as a kill would have left it, had its last save been at `step`."""
    shutil.copytree(run.path, folder)
    copy = RunFolder(folder)
    for checkpoint in copy.checkpoints():
        if checkpoint.step > step:
            shutil.rmtree(checkpoint.path)
    return copy


def assert_equal_weights(actual, expected):
    assert actual.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(actual[name], expected[name])]


def assert_identical(run, reference):
    assert numbers(run) == numbers(reference)
    for ema in (False, True)[: 1 + reference.record().ema]:
        assert_equal_weights(trained(run, ema=ema), trained(reference, ema=ema))


def assert_close(run, reference):
    assert numbers(run) == [pytest.approx(line, rel=1e-4) for line in numbers(reference)]
    for ema in (False, True)[: 1 + reference.record().ema]:
        assert relative_error(flat(trained(run, ema=ema)), flat(trained(reference, ema=ema))) < 1e-4


def flat(weights):
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def failed_outputs(folder, settings, ranks=1, function=train_with):
    """What each rank printed in a run that must fail on all of them."""
    with start_ranks(ranks, function, settings | {"checkpoint.save": folder}) as running:
        codes = running.wait()
        outputs = [running.output(rank) for rank in range(ranks)]
    assert codes == [1] * ranks, outputs
    return outputs


def last_line(output):
    return output.strip().splitlines()[-1]


def wait_until(condition, ranks):
    while not condition():
        assert any(process.is_alive() for process in ranks.processes) or condition(), ranks.output()
        time.sleep(0.001)
