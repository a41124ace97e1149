"""Bridge's own keys: each arrives, and each combination that it would ignore or choke on is refused."""

import re

import pytest

from dfm.config.bridge_keys import PASS_THROUGH
from dfm.errors import UserError
from dfm.megatron import transformer_engine
from dfm.megatron.bridge_config import bridge_config
from dfm.training.job import Job
from dfm.training.setup import set_up
from tests.engines.support import assert_close
from tests.megatron.layouts import FSDP, PP, SP, TEN_STEPS
from tests.support.runs import config_of, train_run

FP8 = {"model.fp8": "hybrid", "precision": "bf16"}

# A value that is not the default, and what it needs beside it.
EXAMPLES = {
    "model.fp8_recipe": ("mxfp8", FP8),
    "model.tp_comm_overlap": (True, SP | {"precision": "bf16"}),
    "train.empty_unused_memory_level": (2, {}),
    "train.manual_gc": (True, {}),
    "train.manual_gc_interval": (7, {"train.manual_gc": True}),
    "train.train_sync_interval": (3, {}),
    "ddp.bucket_size": (1, {}),
    "ddp.data_parallel_sharding_strategy": ("optim", FSDP),
    "ddp.num_distributed_optimizer_instances": (2, {}),
    "ddp.overlap_grad_reduce": (False, {}),
    "ddp.overlap_param_gather": (False, {}),
    "ddp.pad_buckets_for_high_nccl_busbw": (True, {}),
    "ddp.suggested_communication_unit_size": (5000, FSDP),
    "dist.distributed_timeout_seconds_after_init": (600, {}),
    "dist.high_priority_stream_groups": (["dp_cp"], {}),
    "dist.nccl_communicator_config_path": (__file__, {}),
    "dist.use_tp_pp_dp_mapping": (True, PP),
}


@pytest.fixture
def bridged(settings, monkeypatch):
    """Bridge's config for four ranks, after Bridge has had its say."""
    monkeypatch.setenv("WORLD_SIZE", "4")

    def make(keys):
        container = bridge_config(Job(set_up(config_of(settings | keys), 4)), None, None, None)
        container.validate()
        return container

    return make


@pytest.mark.parametrize("key", sorted(f"{section}.{key}" for section in PASS_THROUGH for key in PASS_THROUGH[section]))
def test_each_key_arrives_in_bridge(bridged, key):
    (section, name), (value, needs) = key.split("."), EXAMPLES[key]
    assert getattr(getattr(bridged(needs), section), name) != value
    assert getattr(getattr(bridged(needs | {key: value}), section), name) == value


def test_tuning_leaves_the_numbers_alone(settings, reference, tmp_path):
    left_out = ("model.", "ddp.overlap", "ddp.num_", "dist.nccl")
    tuned = {key: value for key, (value, needs) in EXAMPLES.items() if not needs and not key.startswith(left_out)}
    assert_close(train_run(tmp_path, settings | TEN_STEPS | tuned, ranks=2), reference)


@pytest.mark.parametrize(
    "keys",
    [
        FSDP | PP,
        FSDP | {"ddp.overlap_param_gather": False},
        FSDP | {"ddp.pad_buckets_for_high_nccl_busbw": True},
        FSDP | {"ddp.data_parallel_sharding_strategy": "no_shard"},
        FP8 | {"model.fp8_recipe": "delayed"},
        {"model.fp8_recipe": "mxfp8"},
        {"model.tp_comm_overlap": True},
        {"ddp.data_parallel_sharding_strategy": "optim"},
        {"ddp.overlap_grad_reduce": False, "ddp.bucket_size": 10},
        {"ddp.bucket_size": "large"},
        {"ddp.bucket_size": -1},
        {"ddp.num_distributed_optimizer_instances": 3},
        {"ddp.num_distributed_optimizer_instances": 4},
        {"train.manual_gc_interval": 5},
        {"dist.use_tp_pp_dp_mapping": True},
        {"dist.nccl_communicator_config_path": "missing.yaml"},
    ],
    ids=lambda keys: "+".join(keys),
)
def test_what_cannot_work_is_refused_by_name(bridged, keys):
    with pytest.raises(UserError, match=re.escape(list(keys)[-1])):
        bridged(keys)


def test_fsdp_refuses_a_single_gpu_connection(bridged, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    with pytest.raises(UserError, match="CUDA_DEVICE_MAX_CONNECTIONS"):
        bridged(FSDP)


@pytest.mark.skipif(transformer_engine.HAVE_TE, reason="Transformer Engine is installed")
def test_fp8_says_what_it_needs(bridged):
    with pytest.raises(UserError, match="Transformer Engine"), transformer_engine.readied(bridged(FP8).model):
        pass
