"""Each patch in dfm/megatron/compat, and what goes wrong without it."""

import gc
import json
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from importlib import import_module, reload
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from dfm.ranks import process_group
from dfm.training.job import Job
from dfm.training.run_folder import RunFolder
from tests.engines.support import assert_close, failed_outputs
from tests.megatron.layouts import BUCKETS, FSDP, TEN_STEPS, layouts
from tests.support.ranks import run_ranks
from tests.support.runs import train_with

ONE_STEP = {"train.train_iters": 1}
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the patch is for machines without a GPU")

BARE_START = """
import json, logging, sys
sys.modules.update(dict.fromkeys("transformer_engine apex modelopt nvidia_resiliency_ext datasets wandb".split()))
from dfm.config.load import load_config
from dfm.train import train
train(load_config(overrides=sys.argv[1:]))
from megatron.core.extensions.transformer_engine import HAVE_TE
assert not HAVE_TE
assert "megatron.bridge.models.conversion.auto_bridge" not in sys.modules
assert not logging.getLogger().handlers and logging.getLogger().level == logging.WARNING
"""


def test_bridge_starts_quietly_without_its_optional_packages(settings, tmp_path):
    command = settings | ONE_STEP | {"checkpoint.save": tmp_path}
    overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in command.items()]
    done = subprocess.run([sys.executable, "-c", BARE_START, *overrides], capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert len(output.splitlines()) < 10 and "Warning" not in output, output


def stock(module, name):
    """Put back one of Megatron's own names."""
    target = import_module(module)
    patched = dict(vars(target))
    original = vars(reload(target))[name]
    vars(target).update(patched | {name: original})


def train_without(undo, settings):
    from megatron.core.distributed import DistributedDataParallel

    from dfm.megatron import optimizer, stage
    from dfm.megatron.compat import data_parallel

    match undo:
        case "compile_helpers" | "_warmup_jit_function":
            stock("megatron.bridge.training.initialize", undo)
        case "check_gpu_memory" | "validate_uneven_dtensor":
            stock("megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer", undo)
        case "redirect_cuda":
            import_module("megatron.bridge.training.initialize").torch = torch
        case "passing_for_cuda":
            optimizer.passing_for_cuda = nullcontext
        case "blockwise_hooks":
            stage.BlockwiseDataParallel = DistributedDataParallel
        case "blockwise_fsdp":
            stage.BlockwiseFsdp = data_parallel.FullyShardedDataParallelV1
    train_with(settings)


@pytest.mark.parametrize(
    ("undo", "layout", "symptom"),
    [
        ("compile_helpers", {}, "Failed to compile"),
        pytest.param("_warmup_jit_function", {}, "_warmup_jit_function", marks=on_a_cpu),
        pytest.param("redirect_cuda", {}, "requires CUDA", marks=on_a_cpu),
        pytest.param("passing_for_cuda", {}, "must be one of torch.cuda", marks=on_a_cpu),
        pytest.param("validate_uneven_dtensor", FSDP, "validate_uneven_dtensor", marks=on_a_cpu),
        pytest.param("check_gpu_memory", FSDP, "check_gpu_memory", marks=on_a_cpu),
        ("blockwise_fsdp", FSDP, "does not have a reset_parameters"),
    ],
)
def test_a_run_fails_without(settings, tmp_path, undo, layout, symptom):
    (output,) = failed_outputs(tmp_path, settings | ONE_STEP | layout, function=partial(train_without, undo))
    assert symptom in output


def test_megatrons_own_hooks_lose_track_of_weights_that_are_read_directly(settings, tmp_path):
    command = settings | TEN_STEPS | {"ddp.bucket_size": 1}
    outputs = failed_outputs(tmp_path, command, ranks=2, function=partial(train_without, "blockwise_hooks"))
    assert "param_gather_handle" in "".join(outputs)


def train_without_buffer_collectives(settings):
    buffers = import_module("megatron.core.distributed.param_and_grad_buffer")
    with patch.multiple(buffers, dist_all_gather_func=None, dist_reduce_scatter_func=None):
        return train_with(settings)


def test_a_lone_rank_neither_reduces_nor_gathers(settings, reference, tmp_path):
    run_ranks(1, train_without_buffer_collectives, settings | TEN_STEPS | {"checkpoint.save": tmp_path})
    assert_close(RunFolder(tmp_path), reference)


def fail_then_train(settings):
    from megatron.core import parallel_state

    with process_group():
        with patch.object(Job, "finish_step", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            train_with(settings)
        dist.barrier(parallel_state.get_data_parallel_group())
        train_with(settings | {"train.train_iters": 5})
        train_with(settings)


def test_a_failed_run_leaves_its_groups_open_and_the_process_can_train_again(settings, reference, tmp_path):
    run_ranks(2, fail_then_train, settings | TEN_STEPS | BUCKETS | {"checkpoint.save": tmp_path})
    assert_close(RunFolder(tmp_path), reference)


def stages_left_after(settings):
    train_with(settings)
    gc.collect()
    stage = import_module("dfm.megatron.stage").Stage
    return sum(type(thing) is stage for thing in gc.get_objects())


@layouts(quick=["fsdp1"], slow=["dp2"])
def test_a_finished_run_frees_its_model(settings, layout, ranks):
    assert run_ranks(ranks, stages_left_after, settings | ONE_STEP | layout | {"checkpoint.save": None}) == [0] * ranks
