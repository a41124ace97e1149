from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dfm.cli import new_app, run


def command(
    context: typer.Context,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)] = None,
    config_file: Annotated[Path | None, typer.Option("--config-file", "-c", help="A YAML config.")] = None,
    mock: Annotated[bool, typer.Option("--mock", help="Train on random latents.")] = False,
    training_mode: Annotated[
        Literal["pretrain", "finetune"] | None, typer.Option(help="How noise levels are drawn. Default: finetune.")
    ] = None,
    debug: Annotated[bool, typer.Option("--debug", help="Print the whole config and the libraries' logs.")] = False,
) -> None:
    """Train a model, or resume its run. Overrides such as optimizer.lr=1e-4 win over the config file."""
    import logging

    from dfm.config.load import dump_config, load_config
    from dfm.train import train

    flags = ["dataset.mock=true"] * mock + [f"diffusion.mode={training_mode}"] * bool(training_mode)
    config = load_config(config_file, [*flags, *(overrides or [])], defaults=context.obj)
    if debug:
        logging.basicConfig(level=logging.INFO)
        print(dump_config(config))
    train(config)


def recipe(defaults: Mapping[str, Any]) -> None:
    """Run `dfm train` as a script of its own, with some keys already chosen."""
    app = new_app()
    app.command(context_settings={"obj": defaults})(command)
    run(app)
