"""Megatron-Core's parallel linears, in the form that the model's parallel plan asks for."""

from functools import partial

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from dfm.megatron import transformer_engine
from dfm.models.plan import MakeLinear


class ColumnLinear(ColumnParallelLinear):
    """Communicates in neither pass: the model gathers once for all the column linears that share an input."""

    def __init__(self, config: TransformerConfig, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, config=config, init_method=None, disable_grad_reduce=True)
        self.sequence_parallel = False

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


class RowLinear(RowParallelLinear):
    def __init__(self, config: TransformerConfig, inputs: int, outputs: int) -> None:
        super().__init__(
            inputs, outputs, config=config, init_method=None, bias=True, input_is_parallel=True, skip_bias_add=False
        )

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


def linear_maker(config: TransformerConfig) -> MakeLinear | None:
    if transformer_engine.is_wanted(config):
        return partial(transformer_engine.linear, config)
    if config.tensor_model_parallel_size == 1:
        return None  # with nothing to split, the model's own linear is faster: it adds its bias within the matmul
    return lambda kind, *sizes: (ColumnLinear if kind == "column" else RowLinear)(config, *sizes)
