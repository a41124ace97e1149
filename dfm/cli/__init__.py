"""The `dfm` command. Each module here parses, calls one function and prints; heavy imports wait until it runs."""

import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from dfm.errors import UserError

COMMANDS = ("demo", "prepare", "inspect", "import-dataset", "plan", "train", "report", "export", "generate")


def run(app: typer.Typer, arguments: Sequence[str] | None = None) -> None:
    """Run a command line, and end with one line if the user's input or their disk is at fault."""
    # The libraries' imports make many objects that live for ever. Searching them all for garbage, again and again
    # as they load and once more on the way out, would take a third of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    try:
        app(args=arguments)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


def new_app(description: str | None = None) -> typer.Typer:
    return typer.Typer(help=description, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def main(arguments: Sequence[str] | None = None) -> None:
    app = new_app("Train video diffusion transformers.")
    for name in COMMANDS:
        app.command(name)(import_module(f"dfm.cli.{name.replace('-', '_')}").command)
    run(app, arguments)
