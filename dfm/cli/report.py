from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, finished or not.")],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
) -> None:
    """Compare runs on one self-contained page: curves, config differences and sample videos."""
    from dfm.reports.report import report

    print(f"Wrote {report(runs, out)}")
