from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    gpus: Annotated[int, Option(help="How many GPUs the run has.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", show_default=False)] = None,
    config_file: Annotated[Path | None, Option("--config-file", "-c", help="A YAML config.")] = None,
    gpu: Annotated[str, Option(help="h100, h200, b200, gb200 or gb300.")] = "h100",
    gpu_memory: Annotated[float | None, Option(metavar="GIB", help="For a card with another amount of memory.")] = None,
    mock: Annotated[bool, Option("--mock", help="Plan for dataset.mock_shapes.")] = False,
) -> None:
    """Work out a run's memory, FLOPs and traffic without a GPU, and suggest layouts that fit."""
    from dfm.config.load import load_config
    from dfm.reports.plan import plan
    from dfm.reports.plan_text import as_text

    config = load_config(config_file, ["dataset.mock=true"] * mock + (overrides or []))
    print(as_text(plan(config, gpus, gpu, gpu_memory)))
