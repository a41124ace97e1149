"""From noise to data, over any network. Samplers treat each element alike, so one tensor can hold a whole pack."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from dfm.diffusion.schedulers import DEFAULT_STEPS, Solver, objective_of, with_solver
from dfm.errors import UserError
from dfm.seeds import generator

type Network = Callable[[Tensor, float], Tensor]
"""The output for an input and a timestep, all three as the objective defines them."""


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

    from dfm.diffusion.edm_scheduler import EDMScheduler

    name = str(config.get("_class_name"))
    kind = EDMScheduler if objective_of(config) == "edm" else getattr(diffusers.schedulers, name, None)
    if not isinstance(kind, type):
        raise UserError(f"the model's scheduler, {name}, is not one of Diffusers'; mend its scheduler_config.json")
    return kind.from_config(dict(config))  # type: ignore[attr-defined]


@dataclass(frozen=True)
class SchedulerSampler:
    """Steps with a Diffusers scheduler."""

    config: Mapping[str, Any]
    steps: int

    @property
    def evaluations(self) -> int:
        return len(self._started().timesteps)

    def _started(self) -> Any:
        scheduler = build_scheduler(self.config)
        scheduler.set_timesteps(self.steps)
        scheduler.set_begin_index(0)
        return scheduler

    def __call__(self, network: Network, noise: Tensor) -> Tensor:
        scheduler, x = self._started(), noise
        # A scheduler that adds noise on the way must add the same on every rank.
        keyed = (
            {"generator": generator("sampler")} if "generator" in inspect.signature(scheduler.step).parameters else {}
        )
        for timestep in scheduler.timesteps:
            x = scheduler.step(network(x, float(timestep)), timestep, x, return_dict=False, **keyed)[0]
        return x


def build_sampler(
    scheduler: Mapping[str, Any], steps: int | None = None, shift: float | None = None, solver: Solver | None = None
) -> Sampler:
    """`scheduler` is the config of a Diffusers scheduler, and `shift` and `solver` replace its own."""
    scheduler = with_solver(scheduler, solver) if solver else scheduler
    config = build_scheduler(scheduler).config
    changes = {key: shift for key in ("flow_shift", "shift") if key in config and shift is not None}
    if shift is not None and not changes:
        raise UserError(f"the model's {scheduler['_class_name']} has no shift; leave out --shift")
    return SchedulerSampler({**scheduler, **changes}, steps or DEFAULT_STEPS[objective_of(scheduler)])
