"""`dfm demo` as a function."""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import imageio.v3 as iio

from dfm import ranks
from dfm.config.encoders import BUILTIN
from dfm.config.load import load_config
from dfm.data.prepare.run import prepare
from dfm.demo.pictures import save_grid, save_montage
from dfm.demo.squares import FPS, SCENES, read_scene
from dfm.encoders.video_file import quick_collections, write_video
from dfm.errors import UserError
from dfm.inference.generate import generate
from dfm.train import train
from dfm.training.run_folder import RunFolder

STEPS = 4000

TRAINING: dict[str, Any] = {
    "precision": "fp32",  # bf16 is slow on most CPUs
    "model": {"num_layers": 3, "hidden_size": 96, "ffn_hidden_size": 128, "num_attention_heads": 6, "compile": False},
    "dataset": {"task_encoder_seq_length": 288, "num_workers": 0},  # 16 clips a step
    # Wan has no absolute positions, and learns relative ones only at a high rate and from the noisiest levels.
    "optimizer": {"lr": 1.2e-2, "weight_decay": 0.1, "adam_beta2": 0.99},
    "diffusion": {"mode": "pretrain", "shift": 5.0, "logit_std": 1.2, "uniform_share": 0.0},
    "scheduler": {"lr_decay_style": "linear", "lr_warmup_iters": 50},
    "checkpoint": {"save_interval": 1000, "most_recent_k": 1},
    "logger": {"log_interval": 10},
}
SAMPLING: dict[str, Any] = {"steps": 12, "guidance": 2.0, "shift": 5.0, "precision": "fp32", "compile": False}

_MARK = ".dfm-demo"


class Result(NamedTuple):
    accuracy: float  # the share of clips that show the colour and the direction of their prompt
    clips: int
    seconds: float


def demo(out: str | Path = "demo", *, steps: int = STEPS, clips_per_prompt: int = 8) -> Result:
    """Draw clips, then prepare, train, generate and score, all within `out`. The same call again resumes."""
    started, out = time.perf_counter(), Path(out).expanduser()
    if ranks.world_size() > 1:
        raise UserError("the demo is one process; run it without torchrun")
    if out.exists() and not (out / _MARK).exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} holds files that the demo did not write; give --out a new folder")
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARK).touch()

    _draw_clips(out / "clips")
    prepare(out / "clips", out / "data", model=BUILTIN, fps=FPS, val_share=0)
    config = load_config(overrides=[f"train.train_iters={steps}"], defaults=TRAINING)
    train(config.updated("dataset", path=str(out / "data")).updated("checkpoint", save=out / "run"))
    if RunFolder(out / "run").checkpoint().step < steps:
        raise UserError("the demo was stopped; the same command resumes it")
    asked = SCENES * clips_per_prompt
    files = generate(out / "run", [scene.caption for scene in asked], out / "videos/clip.mp4", **SAMPLING)
    with quick_collections():
        clips = [iio.imread(file.read_bytes(), plugin="pyav", extension=".mp4") for file in files]

    shown = [read_scene(clip) for clip in clips]
    save_grid(out / "grid.png", clips[: len(SCENES)])
    save_montage(out / "all.gif", clips)
    right = sum(seen == scene for seen, scene in zip(shown, asked, strict=True))
    result = Result(right / len(clips), len(clips), round(time.perf_counter() - started, 1))
    videos = [
        {"file": f"videos/{file.name}", "prompt": scene.caption, "shows": seen and seen.caption}
        for file, scene, seen in zip(files, asked, shown, strict=True)
    ]
    (out / "result.json").write_text(json.dumps(result._asdict() | {"videos": videos}, indent=2))
    return result


def _draw_clips(folder: Path) -> None:
    for scene in SCENES:
        for number, start in enumerate(scene.starts()):
            file = folder / f"{scene.colour}-{scene.direction}-{number}.mp4"
            if not (caption := file.with_suffix(".txt")).exists():  # written last, so the clip is whole
                write_video(file, scene.draw(start), FPS)
                caption.write_text(scene.caption)
