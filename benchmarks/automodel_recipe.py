"""A rival: nemo-automodel's own diffusion recipe, unchanged, with the settings of its Wan pretraining example.

Those are fp32 weights, bf16 compute and torch's default AdamW. Two choices favour it: the whole batch is one
micro-batch, and the mock samples are drawn on the device.
"""

import itertools
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from dfm import ranks
from dfm.models.architecture import Architecture
from dfm.models.wan.architecture import TEXT_TOKENS


def step_times(
    architecture: Architecture, latent_shape: tuple[int, int, int], batch_size: int, steps: int, recompute: bool
) -> list[float]:
    """Seconds from the end of one optimizer step to the end of the next. `latent_shape` is frames, height, width."""
    from nemo_automodel.components.config.loader import ConfigNode
    from nemo_automodel.recipes.diffusion.train import TrainDiffusionRecipe

    marks: list[float] = []

    def mark(*_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the recipe starts a one-rank gloo group of its own
    with tempfile.TemporaryDirectory() as scratch:
        model_config = Path(scratch, "transformer", "config.json")
        model_config.parent.mkdir()
        model_config.write_text(json.dumps({"_class_name": architecture.diffusers_class} | architecture.to_diffusers()))
        settings = _settings(scratch, architecture, latent_shape, batch_size, steps)
        recipe = TrainDiffusionRecipe(ConfigNode(settings))
        recipe.setup()
        if recompute:  # on several ranks the recipe recomputes every block; on one, its switch finds no Wan block
            recipe.model.enable_gradient_checkpointing()
        recipe.optimizer[0].register_step_post_hook(mark)
        mark()
        recipe.run_train_validation_loop()
    return [end - start for start, end in itertools.pairwise(marks)]


def _settings(
    folder: str, architecture: Architecture, shape: tuple[int, int, int], batch_size: int, steps: int
) -> dict[str, Any]:
    frames, height, width = shape
    return {
        "model": {
            "pretrained_model_name_or_path": folder,
            "mode": "pretrain",
            "torch_dtype": "float32",
            "compute_dtype": "bfloat16",
            "pipeline_spec": {"transformer_cls": architecture.diffusers_class, "subfolder": "transformer"},
        },
        "fsdp": {"activation_checkpointing": False},
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 5e-5},
        "step_scheduler": {"global_batch_size": batch_size, "local_batch_size": batch_size, "num_epochs": 1},
        "data": {
            "dataloader": {
                "_target_": "nemo_automodel.components.datasets.diffusion.mock_dataloader.build_mock_dataloader",
                "device": ranks.device().type,
                "length": steps * batch_size,
                "num_channels": architecture.latent_channels,
                "num_frame_latents": frames,
                "spatial_h": height,
                "spatial_w": width,
                "text_seq_len": TEXT_TOKENS,
                "text_embed_dim": architecture.text_width,
            }
        },
        "checkpoint": {"enabled": False, "checkpoint_dir": f"{folder}/checkpoints"},
    }
