"""Transformer Engine's linears through the same plan, for FP8 and to overlap the row linears' communication."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import HAVE_TE, TELinear, TERowParallelLinear
from megatron.core.fp8_utils import get_fp8_align_size, get_fp8_context
from megatron.core.tensor_parallel import reduce_scatter_to_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from dfm.errors import UserError
from dfm.models.plan import LinearKind, own_widths

TOKEN_MULTIPLE = 128
"""Every FP8 recipe, and the overlap's buffers, take a rank's tokens in multiples of this."""


def is_wanted(config: TransformerConfig) -> bool:
    return bool(config.fp8 or config.tp_comm_overlap)


@contextmanager
def readied(config: TransformerConfig) -> Iterator[None]:
    if is_wanted(config) and not (HAVE_TE and torch.cuda.is_available()):
        key = "model.fp8" if config.fp8 else "model.tp_comm_overlap"
        raise UserError(
            f"{key} needs a GPU and Transformer Engine; install transformer-engine[pytorch], or remove the key"
        )
    yield
    if config.tp_comm_overlap:  # Bridge makes the buffers, and could not make them again for another run
        import_module("transformer_engine.pytorch").destroy_ub()


def with_padding(linear: Callable[[Tensor], Tensor], x: Tensor, ranks: int = 1, length: int | None = None) -> Tensor:
    """Call a linear that scatters its rows over `ranks`, with each rank's rows filled up to `length` with zeros."""
    rows = len(x) // ranks
    length = length or math.ceil(rows / TOKEN_MULTIPLE) * TOKEN_MULTIPLE
    if length > rows:
        x = F.pad(x.unflatten(0, (ranks, rows)), (0, 0, 0, length - rows)).flatten(0, 1)
    return linear(x)[:rows]


class LocalLinear(TELinear):
    """Communicates in neither pass."""

    def __init__(self, config: TransformerConfig, inputs: int, outputs: int) -> None:
        options = {"bias": True, "skip_bias_add": False, "skip_weight_param_allocation": False}
        super().__init__(inputs, outputs, parallel_mode="duplicated", config=config, init_method=None, **options)

    def forward(self, x: Tensor) -> Tensor:
        with get_fp8_context(self.config):  # entered here, so that it also holds when a block is recomputed
            return with_padding(lambda x: TELinear.forward(self, x)[0], x)


class RowLinear(TERowParallelLinear):
    def __init__(self, config: TransformerConfig, inputs: int, outputs: int) -> None:
        options = {"bias": True, "skip_bias_add": False, "input_is_parallel": True, "is_expert": False}
        # All row linears put out the model's width, so one pair of buffers serves them all.
        super().__init__(inputs, outputs, config=config, init_method=None, tp_comm_buffer_name="proj", **options)

    def forward(self, x: Tensor) -> Tensor:
        config, length = self.config, None
        ranks = config.tensor_model_parallel_size if config.sequence_parallel else 1
        if config.tp_comm_overlap:  # its buffers have one size, that of a full pack
            length = config.seq_length // config.context_parallel_size // ranks
            if len(x) > ranks * length:  # a sample video can be longer
                return reduce_scatter_to_sequence_parallel_region(F.linear(x, self.weight)) + self.bias
        with get_fp8_context(config):
            return with_padding(lambda x: TERowParallelLinear.forward(self, x)[0], x, ranks, length)


def linear(config: TransformerConfig, kind: LinearKind, inputs: int, outputs: int) -> nn.Module:
    ranks = config.tensor_model_parallel_size
    widths = own_widths(kind, inputs, outputs, ranks, get_fp8_align_size(config.fp8_recipe) if config.fp8 else 1)
    return RowLinear(config, inputs, outputs) if kind == "row" and ranks > 1 else LocalLinear(config, *widths)
