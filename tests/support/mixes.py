"""Sample lengths as real datasets have them, and schedules over lengths alone."""

from functools import partial
from itertools import islice

import numpy as np

from dfm.data.packing import select
from dfm.data.schedule import Schedule
from dfm.models.families import PRESETS

wan_flops = PRESETS["wan-1.3b"].flops


def realistic_lengths(count, image_share=0.5):
    """Images and clips at six frame sizes up to 480x832. Two clips in five have 81 frames, and the rest 9 to 77."""
    random = np.random.RandomState(0)
    clip_frames = np.where(random.random(count) < 0.4, 21, random.randint(3, 21, count))
    frames = np.where(random.random(count) < image_share, 1, clip_frames)
    return frames * random.choice([1560, 1536, 1530, 1521, 1024, 880], count, p=[0.5, 0.15, 0.1, 0.1, 0.05, 0.1])


def schedule_for(lengths, pack_tokens, step_packs, seed=0, **options):
    selector = partial(select, capacity=pack_tokens)
    return Schedule(
        np.array(lengths), selector, wan_flops, pack_tokens=pack_tokens, step_packs=step_packs, seed=seed, **options
    )


def pack_lengths(schedule, steps):
    return [[[entry.tokens for entry in pack] for pack in step] for step in islice(schedule.steps(), steps)]
