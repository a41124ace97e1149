"""Our frames beside a stock pipeline's, and small real runs to take them from."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from dfm.data.prepare.run import prepare
from dfm.encoders.video_file import to_frames, write_video
from dfm.inference.generate import generate

SMALL = {"height": 32, "width": 64, "frames": 5, "steps": 4}
TRAINING = {"precision": "fp32", "train.train_iters": 2, "optimizer.lr": 1e-2, "dataset.num_workers": 0}
FROM_SCRATCH = {
    "model.num_layers": 2,
    "model.hidden_size": 48,
    "model.ffn_hidden_size": 64,
    "model.num_attention_heads": 4,
}


def our_frames(model, prompts, **options):
    """Each clip as [F, H, W, 3] bytes, taken before a video codec can change it. Other ranks than 0 get none."""
    clips = []
    with patch("dfm.inference.generate.write_video", lambda file, pixels, fps: clips.append(to_frames(pixels))):
        generate(model, prompts, "unwritten.mp4", **SMALL | {"precision": "fp32"} | options)
    return clips


def stock_frames(pipeline, prompt, seed=0, guidance=5.0, **options):
    options = SMALL | options
    options["num_frames"], options["num_inference_steps"] = options.pop("frames"), options.pop("steps")
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(seed)
    video = pipeline(prompt=prompt, generator=generator, guidance_scale=guidance, **options).frames[0]
    return (255 * video).round().astype(np.uint8)


def difference(ours, theirs):
    """The largest, in levels of 255."""
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(int) - theirs).max()


def save_picture(file, height=40, width=70):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)).save(file)
    return file


def prepared(folder: Path, model, **options):
    """Three captioned clips of 5 frames at 32x64, through the model's encoders."""
    for number, caption in enumerate(("a red cat", "a blue square", "the green cat moving up")):
        pixels = 2 * torch.rand(3, 5, 32, 64, generator=torch.Generator().manual_seed(number)) - 1
        write_video(file := folder / f"clips/{number}.mp4", pixels, options.get("fps", 16))
        file.with_suffix(".txt").write_text(caption)
    prepare(folder / "clips", folder / "data", model=model, **options)
    return folder / "data"
