"""The order of the data: a pure function of the samples' lengths, the seed and the sizes of a pack and a step.

Every rank works it out for itself, so there is nothing to communicate and nothing to save.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import batched, count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dfm.data.packing import balance, count_packs
from dfm.seeds import derive_seed

BUFFER_SAMPLES = 2**16
_BUFFER_STEPS = 32
"""A default buffer holds at least this many steps, so that it has enough packs of each cost."""
_LEAST_BLEND_BUFFER = 1024


class Entry(NamedTuple):
    """A sample that has not been read."""

    number: int
    tokens: int


type Selector = Callable[[list[Entry]], list[list[Entry]]]


class Schedule:
    """An endless run of steps. Shuffled samples fill one buffer after another, and each buffer is packed whole.

    `shares` gives a blend's datasets as (samples, weight), in the order of `lengths`.
    """

    def __init__(
        self,
        lengths: NDArray[np.int64],
        select: Selector,
        cost: Callable[[int], float],
        *,
        pack_tokens: int,
        step_packs: int,
        seed: int,
        buffer_size: int | None = None,
        shares: Sequence[tuple[int, float]] = (),
    ) -> None:
        self._lengths, self._select, self._cost = lengths, select, cache(cost)
        self._pack_tokens, self._step_packs, self._seed = pack_tokens, step_packs, seed
        self._shares = shares if len(shares) > 1 else ()
        self._epoch = lru_cache(maxsize=len(shares) + 1)(self._shuffle)
        if buffer_size is None:
            step_samples = step_packs * pack_tokens * len(lengths) // int(lengths.sum())
            buffer_size = max(BUFFER_SAMPLES, _BUFFER_STEPS * step_samples)
        self._buffer_size = buffer_size

    def steps(self, first: int = 1) -> Iterator[tuple[list[Entry], ...]]:
        """The packs of each step, from step `first` on."""
        return batched(self._packs((first - 1) * self._step_packs), self._step_packs)

    def first_epoch_packs(self) -> int:
        """How many packs one dataset's first epoch makes."""
        return sum(self._count(self._buffer(number)) for number in range(self._epoch_buffers))

    @property
    def _epoch_buffers(self) -> int:
        return math.ceil(len(self._lengths) / self._buffer_size)

    def _packs(self, first: int) -> Iterator[list[Entry]]:
        start = made = 0
        if not self._shares and self._epoch_buffers == 1:  # every epoch makes as many packs, so none need be counted
            each = self.first_epoch_packs()
            start, made = first // each, first - first % each
        for number in count(start):
            samples = self._buffer(number)
            packs = self._count(samples)
            if packs and made + packs > first:
                yield from self._arrange(samples, number, head=-made % self._step_packs)[max(0, first - made) :]
            made += packs

    def _count(self, samples: NDArray[np.int64]) -> int:
        return count_packs(self._lengths[samples], self._pack_tokens) if len(samples) else 0

    def _arrange(self, samples: NDArray[np.int64], buffer: int, head: int) -> list[list[Entry]]:
        packs = self._select(list(map(Entry, samples.tolist(), self._lengths[samples].tolist())))
        costs = np.array([math.fsum(self._cost(entry.tokens) for entry in pack) for pack in packs])
        return [sorted(packs[place]) for place in balance(costs, self._step_packs, head, self._random("steps", buffer))]

    def _buffer(self, number: int) -> NDArray[np.int64]:
        if self._shares:
            return self._blended_buffer(number)
        epoch, part = divmod(number, self._epoch_buffers)
        return self._epoch(0, len(self._lengths), epoch)[part :: self._epoch_buffers]

    def _blended_buffer(self, number: int) -> NDArray[np.int64]:
        """Each dataset gives its share of the buffer, and goes through its own epochs at its own pace."""
        size = min(self._buffer_size, max(len(self._lengths), _LEAST_BLEND_BUFFER))
        total = math.fsum(weight for _, weight in self._shares)
        drawn, offset = [], 0
        for samples, weight in self._shares:
            start, stop = (round(edge * size * weight / total) for edge in (number, number + 1))
            for epoch in range(start // samples, stop // samples + 1):
                passed = epoch * samples
                drawn.append(self._epoch(offset, samples, epoch)[max(0, start - passed) : stop - passed])
            offset += samples
        return self._random("blend", number).permutation(np.concatenate(drawn))

    def _shuffle(self, offset: int, samples: int, epoch: int) -> NDArray[np.int64]:
        return offset + self._random("epoch", offset, epoch).permutation(samples)

    def _random(self, *purpose: str | int) -> np.random.RandomState:
        # Unlike Generator's, RandomState's draws are frozen, so a run resumes in the same order after an upgrade.
        return np.random.RandomState(np.random.PCG64(derive_seed(self._seed, "order", *purpose)))
