"""Tiny random Wan pipelines, built with stock Diffusers and no network."""

import string
from pathlib import Path

import torch
from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
)
from transformers import (
    CLIPImageProcessor,
    CLIPVisionConfig,
    CLIPVisionModel,
    T5Tokenizer,
    UMT5Config,
    UMT5EncoderModel,
)

VARIANTS = ("t2v", "i2v", "ti2v", "a14b-t2v", "a14b-i2v")
TEXT_WIDTH = 32
IMAGE_WIDTH = 16


def tiny_tokenizer():
    words = ("a", "the", "red", "green", "blue", "square", "moving", "left", "right", "up", "down", "cat")
    pieces = ["▁", *string.ascii_letters, *string.digits, *string.punctuation, *(f"▁{word}" for word in words)]
    vocab = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")] + [(piece, -1.0) for piece in pieces]
    return T5Tokenizer(vocab=vocab, extra_ids=0)


def tiny_text_encoder():
    config = UMT5Config(vocab_size=128, d_model=TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return UMT5EncoderModel(config).eval()


def tiny_vae(ti2v=False):
    """Wan 2.1's VAE with 16 channels and stride 8, or Wan 2.2's with 48 and 16."""
    channels = 48 if ti2v else 16
    wan_22 = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    return AutoencoderKLWan(
        base_dim=4,
        z_dim=channels,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=(torch.randn(channels) / 10).tolist(),
        latents_std=(torch.rand(channels) + 0.5).tolist(),
        **(wan_22 if ti2v else {}),
    ).eval()


def tiny_pipeline(variant="t2v", seed=0, **transformer):
    """One of VARIANTS. Keywords change the transformer's config. Sizes are multiples of 16, or 32 for `ti2v`."""
    assert variant in VARIANTS
    from_image = variant in ("i2v", "a14b-i2v")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        parts = {"tokenizer": tiny_tokenizer(), "text_encoder": tiny_text_encoder(), "vae": tiny_vae(variant == "ti2v")}
        parts["scheduler"] = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        )
        channels = parts["vae"].config.z_dim
        config = {
            "num_attention_heads": 4,
            "attention_head_dim": 12,
            "in_channels": 2 * channels + 4 if from_image else channels,
            "out_channels": channels,
            "text_dim": TEXT_WIDTH,
            "freq_dim": 32,
            "ffn_dim": 64,
            "num_layers": 2,
        } | transformer
        if variant == "i2v":
            width = config["num_attention_heads"] * config["attention_head_dim"]
            config |= {"image_dim": IMAGE_WIDTH, "added_kv_proj_dim": width}
            clip = CLIPVisionConfig(
                hidden_size=IMAGE_WIDTH,
                intermediate_size=16,
                num_hidden_layers=2,
                num_attention_heads=2,
                image_size=32,
                patch_size=16,
            )
            parts["image_encoder"] = CLIPVisionModel(clip).eval()
            parts["image_processor"] = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
        parts["transformer"] = WanTransformer3DModel(**config).eval()
        if variant.startswith("a14b"):
            parts["transformer_2"] = WanTransformer3DModel(**config).eval()
            parts["boundary_ratio"] = 0.9 if from_image else 0.875
    pipeline = (WanImageToVideoPipeline if from_image else WanPipeline)(**parts, expand_timesteps=variant == "ti2v")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def save_tiny_pipeline(folder, variant="t2v", seed=0, **transformer):
    tiny_pipeline(variant, seed, **transformer).save_pretrained(folder)
    return Path(folder)
