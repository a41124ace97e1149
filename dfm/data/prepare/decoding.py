"""Decode files in threads, ahead of the encoders."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dfm.data.captions.folder import Captions
from dfm.data.media.clips import Clip, read_clips
from dfm.data.media.framing import Framing, Unusable

MAX_THREADS = 8


@dataclass(frozen=True, slots=True)
class Job:
    """One file to encode."""

    source: str
    captions: Captions
    stamp: int


@dataclass(frozen=True)
class End:
    """A file has no more clips."""

    failure: str | None = None


def decode(root: Path, jobs: Iterable[Job], framing: Framing) -> Iterator[tuple[Job, Clip | End]]:
    """Each job's clips and then its `End`, in order. A thread holds one clip, so memory is flat."""
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    threads = min(cores + 1, MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        readers = ((job, _read(root, job, framing)) for job in jobs)
        started = ((job, reader, pool.submit(next, reader)) for job, reader in readers)
        window = deque(islice(started, threads))
        while window:
            job, reader, future = window.popleft()
            item = future.result()
            if isinstance(item, End):
                window.extend(islice(started, 1))
            else:
                window.appendleft((job, reader, pool.submit(next, reader)))
            yield job, item


def _read(root: Path, job: Job, framing: Framing) -> Iterator[Clip | End]:
    try:
        yield from read_clips(root / job.source, framing, sorted(job.captions, key=lambda span: span.start))
    except Unusable as reason:
        yield End(str(reason))
    else:
        yield End()
