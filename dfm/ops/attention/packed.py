"""The differentiable op: cut a pack into runs that one kernel call serves, and join the results."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import groupby, islice, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dfm.ops.attention.backends import Backend, Tensors, choose
from dfm.ops.attention.segments import Segments
from dfm.ops.attention.sparse import Sparse


class _Run(NamedTuple):
    backend: Backend
    segments: Segments
    queries: slice
    keys: slice

    def select(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        return q[self.queries], k[self.keys], v[self.keys], None if bias is None else bias[self.keys], self.segments


@functools.lru_cache(maxsize=64)
def _runs(segments: Segments, sparse: tuple[Sparse | None, ...], *traits: Any) -> list[_Run]:
    def call_of(segment: tuple[int, int, Sparse | None]) -> tuple[Backend, tuple[int, int] | None]:
        backend = segment[2] or choose(*segment[:2], *traits)
        return backend, None if backend.ragged else segment[:2]

    runs, first_query, first_key = [], 0, 0
    for (backend, _), members in groupby(zip_longest(segments.queries, segments.keys, sparse), call_of):
        part = Segments(*zip(*(member[:2] for member in members), strict=True))
        queries = slice(first_query, first_query := first_query + sum(part.queries))
        keys = slice(first_key, first_key := first_key + sum(part.keys))
        runs.append(_Run(backend, part, queries, keys))
    return runs


def _join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(list(parts))


type _Results = tuple[Tensor, list[Tensors]]  # the joined output, and what else each run's backward needs

_obtain: ContextVar[Callable[[Callable[[], _Results]], _Results]] = ContextVar("obtain", default=lambda run: run())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, runs: list[_Run]) -> Tensor:
        def compute() -> _Results:
            results = [run.backend.forward(*run.select(q, k, v, bias)) for run in runs]
            return _join([result[0] for result in results]), [result[1:] for result in results]

        out, states = _obtain.get()(compute)
        ctx.runs, ctx.state_sizes = runs, [len(state) for state in states]
        ctx.save_for_backward(q, k, v, bias, out, *(tensor for state in states for tensor in state))
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, grad = iter(ctx.saved_tensors), grad.contiguous()
        q, k, v, bias, out = islice(saved, 5)
        grads = [
            run.backend.backward(
                grad[run.queries], *run.select(q, k, v, bias), (out[run.queries], *islice(saved, size))
            )
            for run, size in zip(ctx.runs, ctx.state_sizes, strict=True)
        ]
        return *map(_join, zip(*grads, strict=True)), None, None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    bias: Tensor | None = None,
    fused: bool = False,
    sparse: tuple[Sparse | None, ...] = (),
) -> Tensor:
    """Attention within each segment of q, k and v [tokens, heads, head size].

    `bias` [keys], in fp32, is added to the logits and gets no gradient. `fused` allows Triton, which needs a compiler.
    `sparse` says, for the first segments of a self-attention, which are not to be dense.
    """
    runs = _runs(segments, sparse, q.device, q.dtype, q.shape[-1], bias is not None, fused)
    return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), bias, runs)


def replaying_attention() -> tuple[AbstractContextManager, AbstractContextManager]:
    """Contexts for `checkpoint(context_fn=...)`: the first pass records attention's results for the second to reuse."""
    recorded: deque[_Results] = deque()

    def record(compute: Callable[[], _Results]) -> _Results:
        recorded.append(compute())
        return recorded[-1]

    @contextmanager
    def obtaining(obtain: Callable[[Callable[[], _Results]], _Results]) -> Iterator[None]:
        token = _obtain.set(obtain)
        try:
            yield
        finally:
            _obtain.reset(token)

    return obtaining(record), obtaining(lambda _: recorded.popleft())
