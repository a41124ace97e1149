"""What every packed model shares: Diffusers' module tree, run as embed -> blocks -> head over any pipeline stages."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import groupby
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from dfm.models.architecture import Architecture
from dfm.models.layout import Inputs, Layout
from dfm.models.plan import ParallelPlan
from dfm.ops.attention import replaying_attention
from dfm.ops.fusion import Ops
from dfm.ops.parallel import Parallel
from dfm.ops.rebuild import rebuilding

type Region = tuple[slice, ...]
type Recompute = Literal["selective", "full"]


class Stream(NamedTuple):
    """What flows through the blocks."""

    x: Tensor  # [own tokens, width]
    context: Tensor  # [text rows + image rows, width]
    time: Tensor  # [modulation rows, any, width] in fp32


def adopt(module: nn.Module, stock: nn.Module) -> None:
    """Take over a Diffusers module's parameters and children, under the same names."""
    for name, member in (*stock.named_parameters(recurse=False), *stock.named_children()):
        setattr(module, name, member)


class PackedBlock(nn.Module, ABC):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        adopt(self, stock)
        self.recompute: Recompute | None = None

    @abstractmethod
    def compute(self, x: Tensor, context: Tensor, time: Tensor, layout: Layout) -> Tensor: ...

    def forward(self, x: Tensor, context: Tensor, time: Tensor, layout: Layout) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            contexts = replaying_attention if self.recompute == "selective" else noop_context_fn
            options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False, "context_fn": contexts}
            return checkpoint(self.compute, x, context, time, layout, **options)
        with rebuilding() if layout.ops.fused else nullcontext():
            return self.compute(x, context, time, layout)


class PackedModel(nn.Module, ABC):
    plan: ClassVar[ParallelPlan]
    head_members: ClassVar[tuple[str, ...]]
    """The last pipeline stage holds these. The first holds all else that is outside the blocks."""
    padded_text: ClassVar[int] = 0
    """The length to which the model pads captions with zeros that it attends to."""

    def __init__(self, architecture: Architecture, stock: nn.Module, blocks: Iterable[PackedBlock], eps: float) -> None:
        super().__init__()
        adopt(self, stock)
        self.blocks = nn.ModuleDict({str(layer): block for layer, block in enumerate(blocks)})
        self.architecture, self.eps = architecture, eps
        self.parallel, self.ops, self.dtype = Parallel(), Ops(), torch.float32
        self.is_first_stage = self.is_last_stage = True
        self.full_shapes: dict[str, torch.Size] = {}

    @abstractmethod
    def embed(self, inputs: Inputs, layout: Layout) -> Stream: ...

    @abstractmethod
    def head(self, x: Tensor, time: Tensor, layout: Layout) -> Tensor: ...

    @abstractmethod
    def initial_moments(self, name: str, shape: torch.Size) -> tuple[float, float]:
        """The mean and deviation of a parameter when training from scratch."""

    def forward(self, inputs: Inputs, carried: Tensor | None = None) -> Tensor:
        """This rank's tokens of the prediction or, on an earlier pipeline stage, the next stage's `carried`."""
        layout, route = self._layout(inputs), inputs.route
        x, context, time = self.embed(inputs, layout) if carried is None else self._receive(carried, layout)
        shared_context = self.parallel.share(context)

        def through(layers: Iterable[str], x: Tensor, layout: Layout) -> Tensor:
            for layer in layers:
                x = self.blocks[layer](x, shared_context, time, layout)
            return x

        # Routed tokens pass unchanged, so each pipeline stage can route them around its own part of the middle.
        for is_middle, layers in groupby(self.blocks, lambda layer: route is not None and int(layer) in route.layers):
            if route and is_middle:
                kept = through(layers, route.enter(x, self.parallel), self._layout(inputs.thinned(route)))
                x = route.leave(kept, x, self.parallel, len(inputs.pack.tokens))
            else:
                x = through(layers, x, layout)
        if self.is_last_stage:
            return self.head(x, time, layout)
        return torch.cat([part.float().flatten() for part in (x, context, time)])

    def _layout(self, inputs: Inputs) -> Layout:
        return Layout(inputs, self.parallel, self.ops, self.architecture.head_size, self.eps, self.padded_text)

    def _receive(self, carried: Tensor, layout: Layout) -> Stream:
        rows = carried.view(-1, self.architecture.hidden_size)
        tokens = len(layout.owners)
        x, context, time = rows.tensor_split([tokens, tokens + sum(layout.context_lengths)])
        return Stream(x.to(self.dtype), context.to(self.dtype), time.unflatten(0, (layout.rows, -1)))

    def recompute_first(self, full: int, selective: int) -> None:
        """Run this stage's first `full` blocks again in the backward pass, and the next ones but for attention."""
        for place, block in enumerate(self.blocks.values()):
            assert isinstance(block, PackedBlock)
            block.recompute = "full" if place < full else "selective" if place < full + selective else None

    def split_axis(self, name: str) -> int | None:
        return self.plan.split_axis(name)

    def region(self, name: str) -> Region:
        """The part of a parameter that this tensor-parallel rank holds."""
        region = [slice(0, extent) for extent in self.full_shapes[name]]
        if (axis := self.split_axis(name)) is not None:
            length, rank = region[axis].stop // self.parallel.tp_size, self.parallel.tp_rank
            region[axis] = slice(rank * length, (rank + 1) * length)
        return tuple(region)
