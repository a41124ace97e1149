"""However a run ends, the same command brings it to where an uninterrupted one gets."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest

from dfm.errors import UserError
from dfm.training.run_folder import RunFolder
from tests.engines.support import (
    CP,
    LONG_RUN,
    SP,
    STEPS,
    assert_close,
    assert_identical,
    failed_outputs,
    interrupted_copy,
    last_line,
    saved_steps,
    wait_until,
)
from tests.support.ranks import free_port, run_ranks, start_ranks
from tests.support.runs import overrides_of, train_run, train_with

slow = pytest.mark.slow
ONLY_THE_LAST = {"checkpoint.save_interval": None}


def test_the_same_command_resumes_bit_for_bit(tmp_path, settings, uninterrupted):
    run = interrupted_copy(uninterrupted, 4, tmp_path / "run")
    train_run(run.path, settings | LONG_RUN, ranks=2)
    assert [line["step"] for line in run.lines()] == list(range(1, STEPS + 1))
    assert run.lines()[:4] == uninterrupted.lines()[:4]  # timings included, so these steps did not run again
    assert_identical(run, uninterrupted)


def _train_in_turn(*runs):
    for settings in runs:
        train_with(settings)


def test_one_process_trains_and_resumes_in_bf16(tmp_path, settings):
    bf16 = settings | {"precision": "bf16", "ema.decay": 0.5, "train.train_iters": 4}
    whole, halves = (bf16 | {"checkpoint.save": tmp_path / name} for name in ("whole", "halves"))
    run_ranks(1, _train_in_turn, whole, halves | {"train.train_iters": 2}, halves)
    assert_identical(RunFolder(tmp_path / "halves"), RunFolder(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(1, {}, id="one", marks=slow),
        pytest.param(2, SP, id="sp2"),
        pytest.param(4, {}, id="dp4", marks=slow),
        pytest.param(4, SP | CP, id="sp2-cp2", marks=slow),
    ],
)
def test_a_run_moves_to_another_layout_and_back(tmp_path, settings, uninterrupted, ranks, layout):
    run = interrupted_copy(uninterrupted, 4, tmp_path / "run")
    same_schedule = settings | LONG_RUN | ONLY_THE_LAST | {"scheduler.lr_decay_iters": STEPS}
    train_run(run.path, same_schedule | layout | {"train.train_iters": 7}, ranks)
    train_run(run.path, same_schedule, ranks=2)
    assert saved_steps(run) == [1, 2, 3, 4, 7, STEPS]
    assert_close(run, uninterrupted)


@slow
def test_load_continues_in_a_new_folder(tmp_path, settings, uninterrupted):
    old = interrupted_copy(uninterrupted, 8, tmp_path / "old")
    new = train_run(tmp_path / "new", settings | LONG_RUN | {"checkpoint.load": old.path}, ranks=2)
    assert [line["loss"] for line in new.lines()] == [line["loss"] for line in uninterrupted.lines()[8:]]
    assert (saved_steps(old)[-1], saved_steps(new)) == (8, [9, 10])


@pytest.mark.parametrize("seed", [seed if seed < 2 else pytest.param(seed, marks=slow) for seed in range(20)])
def test_a_killed_run_resumes_bit_for_bit(tmp_path, settings, uninterrupted, seed):
    """Odd seeds strike as a checkpoint's first file appears, and even ones some time after a step's metrics."""
    draw, run = random.Random(seed), RunFolder(tmp_path / "run")
    command = settings | LONG_RUN | {"checkpoint.save_interval": 2, "checkpoint.most_recent_k": 2}
    with start_ranks(2, train_with, command | {"checkpoint.save": run.path}) as ranks:
        if seed % 2:
            step = draw.randrange(2, STEPS, 2)
            wait_until(lambda: _has_files(run.checkpoint_path(step)) or len(run.lines()) > step, ranks)
            time.sleep(draw.uniform(0, 0.02))
        else:
            step = draw.randrange(1, STEPS - 1)
            wait_until(lambda: len(run.lines()) >= step, ranks)
            time.sleep(draw.uniform(0, 0.1))
        for process in draw.sample(ranks.processes, 2):
            process.kill()
    if seed >= 12:
        assert_close(train_run(shutil.copytree(run.path, tmp_path / "moved"), command | SP, ranks=2), uninterrupted)
    train_run(run.path, command, ranks=2)
    assert_identical(run, uninterrupted)
    assert saved_steps(run)[-2:] == [STEPS - 2, STEPS]


def _has_files(folder):
    return any(files for _, _, files in os.walk(folder))


def test_a_checkpoint_counts_only_when_it_is_complete(tmp_path, settings, uninterrupted):
    run = interrupted_copy(uninterrupted, 9, tmp_path / "run")
    (run.checkpoint_path(9) / "dfm.json").unlink()
    os.truncate(next(run.checkpoint_path(9).rglob("*.distcp")), 100)
    with (run.path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 11, "lo')
    train_run(run.path, settings | LONG_RUN, ranks=2)
    assert_identical(run, uninterrupted)


def _train_with_little_disk(settings):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # room for the logs, and not for a shard
    train_with(settings)


def test_a_full_disk_leaves_the_previous_checkpoint_usable(tmp_path, settings, uninterrupted):
    run = interrupted_copy(uninterrupted, 8, tmp_path / "run")
    command = settings | LONG_RUN | {"checkpoint.most_recent_k": 1}
    for output in failed_outputs(run.path, command, ranks=2, function=_train_with_little_disk):
        assert str(run.checkpoint_path(9)) in last_line(output)
    assert saved_steps(run)[-1] == 8
    train_run(run.path, command, ranks=2)
    assert_identical(run, uninterrupted)


def test_only_the_last_checkpoints_are_kept(tmp_path, settings):
    keep_two = {"train.train_iters": 7, "checkpoint.save_interval": 2, "checkpoint.most_recent_k": 2}
    run = train_run(tmp_path, settings | keep_two)
    assert sorted(run.path.glob("checkpoints/iter_*")) == [run.checkpoint_path(6), run.checkpoint_path(7)]


def test_sigterm_to_one_rank_saves_and_ends_all(tmp_path, settings):
    run, command = RunFolder(tmp_path / "run"), settings | ONLY_THE_LAST | {"train.train_iters": 100_000}
    with start_ranks(2, train_with, command | {"checkpoint.save": run.path}) as ranks:
        wait_until(run.lines, ranks)
        os.kill(ranks.processes[1].pid, signal.SIGTERM)
        ranks.results()
    stopped = len(run.lines())
    assert saved_steps(run) == [stopped]
    shorter = command | {"train.train_iters": stopped + 1}
    assert_identical(train_run(run.path, shorter, ranks=2), train_run(tmp_path / "whole", shorter, ranks=2))


def interrupted(settings):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # as in a terminal
    with pytest.raises(KeyboardInterrupt):
        train_with(settings)


def test_ctrl_c_saves_and_then_ends_the_caller(tmp_path, settings):
    run, command = RunFolder(tmp_path / "run"), settings | ONLY_THE_LAST | {"train.train_iters": 100_000}
    with start_ranks(1, interrupted, command | {"checkpoint.save": run.path}) as ranks:
        wait_until(run.lines, ranks)
        os.kill(ranks.processes[0].pid, signal.SIGINT)
        ranks.results()
    assert saved_steps(run) == [len(run.lines())]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dataset.mock_shapes": [[1, 4, 4]]}, "the dataset's fingerprint was"),
        ({"train.global_batch_size": 2}, "train.global_batch_size was 4 and is 2"),
        ({"lora.rank": 4}, "lora.rank"),
        ({"model.pretrained": None, "model.num_layers": 3}, "model.num_layers was 2 and is 3"),
    ],
)
def test_a_changed_run_is_refused_with_what_changed(tmp_path, settings, uninterrupted, change, named):
    run = interrupted_copy(uninterrupted, 4, tmp_path / "run")
    before = run.lines(), run.config_file.read_text(), saved_steps(run)
    with pytest.raises(UserError, match=named):
        train_with(settings | LONG_RUN | change | {"checkpoint.save": run.path})
    assert (run.lines(), run.config_file.read_text(), saved_steps(run)) == before


@slow
def test_two_nodes_train_and_resume(tmp_path, settings, uninterrupted):
    run = RunFolder(tmp_path / "run")
    command = settings | LONG_RUN | {"scheduler.lr_decay_iters": STEPS, "checkpoint.save": run.path}
    for steps in (4, STEPS):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
        torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
        train = ["-m", "dfm", "train", *overrides_of(command | {"train.train_iters": steps})]
        nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *train]) for node in range(2)]
        try:
            assert [node.wait() for node in nodes] == [0, 0]
        finally:
            for node in nodes:
                node.terminate()
        assert saved_steps(run)[-1] == steps
    assert_identical(run, uninterrupted)
