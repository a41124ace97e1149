"""The reference: Diffusers' model and schedule, and PyTorch's AdamW, in a plain loop.

From dfm it takes only what has to be the same: the initial weights, and each step's samples and noise.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.optimization import get_cosine_schedule_with_warmup

from dfm import ranks
from dfm.config.schema import Config
from dfm.data.loader import Batch
from dfm.training.loss import build_objective, noise_batch
from dfm.training.run_folder import METRICS, VALIDATION, RunFolder
from dfm.training.setup import set_up
from dfm.training.weights import InitialWeights


def train_stock(config: Config, folder: Path, start: Path | None) -> None:
    """Leaves the model and logs like a run's in `folder`. `start` is such a folder."""
    setup, settings, steps = set_up(config, world_size=1), config.optimizer, config.train.train_iters
    model, weights = setup.record.architecture.stock_model(), InitialWeights(setup.record)
    model.load_state_dict({name: weights.read(name) for name in model.state_dict()})
    model = (model.from_pretrained(start) if start else model).to(ranks.device())
    groups = [
        {"params": [it for it in model.parameters() if it.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [it for it in model.parameters() if it.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=settings.lr)
    schedule = get_cosine_schedule_with_warmup(optimizer, config.scheduler.lr_warmup_iters, steps)

    folder.mkdir(parents=True, exist_ok=True)
    logs = RunFolder(folder)
    for name in (METRICS, VALIDATION):
        (folder / name).write_text("")
    for batch in setup.loader.batches(1, 0, 1):
        loss = _errors(model, batch, setup.config, "train").mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_grad)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        logs.append(METRICS, {"step": batch.step, "loss": loss.item(), "grad_norm": norm.item()})
        if batch.step % (config.train.eval_interval or steps) == 0 or batch.step == steps:
            with torch.no_grad():
                held_out = setup.loader.validation_batches(config.train.eval_iters, 0, 1)
                errors = torch.cat([_errors(model, it, setup.config, "validation") for it in held_out])
            logs.append(VALIDATION, {"step": batch.step, "loss": errors.mean().item()})
        if batch.step == steps:
            break
    model.save_pretrained(folder)


def _errors(model: Any, batch: Batch, config: Config, purpose: str) -> torch.Tensor:
    """The squared errors of a step's one pack, run sample by sample, with captions padded to 512 tokens."""
    step = noise_batch(batch, build_objective(config.diffusion), (config.rng.seed, purpose))
    (noised,) = step.to(model.device).microbatches
    pack, errors = noised.inputs.pack, []
    parts = (
        pack.unpack(pack.tokens),
        noised.inputs.timesteps,
        pack.text.split(pack.text_lengths),
        pack.unpack(noised.target),
    )
    for noisy, timestep, caption, target in zip(*parts, strict=True):
        text = F.pad(caption.float(), (0, 0, 0, 512 - len(caption)))
        errors.append((model(noisy[None], timestep[None], text[None]).sample - target).square().flatten())
    return torch.cat(errors)
