from pathlib import Path
from typing import Annotated

import typer


def command(
    out: Annotated[Path, typer.Option(help="A new folder, or that of an earlier demo.")] = Path("demo"),
) -> None:
    """Train a small video model on a CPU in minutes, with no downloads, and score what it generates."""
    from dfm.demo.run import demo

    result = demo(out)
    print(f"{result.accuracy:.1%} of {result.clips} generated clips show what their prompt asked for.")
    print(f"See {out / 'grid.png'}, {out / 'all.gif'} and {out / 'result.json'}.")
