"""The loader alone: how fast it reads real sample sizes, how well it packs, and how soon it resumes.

From the repository's root: python -m benchmarks.loader
"""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import typer

from dfm.config.schema import DatasetConfig
from dfm.data.loader import Batch, Loader
from dfm.data.shards import write_dataset
from dfm.data.source import open_source
from dfm.data.staging import EncodedSample
from dfm.models.families import PRESETS
from tests.support.mixes import pack_lengths, realistic_lengths, schedule_for

WAN = PRESETS["wan-1.3b"]
PACK_TOKENS = 32_760
IMAGE_TOKENS = 1560
RANK_FLOPS_PER_S = 500e12
"""The speed assumed for a rank, which sleeps in place of each step."""


def reading(latent_frames: int, samples: int, steps: int = 12) -> dict[str, float]:
    """480x832 samples with 128 text tokens, in fp32, from files that are in the page cache."""
    encoders, text = WAN.mock_encoders(), torch.randn(128, WAN.text_width)
    stored = (EncodedSample(f"{n}.mp4", torch.randn(16, latent_frames, 60, 104), [""], [text]) for n in range(samples))
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(Path(folder), stored, encoders, empty_text=text[:1])

        def batches(**keys: int) -> Iterator[Batch]:
            config = DatasetConfig(path=folder, task_encoder_seq_length=PACK_TOKENS, **keys)
            source = open_source(config, encoders)
            loader = Loader(source, config, global_batch_size=1, seed=0, caption_dropout=0.1, cost=WAN.flops)
            return loader.batches(1, 0, 1)

        inline, prefetched = batches(num_workers=0), batches()
        step_s = sum(map(WAN.flops, next(inline).packs[0].lengths)) / RANK_FLOPS_PER_S
        read_s = mean_wait(inline, steps, pause_s=0)
        next(prefetched)
        wait_s = mean_wait(prefetched, steps, pause_s=step_s)
    return {"one_thread_pack_s": read_s, "assumed_step_s": step_s, "share_of_step_spent_waiting": wait_s / step_s}


def mean_wait(batches: Iterator[Batch], steps: int, pause_s: float) -> float:
    waited = 0.0
    for _ in range(steps):
        time.sleep(pause_s)
        start = time.perf_counter()
        next(batches)
        waited += time.perf_counter() - start
    return waited / steps


def packing(samples: int, ranks: int) -> dict[str, float]:
    """Three simulated epochs, with one pack a rank."""
    schedule = schedule_for(realistic_lengths(samples), PACK_TOKENS, ranks)
    steps = pack_lengths(schedule, 3 * schedule.first_epoch_packs() // ranks)
    costs = np.array([[sum(map(WAN.flops, pack)) for pack in step] for step in steps], float)
    kinds = [{length > IMAGE_TOKENS for pack in step for length in pack} for step in steps]
    return {
        "fill": float(np.mean([sum(pack) for step in steps for pack in step])) / PACK_TOKENS,
        "slowest_over_mean": float(costs.max(axis=1).sum() / costs.mean(axis=1).sum()),
        "slowest_over_mean_in_worst_step": float((costs.max(axis=1) / costs.mean(axis=1)).max()),
        "mixed_steps": kinds.count({False, True}) / len(steps),
    }


def resuming(samples: int = 5_000_000, step: int = 100_000, ranks: int = 64) -> dict[str, float]:
    lengths = realistic_lengths(samples)
    start = time.perf_counter()
    next(schedule_for(lengths, PACK_TOKENS, ranks).steps(step))
    return {"samples": samples, "step": step, "ranks": ranks, "seconds": time.perf_counter() - start}


def main() -> None:
    results = {
        "reading clips": reading(latent_frames=21, samples=16),
        "reading images": reading(latent_frames=1, samples=84),
        **{f"packing {n} samples on {ranks} ranks": packing(n, ranks) for n in (2000, 100_000) for ranks in (8, 64)},
        "resuming": resuming(),
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
