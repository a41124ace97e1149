import math
from unittest.mock import patch

import pytest
import torch

from dfm.training.job import Job
from dfm.training.loss import Microbatch
from dfm.training.run_folder import VALIDATION, RunFolder
from tests.engines.support import SMALL, assert_equal_weights, interrupted_copy
from tests.megatron.layouts import TEN_STEPS, layouts
from tests.support.ranks import run_ranks
from tests.support.runs import train_run, train_with, trained
from tests.support.stored import write_numbered


@pytest.fixture(scope="module")
def validating(tmp_path_factory):
    """A command that validates at every step, the first too, and its run in one process."""
    folder = tmp_path_factory.mktemp("validating")
    command = SMALL | {"engine": "megatron", "precision": "fp32", "model.num_layers": 3, "optimizer.lr": 1e-2}
    command |= {"dataset.path": write_numbered(folder / "data", 20, val_share=0.3), "train.global_batch_size": 2}
    command |= {"train.train_iters": 3, "train.eval_interval": 1}
    return command, train_run(folder / "run", command)


@layouts(quick=["pp2", "fsdp2"], slow=["dp2", "pp3", "pp2-dp2", "pp2-tp2", "fsdp2-tp2-sp", "fsdp2-optimizer"])
def test_validation_is_that_of_one_process_and_leaves_training_alone(validating, tmp_path, layout, ranks):
    command, alone = validating
    run = train_run(tmp_path, command | layout, ranks)
    assert [line["loss"] for line in run.lines()] == pytest.approx([line["loss"] for line in alone.lines()], rel=1e-5)
    assert run.lines(VALIDATION) == [pytest.approx(line, rel=1e-5) for line in alone.lines(VALIDATION)]


def train_with_a_bad_third_step(settings):
    loss, finish, finished = Microbatch.loss, Job.finish_step, []

    def spoiled(self, *arguments):
        is_last_rank = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        return loss(self, *arguments) * (math.inf if len(finished) == 2 and is_last_rank else 1)

    def counted(self, *arguments):
        finished.append(True)
        return finish(self, *arguments)

    with patch.object(Microbatch, "loss", spoiled), patch.object(Job, "finish_step", counted):
        train_with(settings)


@layouts(quick=["fsdp2"], slow=["pp2", "tp2-sp", "dp4-two-optimizers"])
def test_one_ranks_infinite_gradient_changes_nothing_on_any(settings, tmp_path, layout, ranks):
    saves = {"checkpoint.save": tmp_path, "checkpoint.save_interval": 1, "train.train_iters": 4}
    run_ranks(ranks, train_with_a_bad_third_step, settings | TEN_STEPS | layout | saves)
    run = RunFolder(tmp_path)
    assert [math.isfinite(line["grad_norm"] or math.nan) for line in run.lines()] == [True, True, False, True]
    for ema in (False, True):
        assert_equal_weights(trained(run, 3, ema), trained(run, 2, ema))
        assert all(weight.isfinite().all() for weight in trained(run, 4, ema).values())


def train_without_waiting(settings):
    """Any wait for the GPU between the start of a step and the job's report of it raises, from the third step on."""
    from dfm.megatron.engine import Training

    start, end = Training.on_train_step_start, Training.on_train_step_end

    def on_train_step_start(self, context):
        torch.cuda.set_sync_debug_mode("error" if context.state.train_state.step >= 2 else "default")
        start(self, context)

    def on_train_step_end(self, context):
        torch.cuda.set_sync_debug_mode("default")
        end(self, context)

    with patch.multiple(Training, on_train_step_start=on_train_step_start, on_train_step_end=on_train_step_end):
        train_with(settings)


@pytest.mark.gpu
def test_a_gpu_step_never_waits_and_a_run_resumes(settings, tmp_path):
    wide_heads = {"model.pretrained": None, "model.num_layers": 2, "model.num_attention_heads": 2}
    wide_heads |= {"model.hidden_size": 256, "model.ffn_hidden_size": 512}
    command = settings | TEN_STEPS | wide_heads | {"precision": "bf16", "checkpoint.save_interval": 5}
    command |= {"dataset.num_workers": 0}  # the mode holds for every thread
    run_ranks(1, train_without_waiting, command | {"checkpoint.save": tmp_path / "whole"})
    whole = RunFolder(tmp_path / "whole")
    resumed = train_run(interrupted_copy(whole, 5, tmp_path / "resumed").path, command)
    assert resumed.lines()[5]["loss"] == pytest.approx(whole.lines()[5]["loss"], rel=1e-6)
    assert resumed.lines()[9]["loss"] == pytest.approx(whole.lines()[9]["loss"], rel=1e-2)
