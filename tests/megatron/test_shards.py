import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from dfm.megatron.shards import boxes, extents


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), min_size=1, max_size=5), st.data())
def test_boxes_are_the_run_of_the_flattened_region(axes, data):
    region = tuple(slice(offset, offset + length) for offset, length in axes)
    shape = [part.stop + 1 for part in region]
    whole = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, math.prod(extents(region)))) for _ in range(2))
    found = list(boxes(region, start, stop))
    assert [n for box in found for n in whole[box].flatten().tolist()] == whole[region].flatten()[start:stop].tolist()
    assert len(found) < 2 * len(axes)
