"""The keys of Megatron-Bridge's that the schema does not model, and that reach Bridge as they are.

Each one tunes speed or memory. Bridge's other keys belong to language models, or would change the numbers.
"""

PASS_THROUGH: dict[str, frozenset[str]] = {
    "model": frozenset({"batch_p2p_comm"}),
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
            "align_grad_reduce",
            "distributed_timeout_seconds_after_init",
            "high_priority_stream_groups",
            "nccl_communicator_config_path",
            "use_tp_pp_dp_mapping",
        }
    ),
    "checkpoint": frozenset(),
    "logger": frozenset(),
}
