"""The facts about a dataset, a blend or a run, as plain JSON values. Nothing here imports PyTorch."""

from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfm.data.blend import Blend, names_metadataset
from dfm.data.manifest import SKIPPED, parse_skipped
from dfm.data.packing import count_packs
from dfm.data.prepared import PreparedDataset
from dfm.errors import UserError
from dfm.grid import token_count, token_counts
from dfm.training.experts import holds_experts, started_runs
from dfm.training.run_folder import VALIDATION, RunFolder

type Facts = dict[str, Any]

_RECENT_STEPS = 20


def inspect(path: str | Path, pack_tokens: int | None = None) -> Facts:
    """`kind` is `dataset` or `run`, or else `blend` or `experts`, whose `parts` are datasets or runs.

    A dataset's packs hold `pack_tokens`, by default those of its longest sample.
    """
    if runs := started_runs(folder := Path(path).expanduser()):
        if pack_tokens:
            raise UserError(f"{path} is a run, and --pack-tokens is for datasets; leave it out")
        facts = list(map(_run, runs))
        return {"kind": "experts", "path": str(path), "parts": facts} if holds_experts(folder) else facts[0]
    blend = Blend.open(path)
    if not names_metadataset(str(path)):
        return _dataset(blend.reference, pack_tokens)
    total = sum(weight for _, weight in blend.train)
    members = [_dataset(samples.dataset, pack_tokens) | {"share": weight / total} for samples, weight in blend.train]
    return {"kind": "blend", "path": str(path), "parts": members}


def _dataset(dataset: PreparedDataset, pack_tokens: int | None) -> Facts:
    manifest, encoders = dataset.manifest, dataset.manifest.encoders
    rows = np.concatenate([index.rows for index in dataset.indexes.values()])
    shapes = rows["shape"][:, 1:].astype(np.int64)  # [samples, 3]: T, H, W
    tokens = token_counts(shapes)
    pack_tokens = pack_tokens or int(tokens.max())
    if pack_tokens < tokens.max():
        raise UserError(f"{dataset.location} has a sample of {tokens.max()} tokens; raise --pack-tokens to that")
    train_tokens = tokens[: manifest.counts.train]
    packs = count_packs(train_tokens, pack_tokens)
    return {
        "kind": "dataset",
        "path": dataset.location,
        **manifest.model_dump(mode="json", include={"format_version", "source", "encoders", "settings"}),
        "samples": len(rows),
        "train": manifest.counts.train,
        "val": manifest.counts.val,
        "images": int((shapes[:, 0] == 1).sum()),
        "clips": int((shapes[:, 0] > 1).sum()),
        "shards": sum(len(index.shards) for index in dataset.indexes.values()),
        "bytes": int(rows["size"].sum()),
        "sizes": [
            {
                "frames": (time - 1) * encoders.time_stride + 1,
                "height": height * encoders.space_stride,
                "width": width * encoders.space_stride,
                "tokens": token_count((time, height, width)),
                "samples": count,
            }
            for (time, height, width), count in Counter(zip(*shapes.T.tolist(), strict=True)).most_common()
        ],
        "tokens": _spread(tokens),
        "text_tokens": _spread(rows["text_tokens"]),
        "captions": int(rows["captions"].sum()),
        "cut_captions": manifest.counts.cut_captions,
        "pack_tokens": pack_tokens,
        "packs": packs,
        "pack_fill": int(train_tokens.sum()) / (packs * pack_tokens),
        "skipped": _skipped(dataset),
    }


def _spread(values: NDArray[np.integer]) -> dict[str, int]:
    return {"min": int(values.min()), "median": int(np.median(values)), "max": int(values.max())}


def _skipped(dataset: PreparedDataset) -> list[dict[str, str]]:
    try:
        return [vars(item) for item in parse_skipped(dataset.read(SKIPPED))]
    except (ValueError, TypeError):
        raise UserError(f"{dataset.location}/{SKIPPED} is damaged; copy it again, or empty it") from None


def _run(run: RunFolder) -> Facts:
    record, steps = run.record(), run.lines()
    if not isinstance(train_iters := run.settings().get("train.train_iters"), int):
        raise UserError(f"{run.config_file} has lost train.train_iters; resume the run to write it again")
    step = steps[-1]["step"] if steps else 0
    step_time = median(line["step_time_s"] for line in steps[-_RECENT_STEPS:]) if steps else None
    return {
        "kind": "run",
        "path": str(run.path),
        **record.model_dump(mode="json", include={"engine", "architecture", "objective", "lora", "ema", "data"}),
        "step": step,
        "train_iters": train_iters,
        "samples_seen": sum(line["samples"] for line in steps),
        "step_time_s": step_time,
        "remaining_s": step_time and step_time * max(0, train_iters - step),
        "last_step": steps[-1] if steps else None,
        "validation": run.lines(VALIDATION),
        "checkpoints": [
            {"step": checkpoint.step, "path": str(checkpoint.path), "bytes": _folder_bytes(checkpoint.path)}
            for checkpoint in run.checkpoints()
        ],
    }


def _folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
