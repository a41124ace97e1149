from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

from dfm import ranks
from dfm.errors import UserError
from dfm.models.build import build_model
from dfm.models.dit.architecture import PRESETS
from dfm.models.dit.transformer import DiTTransformer3DModel
from dfm.models.families import PRESETS as ALL_PRESETS
from dfm.ops.fusion import select_ops
from dfm.pack import patchify
from tests.support.dit import TINY_DIT
from tests.support.models import packed_twin, random_inputs, run_backward, stock_twin
from tests.support.oracle import assert_same_gradients, relative_error, stock_prediction

CPU = torch.device("cpu")
grids = st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 5))
samples = st.lists(st.tuples(grids, st.integers(1, 9)), max_size=3)
MIXED = [((3, 3, 5), 7), ((1, 3, 3), 2), ((2, 1, 4), 30), ((1, 1, 1), 1)]


def inputs_of(architecture, samples):
    """Each sample has a frame rate of its own, and a timestep in EDM's range."""
    inputs = random_inputs(architecture, samples)
    fps = 8 + 20 * torch.rand(len(samples))
    return replace(inputs, pack=replace(inputs.pack, fps=fps), timesteps=inputs.timesteps / 400 - 1.5)


def assert_matches_plain(architecture, samples, device=CPU, fused=False):
    plain, inputs = stock_twin(architecture).double(), inputs_of(architecture, samples)
    expected, expected_gradients = run_backward(plain, stock_prediction(plain, inputs))
    model = packed_twin(architecture, plain, device, ops=select_ops(device, fused))
    actual, gradients = run_backward(model, model(inputs.to(device)))
    assert relative_error(actual, expected) < 1e-5
    assert_same_gradients(gradients, expected_gradients)


@given(samples=samples, heads=st.sampled_from([1, 2, 6, 9]))
@settings(max_examples=15)
def test_forward_and_gradients_match_the_plain_model(samples, heads):
    # Attention to a lone key gives q and k no gradient to compare, so one sample has several of both kinds.
    assert_matches_plain(TINY_DIT.model_copy(update={"num_attention_heads": heads}), [*samples, ((2, 1, 2), 3)])


@pytest.mark.slow
@pytest.mark.compiler
def test_the_fused_ops_match_the_plain_model():
    """Compiled ops on a CPU, and Triton kernels on a GPU."""
    assert_matches_plain(TINY_DIT, MIXED, ranks.device(), fused=True)


def test_the_plain_model_batches_with_a_text_mask():
    plain, inputs = stock_twin(TINY_DIT), inputs_of(TINY_DIT, [((2, 2, 3), length) for length in (5, 1, 3)])
    pack, texts = inputs.pack, inputs.pack.text.split(inputs.pack.text_lengths)
    mask = pad_sequence([torch.ones(len(text)) for text in texts], batch_first=True)
    latents, padded = torch.stack(pack.unpack(pack.tokens)), pad_sequence(texts, batch_first=True)
    batched = plain(latents, inputs.timesteps, padded, pack.fps, mask).sample
    assert relative_error(torch.cat([*map(patchify, batched)]), packed_twin(TINY_DIT, plain)(inputs)) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
def test_it_saves_and_loads_as_a_diffusers_model(tmp_path, dtype, tolerance):
    plain, inputs = stock_twin(TINY_DIT), inputs_of(TINY_DIT, MIXED)
    plain.save_pretrained(tmp_path)
    loaded = DiTTransformer3DModel.from_pretrained(tmp_path, dtype=dtype)
    assert loaded.dtype == dtype
    assert type(TINY_DIT).from_diffusers(loaded.config, {}) == TINY_DIT
    assert relative_error(stock_prediction(loaded, inputs), stock_prediction(plain, inputs)) < tolerance


def test_bf16_tells_apart_timesteps_and_frame_rates_that_it_cannot_hold():
    model, inputs = packed_twin(TINY_DIT, stock_twin(TINY_DIT), dtype=torch.bfloat16), random_inputs(TINY_DIT, MIXED)

    def predict(timestep, fps):
        pack = replace(inputs.pack, fps=torch.full((4,), fps))
        return model(replace(inputs, pack=pack, timesteps=torch.full((4,), timestep)))

    assert not torch.equal(predict(900.0, 30.0), predict(901.0, 30.0))
    assert not torch.equal(predict(900.0, 30.0), predict(900.0, 29.97))


def test_a_new_model_predicts_zero_through_blocks_that_are_the_identity():
    model, inputs, changes = build_model(TINY_DIT), inputs_of(TINY_DIT, MIXED), []
    moments = {name: (*model.initial_moments(name, shape), shape) for name, shape in model.full_shapes.items()}
    model.load_state_dict({name: torch.normal(*arguments) for name, arguments in moments.items()}, assign=True)
    for block in model.blocks.values():
        block.register_forward_hook(lambda _, arguments, x: changes.append((x - arguments[0]).any().item()))
    assert not model(inputs).any()
    assert changes == [False, False]


def test_generation_works_out_each_blocks_text_keys_once():
    model, inputs, calls = packed_twin(TINY_DIT, stock_twin(TINY_DIT)), inputs_of(TINY_DIT, MIXED), []
    expected, remembering = model(inputs), replace(inputs, memo={})
    model.blocks["1"].attn2.to_k.register_forward_hook(lambda *_: calls.append(1))
    assert all(torch.equal(model(remembering), expected) for _ in range(2))
    assert len(calls) == 1


@pytest.mark.parametrize("architecture", [*PRESETS.values(), TINY_DIT], ids=[*PRESETS, "tiny"])
def test_presets_count_their_parameters(architecture):
    counted = sum(shape.numel() for shape in build_model(architecture).full_shapes.values())
    assert counted == architecture.num_layers * architecture.block_parameters + architecture.outer_parameters


def test_flops_are_pytorchs_count_less_the_caption():
    architecture = PRESETS["dit-s"].model_copy(update={"num_layers": 2})
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        arguments = torch.empty(1, 16, 4, 32, 32), torch.empty(1), torch.empty(1, 1, 1024), torch.empty(1)
        architecture.stock_model()(*arguments)
    assert 0.99 < architecture.flops(1024) / (3 * counter.get_total_flops()) <= 1


def test_image_to_video_data_is_refused():
    with pytest.raises(UserError, match="DiT takes no first frame"):
        TINY_DIT.fitted_to(ALL_PRESETS["wan-i2v-14b"].mock_encoders())
