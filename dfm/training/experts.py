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


def started_runs(folder: Path) -> list[RunFolder]:
    """The run that a folder is, those of the experts that it holds, or none."""
    folders = [folder / name for name in EXPERTS] if holds_experts(folder) else [folder]
    return [run for run in map(RunFolder, folders) if run.exists]


def runs_in(folder: Path) -> list[RunFolder]:
    """The same, where they make up a whole model."""
    runs = started_runs(folder)
    if holds_experts(folder) and len(runs) == 1:
        (missing,) = EXPERTS.keys() - {runs[0].path.name}
        raise UserError(f"{folder} has no {missing} expert yet; finish its training, or name {runs[0].path}")
    return runs
