"""Samples into packs by their tokens, and packs into steps by their cost. Nothing here reads a sample."""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

FULL_ENOUGH = 0.98
"""Packs that are this full on average are chosen for their mix of samples, and no longer for their fill."""

MIXING_IMBALANCE = 1.04
"""How far a step's costliest pack may exceed the mean, so that the step can hold packs of several kinds."""

WORST_IMBALANCE = 1.15
"""A step that is more uneven than this shares its cheap packs with other steps."""


class HasTokens(Protocol):
    @property
    def tokens(self) -> int: ...


class Pattern(NamedTuple):
    """`copies` packs that each hold samples of the same lengths."""

    room: int
    lengths: tuple[int, ...]
    copies: int


def select[T: HasTokens](samples: Sequence[T], capacity: int) -> list[list[T]]:
    """Put every sample into one pack of at most `capacity` tokens. A pack keeps its samples in the order given."""
    waiting: dict[int, list[int]] = {}
    for position, sample in enumerate(samples):
        waiting.setdefault(sample.tokens, []).append(position)
    queues = {length: iter(positions) for length, positions in waiting.items()}
    packs = [
        [next(queues[length]) for length in pattern.lengths]
        for pattern in patterns([sample.tokens for sample in samples], capacity)
        for _ in range(pattern.copies)
    ]
    return [[samples[position] for position in sorted(pack)] for pack in sorted(packs)]


def count_packs(lengths: ArrayLike, capacity: int) -> int:
    """How many packs `select` makes of samples of these lengths."""
    return _copies(patterns(lengths, capacity))


def patterns(lengths: ArrayLike, capacity: int) -> list[Pattern]:
    """Packing works on the histogram of lengths, so a million samples take hardly longer than a thousand."""
    values, counts = np.unique(lengths, return_counts=True)
    histogram = list(zip(values.tolist(), counts.tolist(), strict=True))[::-1]
    if values[-1] > capacity:
        raise ValueError(f"a sample of {values[-1]} tokens does not fit in a pack of {capacity}")
    tight = _fit_decreasing(histogram, capacity, spread_over=0)
    mixed = _fit_decreasing(histogram, capacity, spread_over=_copies(tight))
    affordable = max(_copies(tight), int(values @ counts) / capacity / FULL_ENOUGH)
    return mixed if _copies(mixed) <= affordable else tight


def _copies(packs: list[Pattern]) -> int:
    return sum(pattern.copies for pattern in packs)


def _fit_decreasing(histogram: list[tuple[int, int]], capacity: int, spread_over: int) -> list[Pattern]:
    """Place the longest samples first, each into the fullest pack with room for it.

    With `spread_over` packs to start from, each goes into the emptiest instead. That leaves clips in as many packs as
    it can, with images around them, which also evens out the packs' costs.
    """
    packs = [Pattern(capacity, (), spread_over)] if spread_over else []
    for length, left in histogram:
        while left:
            fullest = bisect_left(packs, (length,))
            if fullest == len(packs):
                room, held, copies = Pattern(capacity, (), left)
                each = min(room // length, left)
                filled = copies = left // each
            else:
                room, held, copies = packs.pop(-1 if spread_over else fullest)
                each = 1 if spread_over else min(room // length, left)
                filled = min(copies, left // each)
            insort(packs, Pattern(room - each * length, held + (length,) * each, filled))
            if filled < copies:
                insort(packs, Pattern(room, held, copies - filled))
            left -= each * filled
    return packs


def balance(costs: NDArray[np.float64], size: int, head: int, random: np.random.RandomState) -> NDArray[np.intp]:
    """An order of packs in which, after the first `head`, each run of `size` makes a step of about equal costs.

    The head and the incomplete tail share their steps with other buffers. They take the costliest packs, as the other
    buffers' do, so that those steps are even too.
    """
    shuffled = random.permutation(len(costs))
    ranked = shuffled[np.argsort(-costs[shuffled], kind="stable")]
    head = min(head, len(costs))
    ends, whole = np.split(ranked, [head + (len(costs) - head) % size])
    random.shuffle(ends)
    steps: list[NDArray[np.intp]] = []
    for start, stop in _bands(costs[whole], size):
        tiers = whole[start:stop].reshape(size, -1)  # each of the band's steps takes one pack of each tier
        steps.extend(np.take_along_axis(tiers, random.random_sample(tiers.shape).argsort(kind="stable"), axis=1).T)
    return np.concatenate([ends[:head], *(steps[index] for index in random.permutation(len(steps))), ends[head:]])


def _bands(costs: NDArray[np.float64], size: int) -> list[tuple[int, int]]:
    """Cut falling costs into stretches of whole steps, each as long as its steps stay even."""

    def imbalance(start: int, stop: int) -> float:
        cheapest_of_each_tier = costs[start:stop].reshape(size, -1)[:, -1]
        return costs[start] * size / math.fsum(cheapest_of_each_tier)

    bands: list[tuple[int, int]] = []
    start = 0
    while start < len(costs):
        stops = range(start + size, len(costs) + 1, size)
        stop = stops[max(0, bisect_left(stops, MIXING_IMBALANCE, key=partial(imbalance, start)) - 1)]
        if bands and imbalance(start, stop) > max(WORST_IMBALANCE, imbalance(bands[-1][0], stop)):
            start, _ = bands.pop()
        bands.append((start, stop))
        start = stop
    return bands
