"""The parallel plan: one table of which weights split on which axis. It also says which linears get adapters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from dfm.errors import UserError
from dfm.ops.parallel import Parallel

type LinearKind = Literal["column", "row"]
type MakeLinear = Callable[[LinearKind, int, int], nn.Module]

_AXES = {
    "column": {"weight": 0, "bias": 0, "lora_B.weight": 0},
    "row": {"weight": 1, "lora_A.weight": 1},
    "gain": {"weight": 0},
}


@dataclass(frozen=True)
class ParallelPlan:
    modules: dict[str, LinearKind | Literal["gain"]]
    """By their path within a block: linears split by output or by input, and norm gains that span all heads."""

    def linear_kind(self, path: str) -> LinearKind | None:
        kind = self.modules.get(_within_block(path))
        return None if kind == "gain" else kind

    def split_axis(self, parameter: str) -> int | None:
        name = _within_block(parameter)
        for path, kind in self.modules.items():
            if name.startswith(f"{path}."):
                return _AXES[kind].get(name.removeprefix(f"{path}."))
        return None


def _within_block(name: str) -> str:
    return name.split(".", 2)[-1] if name.startswith("blocks.") else ""


def own_widths(kind: LinearKind, inputs: int, outputs: int, ranks: int, fp8_multiple: int = 1) -> tuple[int, int]:
    """A linear's input and output widths on each tensor-parallel rank."""
    widths = (inputs, outputs // ranks) if kind == "column" else (inputs // ranks, outputs)
    if any(width % fp8_multiple for width in widths):
        raise UserError(
            f"model.fp8 needs widths that are multiples of {fp8_multiple} on each tensor-parallel rank, "
            f"and one linear is {widths[0]} x {widths[1]}; change the widths, or unset model.fp8"
        )
    return widths


class SplitLinear(nn.Linear):
    """A planned linear for engines that bring none of their own."""

    def __init__(self, parallel: Parallel, kind: LinearKind, in_features: int, out_features: int) -> None:
        super().__init__(*own_widths(kind, in_features, out_features, parallel.tp_size))
        self.parallel, self.kind = parallel, kind

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "column" or self.parallel.tp_size == 1:
            return F.linear(x, self.weight, self.bias)
        return self.parallel.fan_in(F.linear(x, self.weight)) + self.bias
