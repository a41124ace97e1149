import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    source: Annotated[Path, Argument(metavar="SRC", help="A folder of DFM's .tar shards or AutoModel's .meta files.")],
    out: Annotated[Path, Argument(help="A new folder for the dataset.")],
    model: Annotated[
        str | None,
        Option(help="The pipeline whose encoders made the data: records them and encodes the empty caption."),
    ] = None,
    val_share: Annotated[float, Option(min=0, max=1, help="The share of videos held out for validation.")] = 0.02,
) -> None:
    """Convert NVIDIA DFM's shards or AutoModel's caches, without running code from their pickles."""
    from rich.progress import track

    from dfm.data.importing import import_dataset
    from dfm.data.manifest import SKIPPED

    progress = partial(track, description="importing", transient=True, disable=not sys.stdout.isatty())
    counts = import_dataset(source, out, model=model, val_share=val_share, track=progress).counts
    print(f"{out}: {counts.train} training and {counts.val} validation samples")
    if counts.skipped:
        print(f"{counts.skipped} skipped; the reasons are in {out / SKIPPED}")
