import hashlib
import json

import torch
from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from hypothesis import given
from hypothesis import strategies as st

from dfm.encoders import describe, load_text_encoder, load_vae, save_components


def test_latents_are_box_means_with_four_frames_in_the_channels():
    clip = torch.rand(1, 3, 9, 16, 24) * 2 - 1
    latents = load_vae("builtin").encode(clip)
    assert latents.shape == (1, 12, 3, 2, 3)
    torch.testing.assert_close(latents[0, 3:6, 2, 1, 2], 2 * clip[0, :, 6, 8:, 16:].mean((1, 2)))
    torch.testing.assert_close(latents[0, :, 0, 0, 0], 2 * clip[0, :, 0, :8, :8].mean((1, 2)).repeat(4))


@given(st.integers(0, 3), st.integers(1, 3))
def test_blocky_clips_come_back(groups, side):
    clip = (torch.rand(2, 3, 4 * groups + 1, side, 2) * 2 - 1).repeat_interleave(8, 3).repeat_interleave(8, 4)
    vae = load_vae("builtin")
    torch.testing.assert_close(vae.decode(vae.encode(clip)), clip)


def test_the_text_encoding_is_fixed_for_ever():
    text = load_text_encoder("builtin").encode(["A café, 猫"])[0]
    for row, word in zip(text, ["a", "café", ",", "猫"], strict=False):
        bits = f"{int(hashlib.sha256(word.encode()).hexdigest()[:14], 16):056b}"[::-1]
        assert row[:56].tolist() == [2 * int(bit) - 1 for bit in bits]
    assert text[4].tolist() == [-1] * 56 + [-0.5, 0.5, 0.5] + [-0.5] * 5


@given(st.text())
def test_any_text_is_encoded(caption):
    (text,) = load_text_encoder("builtin").encode([caption])
    assert 1 <= len(text) <= len(caption) + 1
    assert text.shape[1] == 64


def test_the_pair_runs_in_a_stock_pipeline(tmp_path):
    index = save_components(describe("builtin"), tmp_path)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 16, "num_layers": 1}
    transformer = WanTransformer3DModel(in_channels=12, out_channels=12, text_dim=64, **sizes)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    for name, part in (("transformer", transformer), ("scheduler", scheduler)):
        part.save_pretrained(tmp_path / name)
        index[name] = ["diffusers", type(part).__name__]
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "WanPipeline", **index}))
    pipeline = WanPipeline.from_pretrained(tmp_path)

    captions = ["A red &amp; blue\u00a0square, 一只猫", "", "word " * 600]
    padded, _ = pipeline.encode_prompt(captions, do_classifier_free_guidance=False, max_sequence_length=512)
    for ours, theirs in zip(load_text_encoder("builtin").encode(captions), padded, strict=True):
        assert torch.equal(ours, theirs[: len(ours)])
        assert not theirs[len(ours) :].any()
    request = {"height": 16, "width": 32, "num_frames": 5, "num_inference_steps": 2}
    latents, video = (
        pipeline("a", generator=torch.Generator().manual_seed(0), output_type=kind, **request).frames
        for kind in ("latent", "pt")
    )
    assert torch.equal(load_vae(tmp_path).decode(latents).transpose(1, 2) * 0.5 + 0.5, video)
    assert describe(tmp_path) == describe("builtin")


def test_bytes_encode_like_pixels():
    frames, vae = torch.randint(256, (2, 5, 16, 24, 3), dtype=torch.uint8), load_vae("builtin")
    frames[0, 0] = 255
    torch.testing.assert_close(vae.encode_frames(frames), vae.encode(frames.permute(0, 4, 1, 2, 3) / 127.5 - 1))
