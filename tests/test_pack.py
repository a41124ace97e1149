import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dfm.pack import Pack, Sample


@given(st.lists(st.tuples(*[st.integers(1, 4)] * 3), min_size=1, max_size=4))
def test_each_token_is_the_patch_at_its_position_in_its_sample(grids):
    samples = [Sample("", torch.randn(3, t, 2 * h, 2 * w), torch.zeros(2, 4)) for t, h, w in grids]
    pack = Pack.of(samples)
    for token, owner, (t, h, w) in zip(pack.tokens, pack.owners, pack.positions, strict=True):
        patch = F.pixel_unshuffle(samples[owner].latents[:, t], 2)[:, h, w]
        assert torch.equal(token, patch.view(3, 4).T.flatten())
    assert all(map(torch.equal, pack.unpack(pack.tokens), (sample.latents for sample in samples)))
