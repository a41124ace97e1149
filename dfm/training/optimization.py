"""The optimization rules that both engines follow."""

import math
from collections.abc import Sequence

from torch import Tensor

from dfm.config.schema import Config


def learning_rate(config: Config, step: int) -> float:
    """The rate of a step, counted from 1. Like Megatron's it follows the steps taken, so a warm-up starts at 0."""
    optimizer, scheduler, taken = config.optimizer, config.scheduler, step - 1
    if taken < scheduler.lr_warmup_iters:
        return optimizer.lr * taken / scheduler.lr_warmup_iters
    if scheduler.lr_decay_style == "constant":
        return optimizer.lr
    decay_steps = (scheduler.lr_decay_iters or config.train.train_iters) - scheduler.lr_warmup_iters
    progress = min(1.0, (taken - scheduler.lr_warmup_iters) / decay_steps)
    remaining = 1 - progress if scheduler.lr_decay_style == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return optimizer.min_lr + remaining * (optimizer.lr - optimizer.min_lr)


def decays(name: str, shape: Sequence[int]) -> bool:
    """Whether a parameter has weight decay: Megatron's rule, which spares biases and norm gains."""
    return len(shape) > 1 and not name.endswith(".bias")


def clip_divisor(norm: Tensor, clip_grad: float) -> Tensor:
    """What gradients of this norm are divided by."""
    return ((norm + 1e-6) / (clip_grad or math.inf)).clamp(min=1)


def ema_decay(config: Config, step: int) -> float:
    """The decay rises to its set value, so that a short run's average is not mostly its initial weights."""
    assert config.ema.decay is not None
    return min(config.ema.decay, step / (step + 9))
