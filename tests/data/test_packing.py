import math
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dfm.data.packing import balance, count_packs, select
from dfm.data.schedule import Entry
from tests.support.mixes import pack_lengths, realistic_lengths, schedule_for, wan_flops

LENGTHS = st.lists(st.integers(1, 30), min_size=1, max_size=60)


@settings(max_examples=200)
@given(LENGTHS, st.integers(0, 70))
def test_packing_loses_repeats_and_overfills_nothing(lengths, spare):
    entries, capacity = [Entry(*item) for item in enumerate(lengths)], max(lengths) + spare
    packs = select(entries, capacity)
    assert sorted(entry for pack in packs for entry in pack) == entries
    assert all(0 < sum(entry.tokens for entry in pack) <= capacity for pack in packs)
    assert len(packs) == count_packs(lengths, capacity) <= 2 * math.ceil(sum(lengths) / capacity) - 1


def test_an_oversized_sample_is_an_error():
    with pytest.raises(ValueError, match="9 tokens"):
        select([Entry(0, 9)], 8)


def test_clips_are_spread_among_the_images():
    packs = select([Entry(*item) for item in enumerate([5] * 4 + [1] * 20)], 10)
    assert [[entry.tokens for entry in pack] for pack in packs] == [[5, 1, 1, 1, 1, 1]] * 4


@settings(max_examples=100)
@given(LENGTHS, st.integers(1, 9), st.integers(0, 8))
def test_balancing_only_reorders(costs, size, head):
    order = balance(np.array(costs, float), size, head % size, np.random.RandomState(0))
    assert sorted(order) == list(range(len(costs)))


@settings(max_examples=100)
@given(LENGTHS, st.integers(0, 40), st.integers(1, 5), st.none() | st.integers(1, 40), st.integers(0, 9))
def test_each_sample_comes_once_an_epoch(lengths, spare, step_packs, buffer_size, seed):
    schedule = schedule_for(lengths, max(lengths) + spare, step_packs, seed=seed, buffer_size=buffer_size)
    stream = (entry.number for step in schedule.steps() for pack in step for entry in pack)
    for _ in range(3):
        assert sorted(islice(stream, len(lengths))) == list(range(len(lengths)))


@settings(max_examples=100)
@given(LENGTHS, st.integers(1, 5), st.none() | st.integers(1, 40), st.integers(1, 40), st.none() | st.floats(0.1, 9))
def test_starting_at_a_step_equals_running_up_to_it(lengths, step_packs, buffer_size, first, weight):
    shares = [(len(lengths), 1.0), (2, weight)] if weight else []
    schedule = schedule_for([*lengths, 3, 4], 30, step_packs, buffer_size=buffer_size, shares=shares)
    assert list(islice(schedule.steps(first), 5)) == list(islice(schedule.steps(), first - 1, first + 4))


def test_epochs_differ():
    stream = (pack[0].number for (pack,) in schedule_for([4] * 20, 4, 1).steps())
    assert len({tuple(islice(stream, 20)) for _ in range(5)}) == 5


def test_a_blend_draws_by_weight_and_evenly_within_each_dataset():
    schedule = schedule_for([1] * 5010, 1, 1024, shares=[(5000, 1), (10, 3)])
    uses = Counter(pack[0].number for step in islice(schedule.steps(), 40) for pack in step)
    many, few = [uses[number] for number in range(5000)], [uses[number] for number in range(5000, 5010)]
    assert sum(few) / uses.total() == pytest.approx(0.75, abs=0.01)
    assert min(many) >= 1 and max(many) - min(many) <= 2
    assert max(few) < 1.05 * min(few)


@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize("image_share", [0.2, 0.5, 0.8])
def test_a_realistic_mix_is_full_balanced_and_mixed(ranks, image_share):
    schedule = schedule_for(realistic_lengths(20_000, image_share), 32_760, ranks)
    steps = pack_lengths(schedule, 3 * schedule.first_epoch_packs() // ranks)
    costs = np.array([[sum(map(wan_flops, pack)) for pack in step] for step in steps], float)
    assert np.mean([sum(pack) for step in steps for pack in step]) >= 0.97 * 32_760
    assert (costs.max(axis=1) / costs.mean(axis=1)).max() <= 1.15
    kinds = [{length > 1560 for pack in step for length in pack} for step in steps]
    assert kinds.count({False, True}) > 0.75 * len(steps)


@pytest.mark.parametrize("ranks", [8, 64])
def test_steps_are_balanced_when_a_pack_is_one_clip_or_all_images(ranks):
    steps = pack_lengths(schedule_for([32_760] * 1001 + [1560] * 3000, 32_760, ranks), 4000 // ranks)
    costs = np.array([[sum(map(wan_flops, pack)) for pack in step] for step in steps], float)
    assert (costs.max(axis=1) / costs.mean(axis=1)).max() <= 1.15
