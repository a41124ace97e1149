"""Checks between keys. A combination that cannot work, or a key that would do nothing, is refused here by name."""

from collections.abc import Iterator
from itertools import filterfalse
from typing import Any

from dfm.config import bridge_keys
from dfm.config.schema import Config, Section
from dfm.errors import UserError
from dfm.grid import fills_patches

_ENGINE_KEYS: dict[str, tuple[str, ...]] = {
    "megatron": ("model.pipeline_model_parallel_size", "ddp."),
    "automodel": ("fsdp.", "checkpoint.save_consolidated"),
}
SIZE_KEYS = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads")


def changed_keys(config: Config) -> dict[str, Any]:
    """Every dotted key that is not at its default."""
    sections = config.model_dump(exclude_defaults=True, exclude={"engine", "precision"})
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def check(config: Config) -> None:
    for problem in (
        *_other_engine(config),
        *_without_effect(config),
        *_conflicts(config),
        *bridge_keys.problems(config),
    ):
        raise UserError(problem)


def data_parallel_size(config: Config, world_size: int) -> int:
    model = config.model
    replica = model.tensor_model_parallel_size * model.context_parallel_size * model.pipeline_model_parallel_size
    if world_size % replica:
        raise UserError(
            "model.tensor_model_parallel_size x context_parallel_size x pipeline_model_parallel_size is "
            f"{replica}, which does not divide the {world_size} ranks; start a multiple of {replica} with torchrun"
        )
    size, batch = world_size // replica, config.train.global_batch_size
    if batch and batch % size:
        raise UserError(f"train.global_batch_size={batch} must be a multiple of the {size} data-parallel ranks")
    if size % config.fsdp.replicas:
        raise UserError(f"fsdp.replicas={config.fsdp.replicas} must divide the {size} data-parallel ranks")
    if config.fsdp.replicas == size > 1:
        raise UserError(f"fsdp.replicas={size} leaves each replica one data-parallel rank to shard over; lower it")
    instances, sharers = (
        config.ddp.passed_through.get("num_distributed_optimizer_instances", 1),
        size * model.context_parallel_size,
    )
    if instances not in range(1, max(2, sharers)) or sharers % instances:
        raise UserError(
            f"ddp.num_distributed_optimizer_instances={instances} must split the {sharers} data- and context-parallel "
            "ranks into equal groups of two or more"
        )
    return size


def _other_engine(config: Config) -> Iterator[str]:
    other = "automodel" if config.engine == "megatron" else "megatron"
    foreign = _ENGINE_KEYS[other]
    if other == "megatron":
        sections = ((name, section) for name, section in config if isinstance(section, Section))
        foreign += tuple(f"{name}.{key}" for name, section in sections for key in section.model_extra or ())
    for key in changed_keys(config):
        if key.startswith(foreign):
            yield f"{key} has no effect with engine={config.engine}; remove it, or set engine={other}"


def _without_effect(config: Config) -> Iterator[str]:
    model, changed = config.model, changed_keys(config)
    recomputes = model.recompute_granularity in ("selective", "full")
    decays = config.scheduler.lr_decay_style != "constant"
    names_load = "load" in config.checkpoint.model_fields_set  # NVIDIA's recipes fill it from the environment, or null
    needs: dict[tuple[str, ...], tuple[Any, str]] = {
        ("model.sequence_parallel",): (
            model.tensor_model_parallel_size > 1,
            "model.tensor_model_parallel_size above 1",
        ),
        ("model.recompute_method",): (recomputes, "model.recompute_granularity=full or selective"),
        ("model.recompute_num_layers",): (model.recompute_method, "model.recompute_method"),
        ("model.expert",): (model.pretrained or config.checkpoint.load, "model.pretrained"),
        ("model.attention_",): (model.attention_density < 1, "model.attention_density below 1"),
        ("model.routing_",): (model.routing_share, "model.routing_share"),
        ("dataset.mock_",): (config.dataset.mock, "--mock"),
        ("scheduler.lr_decay_iters",): (decays, "a scheduler.lr_decay_style that decays"),
        ("optimizer.min_lr",): (
            decays or config.optimizer.min_lr == config.optimizer.lr,
            "a scheduler.lr_decay_style that decays",
        ),
        ("optimizer.muon_",): (config.optimizer.optimizer == "muon", "optimizer.optimizer=muon"),
        ("lora.alpha",): (config.lora.rank, "lora.rank"),
        ("samples.",): (config.samples.prompts, "samples.prompts"),
        ("samples.prompts",): (config.train.eval_interval, "train.eval_interval"),
        ("checkpoint.load_optim",): (names_load or not config.checkpoint.save, "checkpoint.load"),
        ("logger.wandb_",): (config.logger.wandb_project, "logger.wandb_project"),
    }
    if config.train.eval_iters:
        needs["train.eval_iters",] = config.train.eval_interval, "train.eval_interval"
    for prefixes, (met, need) in needs.items():
        if not met:
            yield from (f"{key} has no effect without {need}" for key in changed if key.startswith(prefixes))


def _conflicts(config: Config) -> Iterator[str]:
    model, scheduler = config.model, config.scheduler
    if model.preset and model.pretrained:
        yield "model.preset and model.pretrained both choose the architecture; remove one"
    if config.lora.rank and not (model.pretrained or config.checkpoint.load or config.dataset.mock):
        yield "lora.rank freezes the model, so it needs trained weights; set model.pretrained"
    if config.lora.rank and config.checkpoint.save_consolidated:
        yield "checkpoint.save_consolidated writes a whole model, and LoRA saves only adapters; use `dfm export`"
    if config.lora.rank and config.optimizer.optimizer == "muon":
        yield "optimizer.optimizer=muon updates the blocks' matrices, which lora.rank freezes; remove one"
    if model.fp8 and config.precision != "bf16":
        yield "model.fp8 and precision=fp32 both choose the matmuls' precision; remove one"
    phases = model.attention_ease_iters + model.attention_dense_iters
    if phases >= config.train.train_iters:
        yield (
            f"model.attention_ease_iters and attention_dense_iters take {phases} steps, and train.train_iters is "
            f"{config.train.train_iters}, which leaves none at model.attention_density; shorten them"
        )
    if model.routing_dense_iters >= config.train.train_iters:
        yield f"model.routing_dense_iters={model.routing_dense_iters} takes all of train.train_iters; shorten it"
    if config.lora.rank and model.attention_density < 1 and not model.attention_dense_iters:
        yield "an adapter runs with its base's attention, so LoRA must end dense; set model.attention_dense_iters"
    if model.recompute_method == "block" and not model.recompute_num_layers:
        yield "model.recompute_method=block needs model.recompute_num_layers"
    if model.recompute_method == "uniform" and model.recompute_num_layers not in (None, 1):
        yield "model.recompute_method=uniform recomputes block by block; set model.recompute_num_layers=1 or remove it"
    for shape in filterfalse(fills_patches, config.dataset.mock_shapes):
        yield f"dataset.mock_shapes has {list(shape)}; make its latent height and width even"
    if config.dataset.mock and config.dataset.path:
        yield "--mock and dataset.path both choose the data; remove one"
    if config.dataset.mock and config.samples.prompts:
        yield "samples.prompts needs a dataset's encoders, and --mock has none; remove one"
    if config.optimizer.min_lr > config.optimizer.lr:
        yield f"optimizer.min_lr={config.optimizer.min_lr} is above optimizer.lr={config.optimizer.lr}; lower it"
    decay_end = scheduler.lr_decay_iters or config.train.train_iters
    if scheduler.lr_decay_style != "constant" and scheduler.lr_warmup_iters >= decay_end:
        yield f"scheduler.lr_warmup_iters={scheduler.lr_warmup_iters} must end before the decay does, at {decay_end}"
