"""The few words that ranks exchange while they prepare a dataset. A rank on its own needs no process group."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch.distributed as dist

from dfm import ranks
from dfm.errors import UserError

_WEEK_MINUTES = 7 * 24 * 60  # a rank with short clips may finish long before the others


def joined() -> AbstractContextManager:
    return ranks.process_group(_WEEK_MINUTES) if ranks.world_size() > 1 else nullcontext()


def from_each[T](work: Callable[[], T]) -> list[T]:
    """Every rank's result. A `UserError` on one is raised on all, so that none waits for ever."""
    if ranks.world_size() == 1:
        return [work()]
    outcomes: list = [None] * ranks.world_size()
    dist.all_gather_object(outcomes, _attempt(work))
    return [_unwrap(outcome) for outcome in outcomes]


def from_first[T](work: Callable[[], T]) -> T:
    """The result of work that only rank 0 does."""
    if ranks.world_size() == 1:
        return work()
    outcome: list = [_attempt(work) if ranks.rank() == 0 else None]
    dist.broadcast_object_list(outcome)
    return _unwrap(outcome[0])


def _attempt[T](work: Callable[[], T]) -> T | UserError:
    try:
        return work()
    except UserError as error:
        return error


def _unwrap[T](outcome: T | UserError) -> T:
    if isinstance(outcome, UserError):
        raise outcome
    return outcome
