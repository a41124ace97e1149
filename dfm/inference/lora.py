"""LoRA files: ours out, in Diffusers' form and ComfyUI's, and anyone's in."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from dfm.errors import UserError
from dfm.inference import wan
from dfm.models.architecture import Architecture
from dfm.models.build import Weights, build_model
from dfm.models.packed import Region
from dfm.training.experts import EXPERTS
from dfm.training.run_folder import RunRecord

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
COMFY_FILE = "comfyui_lora.safetensors"
_ADAPTER = "loaded"


def save_lora(record: RunRecord, adapters: Weights, folder: Path, dtype: torch.dtype) -> None:
    assert record.lora
    rank, alpha = record.lora
    names = build_model(record.architecture, lora=record.lora).full_shapes
    linears = [name.removesuffix(".lora_A.weight") for name in names if name.endswith(".lora_A.weight")]
    for_diffusers, for_comfy = {}, {}
    for linear in linears:
        for factor, role in (("lora_A", "lora_down"), ("lora_B", "lora_up")):
            tensor = adapters.read(f"{linear}.{factor}.weight").to(dtype)
            for_diffusers[f"transformer.{linear}.{factor}.weight"] = tensor
            for_comfy[f"{wan.comfy_name(linear)}.{role}.weight"] = tensor
        for_comfy[f"{wan.comfy_name(linear)}.alpha"] = torch.tensor(float(alpha))
    # Without these settings Diffusers would take alpha to be the rank.
    settings = {"transformer.r": rank, "transformer.lora_alpha": alpha, "transformer.target_modules": linears}
    folder.mkdir(exist_ok=True)
    save_file(for_diffusers, folder / DIFFUSERS_FILE, {"format": "pt", "lora_adapter_metadata": json.dumps(settings)})
    if record.architecture.family == "wan":  # ComfyUI knows no other of our models
        save_file(for_comfy, folder / COMFY_FILE, {"format": "pt"})


def find_loras(source: str | Path, components: Collection[str]) -> dict[str, str]:
    """A file or hub id for each expert that `source` has a LoRA for. A lone one is the first's, as in Diffusers."""
    folder = Path(source).expanduser()
    own = {component: folder / name for name, component in EXPERTS.items() if (folder / name).is_dir()}
    if own and len(components) == 1:
        raise UserError(f"{source} is a LoRA for two experts, and the model has one; use the model it was trained on")
    return {component: find_lora(path) for component, path in own.items()} or {
        next(iter(components)): find_lora(source)
    }


def find_lora(source: str | Path) -> str:
    path, name = Path(source).expanduser(), str(source)
    if path.is_dir():
        files = [*path.glob(DIFFUSERS_FILE)] or [*path.glob("*.safetensors")]
        if len(files) != 1:
            raise UserError(
                f"{source} holds {len(files)} .safetensors files; name the LoRA's, or the output of `dfm export`"
            )
        return str(files[0])
    if path.is_file():
        return str(path)
    if name.count("/") != 1 or name.startswith((".", "/", "~")) or name.endswith(".safetensors"):
        raise UserError(f"the LoRA {source} does not exist; give a .safetensors file, its folder or a hub id")
    return name


def load_lora(source: str, architecture: Architecture) -> dict[str, Any]:
    """PEFT's layers by the path of their linear, as Diffusers' loader sets them up. The model's weights stay unread."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    with torch.device("meta"):
        stock = architecture.stock_model()
    # PEFT puts an adapter on its linear's device, so the linears get CPU weights that take no memory.
    stock.load_state_dict(
        {name: torch.zeros(()).expand(it.shape) for name, it in stock.state_dict().items()}, assign=True
    )
    try:
        tensors, settings = wan.read_lora(source)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"{source} is not a LoRA that Diffusers reads ({_gist(error)}); check the file") from None
    misfit = f"{source} is not a LoRA for this model ({{}}); use the model it was trained on"
    try:
        stock.load_lora_adapter(tensors, metadata=settings, adapter_name=_ADAPTER, low_cpu_mem_usage=True)
    except (ValueError, RuntimeError, IndexError, TypeError) as error:
        raise UserError(misfit.format(_gist(error))) from None
    layers = {path: module for path, module in stock.named_modules() if isinstance(module, BaseTunerLayer)}
    # Diffusers only warns of these, and would go on with part of the LoRA or none of it.
    used = tuple(f"transformer.{path}.lo" for path in layers)
    strays = [name for name in tensors if not name.startswith(used) or "magnitude" in name]
    strays += [name for name, parameter in stock.named_parameters() if parameter.is_meta]
    if strays or not layers:
        raise UserError(misfit.format(f"{strays[0]} has no counterpart" if strays else "it is empty"))
    return {path: layer.float() for path, layer in layers.items()}


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


@dataclass(frozen=True)
class WithLora:
    """Weights with a LoRA folded in as they are read, so that it costs nothing at each step."""

    base: Weights
    layers: dict[str, Any]
    scale: float

    @torch.no_grad()
    def read(self, name: str, region: Region = ()) -> Tensor:
        value, (path, _, kind) = self.base.read(name, region), name.rpartition(".")
        if (layer := self.layers.get(path)) is None:
            return value
        if kind == "weight":
            return value.add_(layer.get_delta_weight(_ADAPTER)[region], alpha=self.scale)
        up: nn.Linear | None = layer.lora_B[_ADAPTER] if hasattr(layer, "lora_B") else None
        if up is None or up.bias is None:
            return value
        return value.add_(up.bias[region], alpha=self.scale * layer.scaling[_ADAPTER])
