"""Layouts by name, each with its keys and its number of ranks."""

import pytest

TP = {"model.tensor_model_parallel_size": 2}
SP = TP | {"model.sequence_parallel": True}
CP = {"model.context_parallel_size": 2}
PP = {"model.pipeline_model_parallel_size": 2}
FSDP = {"ddp.use_megatron_fsdp": True}
BUCKETS = {"ddp.bucket_size": 3000}  # several to a block, as in a real model
FULL, SELECTIVE = ({"model.recompute_granularity": kind} for kind in ("full", "selective"))

LAYOUTS = {
    "one": ({}, 1),
    "dp2": (BUCKETS, 2),
    "tp2": (TP, 2),
    "tp2-sp": (SP, 2),
    "cp2": (CP, 2),
    "cp4-6-heads": ({"model.context_parallel_size": 4}, 4),
    "pp2": (PP, 2),
    "fsdp2": (FSDP, 2),
    "tp2-sp-cp2": (SP | CP | BUCKETS, 4),
    "full": (FULL, 1),
    "selective": (SELECTIVE, 1),
    "first-block": (FULL | {"model.recompute_method": "block", "model.recompute_num_layers": 1}, 1),
    "pp3": ({"model.pipeline_model_parallel_size": 3}, 3),
    "pp2-dp2": (PP | BUCKETS, 4),
    "pp2-tp2": (PP | TP, 4),
    "pp2-tp2-sp-cp2-selective": (PP | SP | CP | SELECTIVE, 8),
    "tp2-dp2-full": (TP | BUCKETS | FULL, 4),
    "dp2-no-overlap": ({"ddp.overlap_grad_reduce": False, "ddp.overlap_param_gather": False}, 2),
    "dp4-two-optimizers": ({"ddp.num_distributed_optimizer_instances": 2} | BUCKETS, 4),
    "fsdp1": (FSDP, 1),
    "fsdp2-full": (FSDP | FULL, 2),
    "fsdp2-cp2-selective": (FSDP | CP | SELECTIVE, 4),
    "fsdp2-tp2-sp": (FSDP | SP, 4),
    "fsdp2-gradients": (FSDP | {"ddp.data_parallel_sharding_strategy": "optim_grads"}, 2),
    "fsdp2-optimizer": (FSDP | {"ddp.data_parallel_sharding_strategy": "optim"}, 2),
    "fsdp2-two-replicas": (FSDP | {"ddp.num_distributed_optimizer_instances": 2}, 4),
}

# Clipping, decay, the schedule and the average all take part.
TEN_STEPS = {
    "train.train_iters": 10,
    "optimizer.clip_grad": 0.5,
    "optimizer.weight_decay": 0.1,
    "scheduler.lr_decay_style": "cosine",
    "scheduler.lr_decay_iters": 10,
    "scheduler.lr_warmup_iters": 2,
    "ema.decay": 0.6,
}
LORA = {"lora.rank": 3, "lora.alpha": 6, "optimizer.lr": 1e-2}


def layouts(quick, slow=LAYOUTS):
    """Parametrise a test by `layout` and `ranks`."""
    marks = {name: pytest.mark.slow for name in slow if name != "one"} | dict.fromkeys(quick, ())
    cases = [pytest.param(*LAYOUTS[name], id=name, marks=marks[name]) for name in marks]
    return pytest.mark.parametrize(("layout", "ranks"), cases)
