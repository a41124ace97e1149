from pathlib import Path
from typing import Annotated, Literal

import typer


def command(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    step: Annotated[int | None, typer.Option(help="The checkpoint to export. Default: the latest.")] = None,
    ema: Annotated[bool, typer.Option("--ema", help="Export the moving average of the weights.")] = False,
    merge: Annotated[bool, typer.Option("--merge", help="Fold a LoRA into its model, and write a pipeline.")] = False,
    precision: Annotated[Literal["fp32", "bf16"], typer.Option(help="Of the trained weights.")] = "fp32",
    vae: Annotated[str | None, typer.Option(help="Another place to find the model's VAE.")] = None,
    text_encoder: Annotated[str | None, typer.Option(help="Another place to find its text encoder.")] = None,
) -> None:
    """Write a run as a Diffusers pipeline, or a LoRA run's adapter for Diffusers and ComfyUI."""
    from dfm.inference.export import export

    print(export(run, out, step=step, ema=ema, merge=merge, precision=precision, vae=vae, text_encoder=text_encoder))
