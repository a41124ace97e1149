"""Keep Megatron's pages of config, progress notes and advice off the screen. Its errors still show."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dfm.megatron.compat.imports import megatron_modules


@contextmanager
def no_warnings() -> Iterator[None]:
    """Importing Megatron warns about each optional package that is missing."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def silence() -> None:
    """Bridge reports with bare `print`. Redirecting stdout would also swallow our progress bar."""
    logging.getLogger("megatron").setLevel(logging.ERROR)
    # It logs the traceback of every exception, a one-line UserError too, and then raises it again.
    logging.getLogger("megatron.bridge.training.pretrain").disabled = True
    for module in megatron_modules():
        vars(module)["print"] = _discard


@contextmanager
def no_advice() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"megatron\.")
        warnings.filterwarnings("ignore", message=r"Function 'pretrain' is experimental|barrier\(\): using the device")
        yield


def _discard(*args: Any, **kwargs: Any) -> None:
    pass
