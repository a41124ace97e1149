"""Models of two experts, one for high noise and one for low. Each trains as a run of its own, in one parent folder."""

from pathlib import Path

from dfm.errors import UserError
from dfm.training.run_folder import RunFolder

EXPERTS = {"high_noise": "transformer", "low_noise": "transformer_2"}
"""Each expert's run folder, and its component in a pipeline."""


def expert_name(component: str) -> str:
    return next(name for name, its_component in EXPERTS.items() if its_component == component)


def holds_experts(folder: Path) -> bool:
    return not RunFolder(folder).exists and any(RunFolder(folder / name).exists for name in EXPERTS)


def runs_in(folder: Path) -> list[RunFolder]:
    """The run that a folder is, the two that it holds, or none."""
    if not holds_experts(folder):
        return [RunFolder(folder)] if RunFolder(folder).exists else []
    runs = [RunFolder(folder / name) for name in EXPERTS]
    for run, other in zip(runs, reversed(runs), strict=True):
        if not run.exists:
            raise UserError(f"{folder} has no {run.path.name} expert yet; finish its training, or name {other.path}")
    return runs
