"""A model's inputs, and one rank's view of them: which tokens it holds, and who attends to whom."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dfm.models.routing import Route
from dfm.ops.attention import Segments, Sparse, attend
from dfm.ops.fusion import Ops
from dfm.ops.parallel import Parallel, take_span
from dfm.ops.pointwise import rope_rotation
from dfm.ops.rebuild import cheap
from dfm.pack import Pack, to_device


@dataclass(frozen=True)
class Inputs:
    pack: Pack  # its tokens are the noisy ones
    timesteps: Tensor  # [B] in fp32
    given: Tensor | None = None  # [S], true on first-frame tokens that are clean and so have timestep 0
    memo: dict[Hashable, Any] | None = None  # in generation, keeps what no denoising step changes
    density: float = 1.0  # the share of its own sample's tiles that a token attends to
    route: Route | None = None  # in training, the tokens that the middle blocks see

    def to(self, device: torch.device) -> Self:
        given = None if self.given is None else to_device(self.given, device)
        pack, route = self.pack.to(device), self.route and self.route.to(device)
        return replace(self, pack=pack, timesteps=to_device(self.timesteps, device), given=given, route=route)

    def thinned(self, route: Route) -> Self:
        given = None if self.given is None else self.given[route.kept]
        return replace(self, pack=route.thinned(self.pack), given=given, route=None)

    def modulation_rows(self) -> tuple[Tensor, Tensor]:
        """The timestep and sample of each row of the modulation table: two rows a sample, for its given tokens and the
        rest. With the same form for every pack, and never a single row, compiled ops need only one variant."""
        timesteps = F.pad(self.timesteps[:, None], (1, 0)).flatten()
        return timesteps, torch.arange(len(timesteps), device=timesteps.device) // 2


class Layout:
    """Gives blocks their ops with the pack and the ranks already bound, so that they read as single-device code."""

    def __init__(
        self, inputs: Inputs, parallel: Parallel, ops: Ops, head_size: int, eps: float, padded_text: int
    ) -> None:
        pack, tokens = inputs.pack, len(inputs.pack.tokens)
        self.parallel, self.ops, self.head_size, self.eps, self.memo = parallel, ops, head_size, eps, inputs.memo
        self.rows = 2 * len(pack.grids)
        rows = 2 * pack.owners + (1 if inputs.given is None else ~inputs.given)
        self.owners = parallel.own_tokens(rows, fill=self.rows - 1)

        span, filler = parallel.context_span(tokens), parallel.padded(tokens) - tokens
        self.rotation = rope_rotation(take_span(pack.positions, span), head_size)
        # Filler tokens attend to each other and to the last caption. Nothing attends to them.
        lengths = (*pack.lengths, filler) if filler else pack.lengths
        self.video = Segments(lengths, lengths)
        self.sparse = tuple(Sparse.of(grid, inputs.density, ops.fused, pack.text.device.type) for grid in pack.grids)
        readers = (*pack.lengths[:-1], pack.lengths[-1] + filler)

        # A caption's padding keys are all equal, so one of them with a bias of log(count) stands for them all.
        self.paddings = [max(0, padded_text - length) for length in pack.text_lengths]
        keys = tuple(length + bool(count) for length, count in zip(pack.text_lengths, self.paddings, strict=True))
        self.text = Segments(readers, keys).within(span)
        self.text_bias = to_device(_padding_bias(keys, self.paddings), pack.text.device) if padded_text else None

        image_tokens = 0 if pack.image is None else pack.image.shape[1]
        self.image = Segments(self.text.queries, (image_tokens,) * len(readers))
        self.context_lengths = [sum(keys), sum(self.image.keys)]

    def text_rows(self, pack: Pack) -> Tensor:
        """Each caption, followed by the zero row that stands for its padding."""
        zero = pack.text.new_zeros(1, pack.text.shape[1])
        captions = zip(pack.text.split(pack.text_lengths), self.paddings, strict=True)
        return torch.cat([rows for caption, count in captions for rows in (caption, zero[:count])])

    def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """Compute something that depends on the captions alone only once in a generation."""
        if self.memo is None:
            return make()
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]

    def modulate(self, x: Tensor, shift: Tensor, gain: Tensor) -> Tensor:
        """adaLN. Shift and gain are [rows, width], or [width] for an ordinary LayerNorm."""
        shift, gain = (table.float().expand(self.rows, -1).contiguous() for table in (shift, gain))
        return self.ops.modulate(x, shift, gain, self.owners, self.eps)

    def branch(self, x: Tensor, shift: Tensor, gain: Tensor) -> Tensor:
        """The input of a residual branch: adaLN, gathered once for all of the branch's column linears."""
        return cheap(lambda: self.parallel.fan_out(self.modulate(x, shift, gain)))

    def gated_add(self, x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
        return self.ops.gated_add(x, y, gate.contiguous(), self.owners)

    def gelu(self, x: Tensor) -> Tensor:
        return cheap(lambda: self.ops.gelu(x))

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.head_size))

    def qk_norm(self, x: Tensor, gain: Tensor, rope: bool = False, per_head: bool = False) -> Tensor:
        """[tokens, width] -> [tokens, heads, head size], under an RMSNorm across all heads or within each."""
        heads, variance = self.heads(x), None
        if per_head:
            gain = self.parallel.share(gain).repeat(heads.shape[1])
        elif self.parallel.tp_size > 1:
            variance = self.parallel.sum_over_heads(self.ops.mean_square(heads)) / self.parallel.tp_size
        gains, rotation = gain.view(-1, self.head_size), self.rotation if rope else None
        return cheap(lambda: self.ops.norm_rope(heads, gains, rotation, variance, per_head, self.eps))

    def self_attention(self, *projections: Callable[[], Tensor]) -> Tensor:
        """Takes functions for q, k and v, so that each one's context-parallel exchange overlaps the next's matmul."""
        exchanges = []
        for project in projections:
            x = project()
            exchanges.append(self.parallel.start_to_heads(x))
        q, k, v = (finish() for finish in exchanges)
        out = attend(q, k, v, self.video, fused=self.ops.fused, sparse=self.sparse)
        return self.parallel.to_tokens(out, x.shape[1]).flatten(1)

    def text_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if v.dtype != torch.float32 or not any(self.paddings):
            return attend(q, k, v, self.text, self.text_bias, self.ops.fused).flatten(1)
        # The padding can take nearly all the attention, and then the logits' gradient is a small difference of large
        # terms. Measuring values from the padding's own avoids that, for a pass that only fp32's accuracy repays.
        padded = next(sample for sample, count in enumerate(self.paddings) if count)
        origin = v[sum(self.text.keys[: padded + 1]) - 1].detach()
        return (attend(q, k, v - origin, self.text, self.text_bias, self.ops.fused) + origin).flatten(1)

    def image_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, self.image, fused=self.ops.fused).flatten(1)


def _padding_bias(keys: tuple[int, ...], paddings: list[int]) -> Tensor:
    bias = torch.zeros(sum(keys))
    bias[torch.tensor(keys).cumsum(0) - 1] = torch.tensor([math.log(max(1, count)) for count in paddings])
    return bias
