"""How a run ends early: when it is asked to, and when one of its ranks fails."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from dfm import ranks
from dfm.errors import UserError

_POLL_S = 1.0


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C, and SIGTERM as Slurm sends it ahead of a time limit, into an event that the next step's end sees.

    Ctrl-C still ends the caller, but only once the run has stopped. A second one does so at once.
    """
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # only the main thread may handle signals
        yield requested
        return
    interrupted = threading.Event()

    def interrupt(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()
        requested.set()
        if ranks.rank() == 0:
            hint = b" Ctrl-C again stops at once, without saving." * (ranks.world_size() == 1)
            os.write(2, b"\nStopping after this step.%s\n" % hint)

    handlers: dict[int, Any] = {signal.SIGTERM: lambda *_: requested.set()}
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores Ctrl-C
        handlers[signal.SIGINT] = interrupt
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if interrupted.is_set():
        raise KeyboardInterrupt


@contextmanager
def shared_failure() -> Iterator[None]:
    """When one rank raises, every rank ends with that error, also those that are waiting for it in a collective."""
    if dist.get_world_size() == 1:
        yield
        return
    store = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
    key = f"dfm/failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    finished = threading.Event()

    def watch() -> None:
        with suppress(dist.DistError):  # the store's host has gone, and the collectives will say so
            while not finished.wait(_POLL_S):
                if store.check([key]) and (failure := store.get(key).decode()) and not finished.wait(_POLL_S):
                    print(f"error: {failure}", file=sys.stderr, flush=True)
                    os._exit(1)

    watcher = threading.Thread(target=watch, name="dfm-failure-watch", daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        finished.set()
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        first = own = f"rank {dist.get_rank()}: {cause}"
        with suppress(dist.DistError):
            first = store.compare_set(key, "", own).decode()
        if first != own:
            raise UserError(first) from None
        time.sleep(2 * _POLL_S)  # this process may host the store, so let the others read it
        raise
    finally:
        finished.set()
        watcher.join()
