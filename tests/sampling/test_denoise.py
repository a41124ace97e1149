import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dfm.diffusion.samplers import build_sampler
from dfm.diffusion.schedulers import DEFAULT_SCHEDULERS
from dfm.pack import Sample
from dfm.sampling.clips import Clip
from dfm.sampling.denoise import Denoiser
from tests.support.models import packed_twin, stock_twin
from tests.support.runs import TINY

CPU, FLOW = torch.device("cpu"), DEFAULT_SCHEDULERS["flow"]


@pytest.fixture(scope="module")
def model():
    return packed_twin(TINY, stock_twin(TINY))


def clip_of(frames, rows, columns, words, first_frame_given=False):
    sample = Sample("", torch.randn(4, frames, 2 * rows, 2 * columns), torch.randn(words, TINY.text_width))
    return Clip(sample, torch.randn(2, TINY.text_width), first_frame_given)


@settings(max_examples=10)
@given(st.lists(st.tuples(*[st.integers(1, 3)] * 4, st.booleans()), min_size=2, max_size=4), st.integers(1, 100))
def test_the_packing_changes_nothing(model, shapes, pack_tokens):
    torch.manual_seed(0)
    clips, shares = [clip_of(*shape) for shape in shapes], []
    denoiser = Denoiser(model, build_sampler(FLOW, 2), 3.0, CPU, pack_tokens=pack_tokens)
    for clip, together in zip(clips, denoiser(clips, shares.append), strict=True):
        torch.testing.assert_close(together, denoiser([clip])[0], rtol=1e-4, atol=1e-4)
        assert together[:, 0].equal(clip.sample.latents[:, 0]) == clip.first_frame_given
    assert sum(shares) == pytest.approx(1)


def test_text_keys_are_computed_once(model):
    calls, attention = [], model.blocks["1"].attn2
    with (
        attention.to_k.register_forward_hook(lambda *_: calls.append("keys")),
        attention.to_q.register_forward_hook(lambda *_: calls.append("queries")),
    ):
        Denoiser(model, build_sampler(FLOW, 5), 3.0, CPU)([clip_of(1, 2, 2, 3), clip_of(2, 1, 2, 4)])
    assert (calls.count("keys"), calls.count("queries")) == (1, 5)


def test_the_default_sampler_carries_noise_to_a_gaussian_whose_flow_is_known():
    mean, deviation, noise = 2.0, 0.5, torch.linspace(-2, 2, 9)[:, None]

    def exact(x, timestep):
        level = timestep / 1000
        centred, variance = x - (1 - level) * mean, (1 - level) ** 2 * deviation**2 + level**2
        return (level - (1 - level) * deviation**2) / variance * centred - mean

    torch.testing.assert_close(build_sampler(FLOW, 100)(exact, noise), mean + deviation * noise, rtol=0, atol=0.02)
