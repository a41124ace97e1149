"""Bad samples, damaged files and failing ranks."""

import os
import pickle

import pytest
import torch

from dfm import ranks
from dfm.data.shards import write_dataset
from dfm.training.loss import Microbatch
from dfm.training.run_folder import RunFolder
from tests.engines.support import (
    LONG_RUN,
    assert_close,
    assert_equal_weights,
    failed_outputs,
    flat,
    interrupted_copy,
    last_line,
    saved_steps,
)
from tests.support.ranks import start_ranks
from tests.support.runs import train_run, train_with, trained
from tests.support.stored import SPEC, numbered_sample, write_numbered


def test_a_non_finite_sample_is_skipped_and_named(tmp_path, from_scratch):
    samples = [numbered_sample(number, (2, 4, 4)) for number in range(4)]
    samples[2].latents[0, 0, 0, 0] = 1e30  # finite as stored, and not once it is squared
    write_dataset(tmp_path / "data", samples, SPEC, empty_text=torch.zeros(1, 5))
    run = RunFolder(tmp_path / "run")
    command = from_scratch | {"dataset.path": tmp_path / "data", "train.global_batch_size": 2, "train.train_iters": 6}
    command |= {"ema.decay": 0.5, "checkpoint.save_interval": 1, "checkpoint.most_recent_k": -1}
    with start_ranks(2, train_with, command | {"checkpoint.save": run.path}) as running:
        running.results()
        reports = [line for line in running.output().splitlines() if "skipped" in line]

    skipped = [line["step"] for line in run.lines() if line["grad_norm"] is None]
    assert len(skipped) == len(reports) == 3  # once an epoch
    assert all("002.mp4" in report and report.count(".mp4") == 1 for report in reports)
    for ema in (False, True):
        history = {step: trained(run, step, ema) for step in range(1, 7)}
        for step in range(2, 7):
            assert torch.equal(flat(history[step]), flat(history[step - 1])) == (step in skipped)
        assert flat(history[6]).isfinite().all()

    # Adam's count of updates comes back too, and it is not the step number.
    resumed = interrupted_copy(run, 4, tmp_path / "resumed")
    assert_equal_weights(trained(train_run(resumed.path, command, ranks=2)), trained(run))


def test_a_corrupt_shard_stops_every_rank_with_its_name(tmp_path, from_scratch):
    (shard,) = write_numbered(tmp_path / "data", 4).rglob("*.tar")
    content = bytearray(shard.read_bytes())
    start = content.index(b'"latents"')
    content[start : start + 64] = bytes(64)
    shard.write_bytes(content)
    command = from_scratch | {"dataset.path": tmp_path / "data", "train.train_iters": 8}
    for output in failed_outputs(tmp_path / "run", command, ranks=2):
        assert shard.name in last_line(output)


def _train_until_rank_one_fails(settings):
    if ranks.rank() == 1:
        Microbatch.loss = lambda *_: {}["a fault of rank one's own"]
    train_with(settings)


def test_every_rank_exits_with_the_error_of_the_one_that_failed(tmp_path, settings):
    for output in failed_outputs(tmp_path, settings, ranks=2, function=_train_until_rank_one_fails):
        assert "a fault of rank one's own" in last_line(output)


def test_a_dataset_with_fewer_samples_than_ranks_trains(tmp_path, from_scratch):
    command = from_scratch | {"dataset.path": write_numbered(tmp_path / "data", 1), "train.train_iters": 3}
    run = train_run(tmp_path / "two", command, ranks=2)
    assert all(line["grad_norm"] > 0 for line in run.lines())
    assert_close(run, train_run(tmp_path / "one", command | {"train.global_batch_size": 2}))


class _Planted:
    def __init__(self, trace):
        self.trace = trace

    def __reduce__(self):
        return os.mkdir, (str(self.trace),)


@pytest.mark.parametrize("pattern", [".metadata", "*.distcp"])
def test_loading_a_checkpoint_runs_no_code_from_it(tmp_path, settings, uninterrupted, pattern):
    run, trace = interrupted_copy(uninterrupted, 9, tmp_path / "run"), tmp_path / "the code ran"
    for file in run.checkpoint_path(9).rglob(pattern):
        file.write_bytes(pickle.dumps(_Planted(trace), protocol=2).ljust(file.stat().st_size))
    (output,) = failed_outputs(run.path, settings | LONG_RUN)
    assert not trace.exists()
    assert "UserError" in last_line(output) and str(run.checkpoint_path(9)) in last_line(output)


def test_a_truncated_checkpoint_is_named_and_kept(tmp_path, settings, uninterrupted):
    run = interrupted_copy(uninterrupted, 9, tmp_path / "run")
    file = max(run.checkpoint_path(9).rglob("*.distcp"), key=lambda file: file.stat().st_size)
    os.truncate(file, file.stat().st_size // 2)
    (output,) = failed_outputs(run.path, settings | LONG_RUN)
    assert "UserError" in last_line(output) and str(run.checkpoint_path(9)) in last_line(output)
    assert saved_steps(run) == list(range(1, 10))
