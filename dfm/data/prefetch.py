"""Work done ahead of its use, in threads."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from queue import SimpleQueue
from threading import Thread

_GRACE_S = 5.0


def ahead[T, R](function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Like `map`, with the next `workers` results in the making. An error is raised in its result's turn."""
    if workers == 0:
        yield from map(function, items)
        return

    jobs: SimpleQueue[tuple[Future[R], T] | None] = SimpleQueue()
    pending: deque[Future[R]] = deque()

    def work() -> None:
        for future, item in iter(jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)

    # ThreadPoolExecutor joins its threads at exit, so one stalled read would keep a failed run alive.
    threads = [Thread(target=work, name="dfm-ahead", daemon=True) for _ in range(workers)]

    def stop() -> None:
        for future in pending:
            future.cancel()
        for _ in threads:
            jobs.put(None)
        # Python aborts if it shuts down while a thread is inside PyTorch, so running jobs get a moment to end.
        wait([future for future in pending if future.running()], timeout=_GRACE_S)

    for thread in threads:
        thread.start()
    stop_once = weakref.finalize(jobs, stop)  # also runs at exit, for an iterator that is still open
    try:
        for item in items:
            pending.append(Future())
            jobs.put((pending[-1], item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        stop_once()
