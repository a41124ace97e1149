from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

_SKIPPED_SHOWN = 5


def command(
    source: Annotated[Path, Argument(metavar="SRC", help="A folder of videos and images, with their captions.")],
    out: Annotated[Path, Argument(metavar="OUT", help="The dataset to make, or to bring up to date.")],
    model: Annotated[str | None, Option(help="A Wan pipeline's hub id or folder, or `builtin`.")] = None,
    vae: Annotated[str | None, Option(help="A VAE's hub id or folder, or `builtin`; in place of --model.")] = None,
    text_encoder: Annotated[str | None, Option(help="A T5's or UMT5's, likewise.")] = None,
    height: Annotated[int | None, Option(help="With --width: resize and centre-crop to this size.")] = None,
    width: Annotated[int | None, Option(help="Without the two, each file keeps its aspect ratio.")] = None,
    max_area: Annotated[
        int | None, Option(help="Scale frames down to this many pixels.", show_default="480x832")
    ] = None,
    frames: Annotated[int, Option(help="The most frames in a clip.")] = 81,
    fps: Annotated[float | None, Option(help="The frame rate to resample to.", show_default="the model's")] = None,
    cut: Annotated[bool, Option("--cut", help="Cut long videos into several clips; else keep their start.")] = False,
    val_share: Annotated[
        float | None, Option(help="The share of files to hold out.", show_default="as before, or 0.02")
    ] = None,
) -> None:
    """Encode captioned videos and images into a dataset that is ready to train on."""
    from dfm import ranks
    from dfm.data.manifest import SKIPPED
    from dfm.data.prepare import prepare

    result = prepare(
        source,
        out,
        model=model,
        vae=vae,
        text_encoder=text_encoder,
        height=height,
        width=width,
        max_area=max_area,
        frames=frames,
        fps=fps,
        cut=cut,
        val_share=val_share,
        progress=True,
    )
    if ranks.rank() > 0:
        return
    counts, limit = result.manifest.counts, result.manifest.encoders.max_text_tokens
    typer.echo(f"{out}: {counts.train + counts.val} samples ({counts.train} train, {counts.val} val)")
    kept = f"{result.encoded} encoded, {result.reused} unchanged"
    typer.echo(f"Files: {kept}, {result.removed} removed, {counts.skipped} skipped")
    for item in result.skipped[:_SKIPPED_SHOWN]:
        typer.echo(f"  {item.source}: {item.reason}")
    if counts.skipped > _SKIPPED_SHOWN:
        typer.echo(f"  and {counts.skipped - _SKIPPED_SHOWN} more in {out / SKIPPED}")
    if counts.cut_captions:
        typer.echo(f"Captions cut at the text encoder's limit of {limit} tokens: {counts.cut_captions}")
