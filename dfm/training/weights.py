"""Every source of weights. Each reads any region of any parameter, so no rank needs a whole copy of the model."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import product
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dfm.encoders.sources import Component
from dfm.errors import UserError
from dfm.models.build import Weights, build_model
from dfm.models.lora import initial_adapter_moments, is_adapter
from dfm.models.packed import Region
from dfm.seeds import generator
from dfm.training.run_folder import RunFolder, RunRecord
from dfm.training.stored_weights import StoredWeights

_TILE = 1024


class SeededWeights:
    """Uniform draws with the model's initial moments. Each tile has its own key, so any split gives the same values."""

    def __init__(self, record: RunRecord) -> None:
        self.model, self.seed = build_model(record.architecture, lora=record.lora), record.seed

    def read(self, name: str, region: Region = ()) -> Tensor:
        shape = self.model.full_shapes[name]
        region = region or self.model.region(name)
        mean, deviation = (initial_adapter_moments if is_adapter(name) else self.model.initial_moments)(name, shape)
        values = torch.full([part.stop - part.start for part in region], mean, dtype=torch.float32, device="cpu")
        if not deviation:
            return values
        reach = deviation * math.sqrt(3)

        def draw(corner: tuple[int, ...]) -> None:
            tile = values.new_empty([min(_TILE, extent - start) for start, extent in zip(corner, shape, strict=True)])
            tile.uniform_(mean - reach, mean + reach, generator=generator(self.seed, "weights", name, *corner))
            axes = list(zip(corner, region, strict=True))
            in_values = tuple(slice(max(start - part.start, 0), start + _TILE - part.start) for start, part in axes)
            in_tile = tuple(slice(max(part.start - start, 0), part.stop - start) for start, part in axes)
            values.numpy()[in_values] = tile.numpy()[in_tile]  # torch's copy would start a team of threads in each

        corners = product(*(range(part.start - part.start % _TILE, part.stop, _TILE) for part in region))
        with ThreadPoolExecutor() as pool:  # a generator is serial, and 14B parameters would take it minutes
            list(pool.map(draw, corners))
        return values


class FileWeights:
    def __init__(self, files: list[Path]) -> None:
        self.files: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self.files |= dict.fromkeys(tensors.keys(), file)
            except SafetensorError as error:
                raise UserError(f"{file} is not a whole safetensors file ({error}); download it again") from None
        self.folder = files[0].parent

    def read(self, name: str, region: Region = ()) -> Tensor:
        if name not in self.files:
            raise UserError(f"{self.folder} lacks the parameter {name}; download the model again")
        with safe_open(self.files[name], "pt") as tensors:
            return tensors.get_slice(name)[region or ...].to(torch.float32, copy=True)


class InitialWeights:
    """A run's base beside its new adapters. The base is opened when read: a resumed run may no longer need it."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record

    @cached_property
    def base(self) -> Weights:
        return base_weights(self.record)

    @cached_property
    def adapters(self) -> Weights:
        return SeededWeights(self.record)

    def read(self, name: str, region: Region = ()) -> Tensor:
        return (self.adapters if is_adapter(name) else self.base).read(name, region)


class MergedWeights:
    """A frozen model with its adapters folded in."""

    def __init__(self, record: RunRecord, adapters: Weights) -> None:
        assert record.lora
        rank, alpha = record.lora
        self.base, self.adapters, self.scale = base_weights(record), adapters, alpha / rank
        self.names = build_model(record.architecture, lora=record.lora).full_shapes.keys()

    def read(self, name: str, region: Region = ()) -> Tensor:
        weight, linear = self.base.read(name, region), name.removesuffix(".weight")
        if f"{linear}.lora_A.weight" not in self.names:
            return weight
        rows, columns = region or (slice(None), slice(None))
        down, up = (self.adapters.read(f"{linear}.{factor}.weight") for factor in ("lora_A", "lora_B"))
        return weight.addmm_(up[rows], down[:, columns], alpha=self.scale)


def base_weights(record: RunRecord) -> Weights:
    """The model that a run started from."""
    origin = record.origin
    if origin.run:
        if RunFolder(origin.run).checkpoint(origin.step).record.stamp != origin.stamp:
            raise UserError(f"step {origin.step} of {origin.run} is not the one that this run started from; restore it")
        return run_weights(RunFolder(origin.run), origin.step)
    if origin.pipeline:
        return FileWeights(Component.find(origin.pipeline, origin.component).weights())
    return SeededWeights(record)


def trained_weights(run: RunFolder, step: int | None = None, ema: bool = False) -> Weights:
    """What a checkpoint holds: the whole model, or a LoRA run's adapters."""
    checkpoint = run.checkpoint(step)
    return StoredWeights(checkpoint.path, checkpoint.location(ema))


def run_weights(run: RunFolder, step: int | None = None, ema: bool = False) -> Weights:
    """The whole model at a checkpoint, with any adapters merged."""
    record, trained = run.record(), trained_weights(run, step, ema)
    return MergedWeights(record, trained) if record.lora else trained
