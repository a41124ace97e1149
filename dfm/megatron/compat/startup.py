"""Steps of Bridge's `pretrain()` that have no switch, and that a diffusion model is better off without."""

from importlib import import_module
from typing import Any


def skip_language_model_warm_up() -> None:
    initialize = vars(import_module("megatron.bridge.training.initialize"))
    initialize["compile_helpers"] = _skip  # runs `make` in site-packages, where the wheel has no Makefile
    initialize["_warmup_jit_function"] = _skip  # compiles GPT's fused GELU and dropout


def leave_groups_open_on_failure() -> None:
    """A failing rank would destroy its groups before it could say why: on NCCL that waits for the others' pending
    collectives, and on gloo they fail first with a closed connection. The next `run` clears up instead."""
    vars(import_module("megatron.bridge.training.pretrain"))["_cleanup_after_pretrain_failure"] = _skip


def _skip(*args: Any, **kwargs: Any) -> None:
    pass
