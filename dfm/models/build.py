"""Build one rank's part of a model on the meta device. Parallelism is applied here, from outside the model."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from dfm.models.architecture import Architecture
from dfm.models.lora import Adapter, is_adapter
from dfm.models.packed import PackedModel, Region
from dfm.models.plan import MakeLinear, SplitLinear
from dfm.ops.fusion import Ops
from dfm.ops.parallel import Parallel


class Weights(Protocol):
    def read(self, name: str, region: Region = ()) -> Tensor:
        """A region of a parameter, by default all of it, in fp32 on the CPU."""


def stage_layers(layers: int, stage: int, stages: int) -> range:
    return range(stage * layers // stages, (stage + 1) * layers // stages)


def build_model(
    architecture: Architecture,
    *,
    parallel: Parallel = Parallel(),  # noqa: B008 (immutable)
    ops: Ops = Ops(),  # noqa: B008 (immutable)
    dtype: torch.dtype = torch.float32,
    lora: tuple[int, float] | None = None,
    stage: int = 0,
    stages: int = 1,
    make_linear: MakeLinear | None = None,
) -> PackedModel:
    """The model computes in `dtype`, and the caller must give it such weights. `lora` is a rank and an alpha."""
    with torch.device("meta"):
        model = architecture.packed_model()
        model.parallel, model.ops, model.dtype = parallel, ops, dtype
        _keep_stage(model, stage, stages)
        model.full_shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        _replace_linears(model, make_linear or partial(SplitLinear, parallel), lora)
        _split_the_rest(model)
    if lora:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(is_adapter(name))
    return model


def load_weights(model: PackedModel, weights: Weights, device: torch.device) -> PackedModel:
    """Give a built model its weights, for use outside an engine."""
    state = {name: weights.read(name, model.region(name)).to(device, model.dtype) for name in model.full_shapes}
    model.load_state_dict(state, assign=True)
    return model


def _keep_stage(model: PackedModel, stage: int, stages: int) -> None:
    model.is_first_stage, model.is_last_stage = stage == 0, stage == stages - 1
    layers = stage_layers(len(model.blocks), stage, stages)
    model.blocks = nn.ModuleDict({str(layer): model.blocks[str(layer)] for layer in layers})
    for name, _ in [*model.named_children(), *model.named_parameters(recurse=False)]:
        if name != "blocks" and not (model.is_last_stage if name in model.head_members else model.is_first_stage):
            delattr(model, name)


def _replace_linears(model: PackedModel, make_linear: MakeLinear, lora: tuple[int, float] | None) -> None:
    for path, stock in list(model.named_modules()):
        if kind := model.plan.linear_kind(path):
            assert isinstance(stock, nn.Linear)
            inputs, outputs = stock.in_features, stock.out_features
            linear = make_linear(kind, inputs, outputs)
            model.set_submodule(path, linear)
            if lora:
                rank, alpha = lora
                Adapter(kind, alpha / rank, model.parallel).attach(linear, inputs, outputs, rank)
                model.full_shapes[f"{path}.lora_A.weight"] = torch.Size([rank, inputs])
                model.full_shapes[f"{path}.lora_B.weight"] = torch.Size([outputs, rank])


def _split_the_rest(model: PackedModel) -> None:
    """The linears came split. Norm gains and adapters still have their full shapes."""
    for name, parameter in list(model.named_parameters()):
        shape = tuple(part.stop - part.start for part in model.region(name))
        if parameter.shape != shape:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, nn.Parameter(torch.empty(shape)))
