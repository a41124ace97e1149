"""How one pack is spread over tensor- and context-parallel ranks, and the differentiable collectives between them.

Context parallelism (CP) gives each rank a contiguous run of tokens. Sequence parallelism (SP) divides that run again
over the tensor-parallel (TP) ranks, outside the matmuls. Under SP each rank's gradient of an unsplit weight covers only
its own tokens, so engines sum those over TP; without SP they are already whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.distributed import ProcessGroup

type Collective = Callable[[Tensor, ProcessGroup], Tensor]


def _keep(x: Tensor, group: ProcessGroup) -> Tensor:
    return x.view_as(x)


def _sum(x: Tensor, group: ProcessGroup) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gather(x: Tensor, group: ProcessGroup) -> Tensor:
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous(), group=group)
    return whole


def _sum_scatter(x: Tensor, group: ProcessGroup) -> Tensor:
    part = x.new_empty(len(x) // group.size(), *x.shape[1:])
    dist.reduce_scatter_tensor(part, x.contiguous(), group=group)
    return part


class _Paired(torch.autograd.Function):
    """One collective in the forward pass and another in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, forward: Collective, backward: Collective) -> Tensor:
        ctx.group, ctx.collective = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.collective(grad, ctx.group), None, None, None


class _Exchange:
    """An all-to-all along the first axis, in two halves, so that compute can run between them in both passes."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.work: Any = None

    def start(self, x: Tensor, _: ProcessGroup) -> Tensor:
        received = torch.empty_like(x, memory_format=torch.contiguous_format)
        self.work = dist.all_to_all_single(received, x.contiguous(), group=self.group, async_op=True)
        return received

    def finish(self, received: Tensor, _: ProcessGroup) -> Tensor:
        self.work.wait()
        self.work = None
        return received.view_as(received)

    def __call__(self, x: Tensor) -> Callable[[], Tensor]:
        in_flight = _Paired.apply(x, self.group, self.start, self.finish)
        return lambda: _Paired.apply(in_flight, self.group, self.finish, self.start)


@dataclass(frozen=True)
class Parallel:
    """The process groups that share a pack. The default is a single device."""

    tp: ProcessGroup | None = None
    cp: ProcessGroup | None = None
    sequence_parallel: bool = False

    @property
    def tp_size(self) -> int:
        return self.tp.size() if self.tp else 1

    @property
    def tp_rank(self) -> int:
        return self.tp.rank() if self.tp else 0

    @property
    def cp_size(self) -> int:
        return self.cp.size() if self.cp else 1

    @property
    def sp_size(self) -> int:
        return self.tp_size if self.sequence_parallel else 1

    def padded(self, tokens: int) -> int:
        """The length at which every rank gets equally many tokens: fewer than CP x SP are added."""
        return tokens + -tokens % (self.cp_size * self.sp_size)

    def context_span(self, tokens: int) -> range:
        """The tokens that this rank's matmuls see."""
        length, rank = self.padded(tokens) // self.cp_size, self.cp.rank() if self.cp else 0
        return range(rank * length, (rank + 1) * length)

    def own_span(self, tokens: int) -> range:
        """The tokens that this rank holds between the matmuls, and predicts."""
        span = self.context_span(tokens)
        length, rank = len(span) // self.sp_size, self.tp_rank if self.sequence_parallel else 0
        return span[rank * length : (rank + 1) * length]

    def own_tokens(self, x: Tensor, fill: float = 0) -> Tensor:
        return take_span(x, self.own_span(len(x)), fill)

    def all_tokens(self, x: Tensor, tokens: int) -> Tensor:
        """The inverse of `own_tokens`, on every rank and without gradients."""
        if self.tp and self.sp_size > 1:
            x = _gather(x, self.tp)
        if self.cp and self.cp_size > 1:
            x = _gather(x, self.cp)
        return x[:tokens]

    def fan_out(self, x: Tensor) -> Tensor:
        """Ready activations for any number of column linears."""
        return self._over_tp(x, _gather, _sum_scatter) if self.sequence_parallel else self.share(x)

    def fan_in(self, x: Tensor) -> Tensor:
        """Add up the partial outputs of a row linear."""
        return self._over_tp(x, _sum_scatter, _gather) if self.sequence_parallel else self._over_tp(x, _sum, _keep)

    def share(self, x: Tensor) -> Tensor:
        """Mark a tensor that every TP rank holds whole and applies to its own heads."""
        return x if self.sequence_parallel else self._over_tp(x, _keep, _sum)

    def sum_over_heads(self, x: Tensor) -> Tensor:
        """Total a statistic that each TP rank has for its own heads, and then applies to them."""
        return self._over_tp(x, _sum, _sum)

    def start_to_heads(self, x: Tensor) -> Callable[[], Tensor]:
        """Begin to trade [own tokens, heads, D] for [all tokens, heads / CP, D]. Call the result to wait for it."""
        if not self.cp or self.cp_size == 1:
            return lambda: x
        if spare := -x.shape[1] % self.cp_size:  # empty heads go to ranks that would otherwise wait
            x = F.pad(x, (0, 0, 0, spare))
        finish = _Exchange(self.cp)(rearrange(x, "s (cp h) d -> cp s h d", cp=self.cp_size))
        return lambda: finish().flatten(0, 1)

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """The trade back."""
        if not self.cp or self.cp_size == 1:
            return x
        received = _Exchange(self.cp)(x.unflatten(0, (self.cp_size, -1)))()
        return rearrange(received, "cp s h d -> s (cp h) d")[:, :heads].contiguous()

    def _over_tp(self, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        return x if self.tp_size == 1 else _Paired.apply(x, self.tp, forward, backward)


def take_span(x: Tensor, span: range, fill: float = 0) -> Tensor:
    """The rows of `x` in `span`, with `fill` in those past its end."""
    rows = x[span.start : span.stop]
    missing = len(span) - len(rows)
    return torch.cat([rows, rows.new_full((missing, *x.shape[1:]), fill)]) if missing else rows
