"""The keys of Megatron-Bridge's that the schema does not model, and that reach Bridge as they are.

They tune speed and memory. Bridge's other keys belong to language models, or would make a run depend on its layout.
"""

from collections.abc import Iterator
from pathlib import Path

from dfm.config.schema import Config

PASS_THROUGH: dict[str, frozenset[str]] = {
    "model": frozenset({"fp8_recipe", "tp_comm_overlap"}),
    "train": frozenset({"empty_unused_memory_level", "manual_gc", "manual_gc_interval", "train_sync_interval"}),
    "optimizer": frozenset(),
    "ddp": frozenset(
        {
            "bucket_size",
            "data_parallel_sharding_strategy",
            "num_distributed_optimizer_instances",
            "overlap_grad_reduce",
            "overlap_param_gather",
            "pad_buckets_for_high_nccl_busbw",
            "suggested_communication_unit_size",
        }
    ),
    "dist": frozenset(
        {
            "distributed_timeout_seconds_after_init",
            "high_priority_stream_groups",
            "nccl_communicator_config_path",
            "use_tp_pp_dp_mapping",
        }
    ),
    "checkpoint": frozenset(),
    "logger": frozenset(),
}

_CHOICES = {
    "model.fp8_recipe": ("tensorwise", "blockwise", "mxfp8"),  # `delayed` has a history that checkpoints don't hold
    "ddp.data_parallel_sharding_strategy": ("optim_grads_params", "optim_grads", "optim"),
}


def problems(config: Config) -> Iterator[str]:
    """What Bridge would ignore, or fail on with a bare assertion."""
    given = {
        f"{section}.{key}": value
        for section in PASS_THROUGH
        for key, value in getattr(config, section).passed_through.items()
    }
    model, fsdp = config.model, config.ddp.use_megatron_fsdp
    pipelined = model.pipeline_model_parallel_size > 1
    if not fsdp and given.get("ddp.data_parallel_sharding_strategy") == "no_shard":  # Bridge's word for no FSDP
        del given["ddp.data_parallel_sharding_strategy"]
    with_fsdp, without_fsdp = (fsdp, "ddp.use_megatron_fsdp=true"), (not fsdp, "ddp.use_megatron_fsdp=false")
    needs = {
        "model.fp8_recipe": (model.fp8, "model.fp8"),
        "model.tp_comm_overlap": (
            model.sequence_parallel and config.precision == "bf16",
            "model.sequence_parallel=true and precision=bf16",
        ),
        "train.manual_gc_interval": (given.get("train.manual_gc"), "train.manual_gc=true"),
        "ddp.bucket_size": (given.get("ddp.overlap_grad_reduce", True), "ddp.overlap_grad_reduce=true"),
        "ddp.data_parallel_sharding_strategy": with_fsdp,
        "ddp.suggested_communication_unit_size": with_fsdp,
        "ddp.pad_buckets_for_high_nccl_busbw": without_fsdp,
        "dist.use_tp_pp_dp_mapping": (pipelined, "model.pipeline_model_parallel_size above 1"),
    }
    for key, (met, need) in needs.items():
        if given.get(key) and not met:
            yield f"{key} has no effect without {need}"
    for key, choices in _CHOICES.items():
        if given.get(key, choices[0]) not in choices:
            yield f"{key}={given[key]} is not supported; choose from {', '.join(choices)}"
    for key, value in given.items():
        if isinstance(value, int) and value < 0:
            yield f"{key}={value} must not be negative"
        if fsdp and key.startswith("ddp.overlap_") and not value:
            yield f"ddp.use_megatron_fsdp always overlaps its communication; remove {key}"
    if fsdp and pipelined:
        yield "ddp.use_megatron_fsdp does not work with model.pipeline_model_parallel_size above 1; remove one"
    if (file := given.get("dist.nccl_communicator_config_path")) and not Path(str(file)).is_file():
        yield f"dist.nccl_communicator_config_path={file} does not exist; check the path"
