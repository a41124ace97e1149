import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dfm.ops.attention import Segments, Sparse, attend
from dfm.ops.attention.sparse import TILE, tile_order
from tests.support.oracle import relative_error


def reference_mask(q, k, grid, density):
    """[heads, tokens, tokens], worked out tile by tile."""
    tiles = tile_order(grid, q.device)[0].split(TILE)
    key_means = torch.stack([k[tile].mean(0) for tile in tiles], 1)
    mask = torch.zeros(q.shape[1], len(q), len(q), dtype=torch.bool, device=q.device)
    for own, tile in enumerate(tiles):
        for head, scores in enumerate((key_means * q[tile].mean(0)[:, None]).sum(-1)):
            others = [other for other in scores.argsort(descending=True).tolist() if other != own]
            for other in [own, *others][: math.ceil(density * len(tiles))]:
                mask[head, tile[:, None], tiles[other]] = True
    return mask


def check(grids, density, tolerance, size=8, device="cpu", dtype=torch.float32, fused=False):
    torch.manual_seed(0)
    lengths = tuple(map(math.prod, grids))
    inputs = [torch.randn(sum(lengths), 2, size, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]
    sparse = tuple(Sparse.of(grid, density, fused, device) for grid in grids)
    actual = attend(*inputs, Segments(lengths, lengths), sparse=sparse)
    expected = []
    for grid, *own in zip(grids, *(x.double().split(lengths) for x in inputs), strict=True):
        mask = reference_mask(*own[:2], grid, density)
        expected.append(F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in own), mask).transpose(0, 1))
    direction = torch.randn_like(actual)
    outcomes = (
        (out, *torch.autograd.grad(out, inputs, direction.to(out.dtype))) for out in (actual, torch.cat(expected))
    )
    for ours, theirs in zip(*outcomes, strict=True):
        assert relative_error(ours, theirs) < tolerance


@given(
    st.lists(st.sampled_from([(5, 9, 11), (1, 20, 19), (2, 16, 8), (1, 3, 3)]), min_size=1, max_size=3),
    st.sampled_from([0.125, 0.5, 1.0]),
)
@settings(max_examples=12)
def test_equals_masked_dense_attention_of_each_sample_alone(grids, density):
    check(grids, density, 1e-5)


def test_density_one_is_the_dense_path():
    assert Sparse.of((21, 30, 52), 1.0) is None


def test_tiles_are_space_time_boxes():
    positions = torch.cartesian_prod(*map(torch.arange, (8, 8, 16)))
    for tile in tile_order((8, 8, 16), torch.device("cpu"))[0].split(TILE):
        assert (positions[tile].amax(0) - positions[tile].amin(0) + 1).tolist() == [4, 4, 8]


@pytest.mark.parametrize("fused", [False, True])
def test_many_calls_in_bf16(fused):
    check([(7, 15, 26)], 0.5, 1e-2, size=128, dtype=torch.bfloat16, fused=fused)


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float32, 1e-5)])
def test_the_kernel_on_a_gpu(dtype, tolerance, fused):
    check([(5, 15, 26), (5, 15, 26), (1, 30, 52), (1, 3, 3)], 0.25, tolerance, 128, "cuda", dtype, fused)
