import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderKLCosmos, WanImageToVideoPipeline, WanPipeline
from PIL import Image

from dfm.encoders import describe, describe_pair, first_frame_condition, load_image_encoder, load_vae


def pixels(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_decoding_is_the_pipelines_bit_for_bit(saved, variant):
    pipeline = WanPipeline.from_pretrained(saved(variant))
    latents, video = (
        pipeline(
            "a", height=32, width=64, num_frames=5, num_inference_steps=1, guidance_scale=1,
            generator=torch.Generator().manual_seed(0), output_type=kind,
        ).frames
        for kind in ("latent", "pt")
    )  # fmt: skip
    assert torch.equal(load_vae(saved(variant)).decode(latents).transpose(1, 2) * 0.5 + 0.5, video)


@pytest.mark.parametrize("frames", [1, 9])
def test_the_condition_is_the_pipelines_bit_for_bit(saved, frames):
    pipeline, first = WanImageToVideoPipeline.from_pretrained(saved("i2v")), pixels(1, 3, 16, 32)
    _, expected = pipeline.prepare_latents(first, 1, 16, 16, 32, frames, torch.float32, torch.device("cpu"))
    assert torch.equal(first_frame_condition(load_vae(saved("i2v")), first, frames), expected)


def test_clip_tokens_are_the_pipelines(saved):
    image = Image.radial_gradient("L").convert("RGB").resize((48, 32))
    expected = WanImageToVideoPipeline.from_pretrained(saved("i2v")).encode_image(image)
    assert torch.equal(load_image_encoder(saved("i2v")).encode([image]), expected)


@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_large_frames_are_tiled(saved, variant):
    clip, spec = pixels(1, 3, 1, 32, 576), describe(saved(variant))
    whole, tiled = load_vae(saved(variant)), load_vae(saved(variant), tile_above=1000)
    latents = whole.encode(clip)
    assert latents.shape == (1, spec.latent_channels, 1, 32 // spec.space_stride, 576 // spec.space_stride)
    for ours, theirs in ((tiled.encode(clip), latents), (tiled.decode(latents), whole.decode(latents))):
        assert ours.shape == theirs.shape
        assert 0 < (ours - theirs).abs().mean() < theirs.abs().mean() / 2


def test_an_image_vae_takes_frames_one_by_one(tmp_path):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    stock = AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, scaling_factor=0.3, shift_factor=0.1, **blocks)
    stock.save_pretrained(tmp_path)
    clip, vae, spec = pixels(2, 3, 6, 8, 8), load_vae(tmp_path), describe_pair(tmp_path, "builtin")
    assert (spec.latent_channels, spec.time_stride, spec.space_stride) == (4, 1, 2)
    raw = stock.encode(clip[:, :, 4]).latent_dist.mode()
    torch.testing.assert_close(vae.encode(clip)[:, :, 4], (raw - 0.1) * 0.3)
    decoded = vae.decode(vae.encode(clip))[:, :, 4]
    torch.testing.assert_close(decoded, stock.decode(raw).sample.clamp(-1, 1), atol=1e-4, rtol=0)


def test_the_cosmos_tokenizer_is_normalised_frame_by_frame(tmp_path):
    stock = AutoencoderKLCosmos(
        encoder_block_out_channels=(8,) * 4, decode_block_out_channels=(8,) * 4, num_layers=1, resolution=64
    ).eval()
    stock.save_pretrained(tmp_path)
    clip, vae, spec = pixels(1, 3, 9, 32, 32), load_vae(tmp_path), describe_pair(tmp_path, "builtin")
    assert (spec.latent_channels, spec.time_stride, spec.space_stride) == (16, 8, 8)
    mean, std = (torch.tensor(stock.config[name]).view(16, -1, 1, 1)[:, :2] for name in ("latents_mean", "latents_std"))
    raw = stock.encode(clip).latent_dist.mode()
    torch.testing.assert_close(vae.encode(clip), (raw - mean) / std)
    torch.testing.assert_close(vae.decode(vae.encode(clip)), stock.decode(raw).sample.clamp(-1, 1), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_stable_diffusions_vae_from_the_hub():
    from sklearn.datasets import load_sample_image

    photo = torch.tensor(load_sample_image("flower.jpg")[150:278, 250:378]).permute(2, 0, 1)[None, :, None] / 127.5 - 1
    vae = load_vae("stabilityai/sd-vae-ft-mse")
    latents = vae.encode(photo)
    assert latents.shape == (1, 4, 1, 16, 16)
    assert 0.5 < latents.std() < 2
    expected = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")(photo[:, :, 0]).sample.clamp(-1, 1)
    torch.testing.assert_close(vae.decode(latents)[:, :, 0], expected, atol=1e-3, rtol=0)
