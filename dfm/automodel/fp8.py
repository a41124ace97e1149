"""The planned linears with FP8 matmuls from torchao, each operand scaled as a whole by its present maximum."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torchao.float8 import CastConfig, Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

from dfm.errors import UserError
from dfm.models.plan import LinearKind, MakeLinear, own_widths
from dfm.ops.fusion import compile_once
from dfm.ops.parallel import Parallel

ALIGNMENT = 16
"""FP8 matmuls take only sizes that are multiples of this."""

_GRADIENT_TYPES = {"hybrid": torch.float8_e5m2, "e4m3": torch.float8_e4m3fn}


class Fp8Linear(Float8Linear):
    def __init__(
        self, parallel: Parallel, config: Float8LinearConfig, kind: LinearKind, in_features: int, out_features: int
    ) -> None:
        super().__init__(*own_widths(kind, in_features, out_features, parallel.tp_size, ALIGNMENT), config=config)
        self.parallel, self.kind = parallel, kind

    def forward(self, x: Tensor) -> Tensor:
        linear = _linear if self.config.emulate else _compiled_linear()
        if self.kind == "column" or self.parallel.tp_size == 1:
            return linear(x, self.weight, self.bias, self.linear_mm_config, self.config)
        return self.parallel.fan_in(linear(x, self.weight, None, self.linear_mm_config, self.config)) + self.bias


def fp8_linears(fp8: Literal["hybrid", "e4m3"], parallel: Parallel, device: torch.device) -> MakeLinear:
    """A CPU emulates the FP8 matmuls: the same rounding, and no gain in speed."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(f"{torch.cuda.get_device_name(device)} has no FP8 matmuls: unset model.fp8")
    config = Float8LinearConfig(
        cast_config_grad_output=CastConfig(target_dtype=_GRADIENT_TYPES[fp8]),
        pad_inner_dim=True,  # the weight gradient's inner size is the number of tokens
        emulate=device.type == "cpu",
    )
    return functools.partial(Fp8Linear, parallel, config)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *configs: Any) -> Tensor:
    product = matmul_with_hp_or_float8_args.apply(x, weight.t(), *configs)
    return product if bias is None else product + bias


@functools.cache
def _compiled_linear() -> Callable[..., Tensor]:
    """Unfused, finding the scales and casting take longer than FP8 saves."""
    return compile_once(_linear, varying=1)
