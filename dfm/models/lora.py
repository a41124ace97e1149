"""Low-rank adapters on the planned linears, whichever engine made those. Names follow PEFT's and Diffusers'."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dfm.models.plan import LinearKind
from dfm.ops.parallel import Parallel


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def initial_adapter_moments(name: str, shape: torch.Size) -> tuple[float, float]:
    """PEFT's start: B is zero, so the model is unchanged, and A is uniform within 1 / sqrt(inputs)."""
    return 0.0, (3 * shape[1]) ** -0.5 if ".lora_A." in name else 0.0


@dataclass(frozen=True)
class Adapter:
    """A forward hook that adds `scale * B A x` to a linear's output."""

    kind: LinearKind
    scale: float
    parallel: Parallel

    def attach(self, linear: nn.Module, in_features: int, out_features: int, rank: int) -> None:
        linear.lora_A = nn.Linear(in_features, rank, bias=False)
        linear.lora_B = nn.Linear(rank, out_features, bias=False)
        linear.register_forward_hook(self)

    def __call__(self, linear: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        down, up = (linear.get_parameter(f"{name}.weight") for name in ("lora_A", "lora_B"))
        if self.kind == "column":
            hidden = F.linear(arguments[0], self.parallel.share(down))
        else:
            hidden = self.parallel.fan_in(F.linear(arguments[0], down))
        return torch.addmm(output, hidden, up.T, alpha=self.scale)
