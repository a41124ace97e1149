"""`dfm export` as a function."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file

from dfm import encoders
from dfm.diffusion.samplers import build_scheduler
from dfm.encoders.sources import MODEL_INDEX, NOTES
from dfm.errors import UserError
from dfm.inference import wan
from dfm.inference.lora import save_lora
from dfm.inference.source import Model, Notes, open_model
from dfm.models.architecture import Architecture
from dfm.models.build import Weights
from dfm.training.experts import expert_name, runs_in
from dfm.training.weights import trained_weights

SHARD_BYTES = 2**30
"""An export holds one shard in memory at a time."""

_DRAFT = ".unfinished-export"
_NEEDS_SPARSE = (
    "These weights need sparse attention at density {:g}, which `dfm generate` gives them and stock Diffusers does "
    "not. For Diffusers, close the run with model.attention_dense_iters."
)


def export(
    run: str | Path,
    out: str | Path,
    *,
    step: int | None = None,
    ema: bool = False,
    merge: bool = False,
    precision: Literal["fp32", "bf16"] = "fp32",
    vae: str | Path | None = None,
    text_encoder: str | Path | None = None,
) -> Path:
    """Write a checkpoint, by default the latest, into a new folder as a Diffusers pipeline, and return the folder.

    A LoRA run gives its adapter instead, unless `merge` folds that into the pipeline's weights. `vae` and
    `text_encoder` find encoders that have moved.
    """
    run, out = Path(run).expanduser(), Path(out).expanduser()
    if not (runs := runs_in(run)):
        raise UserError(f"{run} is not a run folder; give the checkpoint.save of a run")
    records = [part.record() for part in runs]
    if merge and not any(record.lora for record in records):
        raise UserError(f"{run} trained no LoRA, so there is nothing to merge; leave out --merge")
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    with _new_folder(out) as draft:
        if merge or not all(record.lora for record in records):
            _save_pipeline(model := open_model(run, step, ema, vae, text_encoder), draft, dtype)
            if model.sparse_attention:
                print(_NEEDS_SPARSE.format(min(model.sparse_attention.values())), file=sys.stderr)
        elif vae or text_encoder:
            raise UserError("an adapter holds no encoders; leave out --vae and --text-encoder, or add --merge")
        elif any(part.checkpoint(step).record.attention_density < 1 for part in runs):
            raise UserError("this adapter needs sparse attention, which its file cannot say; add --merge")
        else:
            for part, record in zip(runs, records, strict=True):
                folder = draft / expert_name(record.origin.component) if record.origin.boundary else draft
                save_lora(record, trained_weights(part, step, ema), folder, dtype)
    return out


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A draft whose files appear in `out` once all are written. An earlier export may be the last copy of a model."""
    existed, draft = out.exists(), out / _DRAFT
    if existed and (not out.is_dir() or any(entry != draft for entry in out.iterdir())):
        raise UserError(
            f"{out} already exists, and an export overwrites nothing; name a new folder, or delete that one"
        )
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        for file in draft.rglob("*.safetensors"):  # safetensors makes files that only their owner can read
            with suppress(OSError):  # some mounts have no modes
                file.chmod(draft.stat().st_mode & 0o666)
        for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == MODEL_INDEX):
            entry.rename(out / entry.name)
    except (OSError, SafetensorError) as error:
        raise UserError(f"the export to {out} failed ({error}); check the path and the free space") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if not existed and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def _save_pipeline(model: Model, folder: Path, dtype: torch.dtype) -> None:
    # Diffusers has a pipeline class only for Wan. Other models' components are loaded one by one.
    index = wan.pipeline_entries(model.architecture, model.boundary) if model.architecture.family == "wan" else {}
    index |= encoders.save_components(model.encoders, folder)
    for component, weights in model.experts.items():
        index[component] = save_transformer(model.architecture, weights(), folder / component, dtype)
    scheduler = build_scheduler(model.scheduler)
    scheduler.save_config(folder / "scheduler")
    index |= {"scheduler": _index_entry(scheduler), "_diffusers_version": version("diffusers")}
    notes = Notes(
        size=model.size,
        fps=model.encoders.fps,
        sparse_attention=model.sparse_attention,
        empty_caption_is_zeros=model.empty_caption_is_zeros,
    )
    (folder / NOTES).write_text(notes.model_dump_json(indent=2))
    (folder / MODEL_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))


def _index_entry(component: object) -> list[str]:
    module = type(component).__module__
    return ["diffusers" if module.startswith("diffusers.") else module, type(component).__name__]


def save_transformer(architecture: Architecture, weights: Weights, folder: Path, dtype: torch.dtype) -> list[str]:
    """Write what the stock model's `save_pretrained` would, without ever holding the model. Gives its index entry."""
    with torch.device("meta"):
        stock = architecture.stock_model()
    stock.save_config(folder)
    plan = split_state_dict_into_shards_factory(
        stock.state_dict(),
        get_storage_size=lambda tensor: tensor.numel() * dtype.itemsize,
        filename_pattern="diffusion_pytorch_model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in plan.filename_to_tensors.items():
        save_file({name: weights.read(name).to(dtype) for name in names}, folder / file, {"format": "pt"})
    if plan.is_sharded:
        index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
        (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return _index_entry(stock)
