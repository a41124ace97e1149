"""Whole commands on a GPU, against the same commands on a CPU."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from PIL import Image

from dfm.config.load import bridge_is_installed
from dfm.inference.generate import generate
from dfm.training.run_folder import RunFolder
from tests.support.pipelines import save_tiny_pipeline
from tests.support.runs import MOCK, TINY, save_pretrained, train_run, train_with

pytestmark = pytest.mark.gpu

SMALL = TINY.model_copy(update={"hidden_size": 256, "ffn_hidden_size": 512, "num_attention_heads": 2, "num_layers": 3})
SETTINGS = MOCK | {
    "dataset.mock_shapes": [[3, 38, 42], [1, 22, 26], [2, 14, 18], [1, 6, 6]],
    "dataset.task_encoder_seq_length": 1400,
    "train.global_batch_size": 2,
    "train.train_iters": 4,
    "optimizer.lr": 1e-4,
}
DIT = {"model.pretrained": None, "model.preset": "dit-s", "model.num_layers": 2}
FEATURES = {
    "fp32": {},
    "not fused": {"model.compile": False},
    "EMA and validation": {"ema.decay": 0.9, "train.eval_interval": 2, "model.recompute_granularity": "selective"},
    "LoRA": {"lora.rank": 4, "optimizer.lr": 1e-3, "model.recompute_granularity": "full"},
    "DiT": DIT,
    "routing": {"model.routing_share": 0.5, "model.routing_outer_layers": 1},
    "sparse attention and Muon": {"model.attention_density": 0.5, "optimizer.optimizer": "muon"},
}
ONE_ENGINE = {
    "offload": {"engine": "automodel", "fsdp.cpu_offload": True},
    "FP8": {"engine": "automodel", "model.fp8": "hybrid"},
    "Megatron-FSDP": {"engine": "megatron", "ddp.use_megatron_fsdp": True},
}


@pytest.mark.parametrize("feature", [*FEATURES, *ONE_ENGINE])
def test_a_resumed_run_follows_the_cpus(tmp_path, monkeypatch, feature):
    if feature == "FP8" and not find_spec("torchao"):
        pytest.skip("needs torchao")
    settings = SETTINGS | {"model.pretrained": save_pretrained(tmp_path / "model", SMALL)} | FEATURES.get(feature, {})
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        expected = train_run(tmp_path / "cpu", settings | {"engine": "automodel"})
    precision, tolerance = ("fp32", 1e-4) if feature == "fp32" else ("bf16", 6e-2 if feature == "FP8" else 2e-2)
    engines = ["automodel", "megatron"] if bridge_is_installed() else ["automodel"]
    for keys in [ONE_ENGINE[feature]] if feature in ONE_ENGINE else [{"engine": engine} for engine in engines]:
        run = RunFolder(tmp_path / keys["engine"])
        for steps in (2, 4):
            train_with(
                settings | keys | {"precision": precision, "checkpoint.save": run.path, "train.train_iters": steps}
            )
        for log, key in (("metrics.jsonl", "loss"), ("metrics.jsonl", "grad_norm"), ("validation.jsonl", "loss")):
            actual, wanted = ([line[key] for line in each.lines(log)] for each in (run, expected))
            assert actual == pytest.approx(wanted, rel=tolerance), (keys, log, key)


@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_generation_gives_the_stock_pipelines_picture(tmp_path, variant):
    folder = save_tiny_pipeline(tmp_path / "pipeline", variant)
    (file,) = generate(folder, "a red cat", tmp_path / "cat.png", height=32, width=64, steps=4, precision="fp32")
    options = {"height": 32, "width": 64, "num_frames": 1, "num_inference_steps": 4}
    stock = WanPipeline.from_pretrained(folder)(
        prompt="a red cat", generator=torch.Generator().manual_seed(0), **options
    )
    # The text encoder runs in bf16 on a GPU.
    assert np.abs(np.array(Image.open(file)) - 255 * stock.frames[0][0]).max() < 4
