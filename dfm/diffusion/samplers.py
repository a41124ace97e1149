"""From noise to data, over any network. Samplers treat each element alike, so one tensor can hold a whole pack."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from dfm.errors import UserError
from dfm.seeds import generator

type Network = Callable[[Tensor, float], Tensor]
"""The output for an input and a timestep, all three as the objective defines them."""

FLOW_SCHEDULER = {
    "_class_name": "UniPCMultistepScheduler",
    "prediction_type": "flow_prediction",
    "use_flow_sigmas": True,
    "flow_shift": 3.0,
}
"""For a flow-matching model that came with no scheduler: the one that Wan ships with for 480p."""


class Sampler(Protocol):
    @property
    def evaluations(self) -> int:
        """How often it calls the network."""

    def __call__(self, network: Network, noise: Tensor) -> Tensor:
        """The data that unit Gaussian noise leads to."""


def is_guided(scale: float) -> bool:
    """As in Diffusers' pipelines, a scale of 1 or less turns guidance off."""
    return scale > 1


def guide(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance."""
    return unconditional + scale * (conditional - unconditional)


def build_scheduler(config: Mapping[str, Any]) -> Any:
    import diffusers

    kind = getattr(diffusers.schedulers, name := str(config.get("_class_name")), None)
    if not isinstance(kind, type):
        raise UserError(f"the model's scheduler, {name}, is not one of Diffusers'; mend its scheduler_config.json")
    return kind.from_config(dict(config))  # type: ignore[attr-defined]


@dataclass(frozen=True)
class SchedulerSampler:
    """Flow matching, stepped by a Diffusers scheduler."""

    config: Mapping[str, Any]
    evaluations: int

    def __call__(self, network: Network, noise: Tensor) -> Tensor:
        scheduler, x = build_scheduler(self.config), noise
        scheduler.set_timesteps(self.evaluations)
        scheduler.set_begin_index(0)
        # A scheduler that adds noise on the way must add the same on every rank.
        keyed = (
            {"generator": generator("sampler")} if "generator" in inspect.signature(scheduler.step).parameters else {}
        )
        for timestep in scheduler.timesteps:
            x = scheduler.step(network(x, float(timestep)), timestep, x, return_dict=False, **keyed)[0]
        return x


def build_sampler(scheduler: Mapping[str, Any], steps: int, shift: float | None = None) -> Sampler:
    """`scheduler` is the config of a Diffusers scheduler, and `shift` replaces its own."""
    config = build_scheduler(scheduler).config
    changes = {key: shift for key in ("flow_shift", "shift") if key in config and shift is not None}
    if shift is not None and not changes:
        raise UserError(f"the model's {scheduler['_class_name']} has no shift; leave out --shift")
    return SchedulerSampler({**scheduler, **changes}, steps)
