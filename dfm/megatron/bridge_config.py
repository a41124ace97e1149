"""Our config in Bridge's terms."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import torch
from megatron.bridge.data.base import DatasetBuildContext, DatasetProvider
from megatron.bridge.models.transformer_config import TransformerConfig
from megatron.bridge.training import config as bridge
from megatron.bridge.training.tokenizers.config import TokenizerConfig
from megatron.core.process_groups_config import ProcessGroupCollection
from pydantic import TypeAdapter, ValidationError

from dfm import ranks
from dfm.config.schema import Config
from dfm.errors import UserError
from dfm.megatron import transformer_engine
from dfm.training.job import Job


@dataclass(kw_only=True)
class ModelProvider(TransformerConfig):
    build: Callable[..., Any]

    seq_length: int
    vocab_size: int = 1  # Bridge's set-up asks every model for it

    def provide_distributed_model(self, ddp_config: Any, pg_collection: ProcessGroupCollection, **_: Any) -> list[Any]:
        return [self.build(self, ddp_config, pg_collection)]

    def estimate_flops(self, **_: Any) -> int:
        return 0  # the job counts them, from each pack's own lengths


@dataclass(kw_only=True)
class OptimizerProvider(bridge.OptimizerConfig):
    build: Callable[..., Any]

    def provide(self, **_: Any) -> Any:
        return self.build(self)


@dataclass(kw_only=True)
class DataProvider(DatasetProvider):
    build: Callable[[], Iterator[Any]]

    def build_datasets(self, context: DatasetBuildContext) -> tuple[Iterator[Any], None, None]:
        return self.build(), None, None


def bridge_config(
    job: Job, model: Callable[..., Any], optimizer: Callable[..., Any], data: Callable[[], Iterator[Any]]
) -> bridge.ConfigContainer:
    """The three functions make the model, the optimizer and the micro-batches, once Bridge has made the groups."""
    config = job.config
    precision = {"bf16": job.dtype == torch.bfloat16, "params_dtype": job.dtype}
    container = bridge.ConfigContainer(
        model=_model(job, build=model, **precision),
        optimizer=OptimizerProvider(
            build=optimizer,
            use_distributed_optimizer=True,
            **precision,
            **config.optimizer.model_dump(exclude={"optimizer", "muon_momentum"}),  # Muon runs on Adam's shards
        ),
        dataset=DataProvider(build=data, dataloader_type="external"),
        scheduler=_scheduler(config),
        ddp=_data_parallel(config),
        train=bridge.TrainingConfig(
            train_iters=config.train.train_iters,
            global_batch_size=config.train.global_batch_size,
            micro_batch_size=1,
            # Both would wait for the GPU, to agree on what our optimizer has already reduced over all ranks.
            check_optimizer_step_success=False,
            skip_sync_grad_norm_across_mp=True,
        ),
        dist=bridge.DistributedInitConfig(
            distributed_backend="nccl" if ranks.device().type == "cuda" else "gloo",
            distributed_timeout_minutes=config.dist.distributed_timeout_minutes,
            use_gloo_process_groups=False,
        ),
        # The job logs, validates and decides when to save, in the same way on both engines.
        logger=bridge.LoggerConfig(
            skip_train_metrics_log=True,
            timing_log_level=-1,
            logging_level=logging.getLogger().level,  # Bridge sets the root logger's level to this
            filter_warnings=False,
        ),
        validation=bridge.ValidationConfig(eval_iters=0),
        checkpoint=bridge.CheckpointConfig(),
        tokenizer=TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=1),
    )
    for section in ("model", "train", "ddp", "dist"):
        _pass_through(section, getattr(config, section).passed_through, getattr(container, section))
    # Asked for the CPU, Megatron-Core's linears stay on the meta device. Transformer Engine's would not.
    container.model.use_cpu_initialization = not transformer_engine.is_wanted(container.model)
    _fit_overlap(container)
    return container


def _model(job: Job, **options: Any) -> ModelProvider:
    layout = job.config.model
    whole = transformer_engine.TOKEN_MULTIPLE * layout.tensor_model_parallel_size * layout.context_parallel_size
    return ModelProvider(
        tensor_model_parallel_size=layout.tensor_model_parallel_size,
        sequence_parallel=layout.sequence_parallel,
        context_parallel_size=layout.context_parallel_size,
        pipeline_model_parallel_size=layout.pipeline_model_parallel_size,
        # Megatron demands that the layout divide these, for a transformer of its own that is never built.
        num_layers=layout.pipeline_model_parallel_size,
        num_attention_heads=layout.tensor_model_parallel_size,
        # These size the buffers of `tp_comm_overlap`.
        hidden_size=job.architecture.hidden_size,
        seq_length=math.ceil(job.setup.loader.pack_tokens / whole) * whole,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even with no experts
        pipeline_dtype=torch.float32,
        batch_p2p_sync=False,
        calculate_per_token_loss=True,  # sum gradients, never average: each loss is already its share of the mean
        gradient_accumulation_fusion=False,
        fp8=layout.fp8,
        fp8_recipe="tensorwise",
        disable_parameter_transpose_cache=True,  # or an FP8 copy of every weight is kept between micro-batches
        init_model_with_meta_device=True,
        perform_initialization=False,
        **options,
    )


def _scheduler(config: Config) -> bridge.SchedulerConfig:
    schedule = config.scheduler
    return bridge.SchedulerConfig(
        lr_decay_style=schedule.lr_decay_style,
        lr_warmup_iters=schedule.lr_warmup_iters,
        # Bridge would shorten a warm-up that outlasts the decay.
        lr_decay_iters=max(schedule.lr_decay_iters or config.train.train_iters, schedule.lr_warmup_iters + 1),
        start_weight_decay=config.optimizer.weight_decay,
        end_weight_decay=config.optimizer.weight_decay,
    )


def _data_parallel(config: Config) -> bridge.DistributedDataParallelConfig:
    fully_sharded = config.ddp.use_megatron_fsdp
    if fully_sharded and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
        raise UserError("ddp.use_megatron_fsdp cannot overlap its gathers with CUDA_DEVICE_MAX_CONNECTIONS=1; unset it")
    return bridge.DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        overlap_grad_reduce=True,
        overlap_param_gather=True,
        grad_reduce_in_fp32=True,
        use_megatron_fsdp=fully_sharded,
        data_parallel_sharding_strategy="optim_grads_params" if fully_sharded else "no_shard",
        megatron_fsdp_main_grads_dtype=torch.float32,
    )


def _pass_through(section: str, values: dict[str, Any], target: Any) -> None:
    types: dict[str, Any] = {field.name: field.type for field in fields(target)}
    for key, value in values.items():
        try:
            setattr(target, key, TypeAdapter(types[key]).validate_python(value))
        except ValidationError as error:
            raise UserError(f"{section}.{key}={value!r}: {error.errors()[0]['msg']}") from None


def _fit_overlap(container: bridge.ConfigContainer) -> None:
    """A lone data-parallel rank has nothing to overlap."""
    model, ddp = container.model, container.ddp
    if ranks.world_size() == model.tensor_model_parallel_size * model.pipeline_model_parallel_size:
        ddp.overlap_grad_reduce = ddp.overlap_param_gather = ddp.use_megatron_fsdp
