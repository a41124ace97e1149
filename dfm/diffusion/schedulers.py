"""Scheduler configs, which is how a pipeline says what it was trained for. Nothing here needs torch."""

from collections.abc import Mapping
from typing import Any, Literal

from dfm.config.schema import ObjectiveName

type Solver = Literal["heun", "euler"]

DEFAULT_SCHEDULERS: dict[ObjectiveName, dict[str, Any]] = {
    "flow": {  # the one that Wan ships with for 480p
        "_class_name": "UniPCMultistepScheduler",
        "prediction_type": "flow_prediction",
        "use_flow_sigmas": True,
        "flow_shift": 3.0,
    },
    "edm": {"_class_name": "EDMScheduler"},
}
DEFAULT_STEPS: dict[ObjectiveName, int] = {"flow": 50, "edm": 35}

_FLOW_SOLVERS = {"heun": "FlowMatchHeunDiscreteScheduler", "euler": "FlowMatchEulerDiscreteScheduler"}


def objective_of(scheduler: Mapping[str, Any]) -> ObjectiveName:
    return "edm" if scheduler.get("_class_name") == DEFAULT_SCHEDULERS["edm"]["_class_name"] else "flow"


def with_solver(scheduler: Mapping[str, Any], solver: Solver) -> dict[str, Any]:
    """A flow-matching scheduler keeps its shift."""
    if objective_of(scheduler) == "edm":
        return {**scheduler, "solver": solver}
    return {"_class_name": _FLOW_SOLVERS[solver], "shift": scheduler.get("flow_shift", scheduler.get("shift", 1.0))}
