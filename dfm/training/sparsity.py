"""The work that a step leaves out: tiles of attention, and tokens in the middle blocks."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch

from dfm.config.schema import Config
from dfm.models.architecture import Architecture
from dfm.models.layout import Inputs
from dfm.models.routing import Route
from dfm.ops.attention.segments import TILE
from dfm.ops.attention.sparse import Sparse, tile_order
from dfm.seeds import generator


def attention_density(config: Config, step: int) -> float:
    """That of a step, counted from 1. The weights after the step are validated, sampled and exported at it too."""
    model = config.model
    if step > config.train.train_iters - model.attention_dense_iters:
        return 1.0
    eased = min(1.0, (step - 1) / model.attention_ease_iters) if model.attention_ease_iters else 1.0
    return model.attention_density**eased  # each halving takes equally long


@dataclass(frozen=True)
class Sparsity:
    """Of one training step. The default leaves out nothing."""

    density: float = 1.0
    routed_share: float = 0.0
    routed_layers: range = range(0)

    @classmethod
    def at(cls, config: Config, architecture: Architecture, step: int) -> Self:
        model, density = config.model, attention_density(config, step)
        if not model.routing_share or step > config.train.train_iters - model.routing_dense_iters:
            return cls(density)
        outer = model.routing_outer_layers
        return cls(density, model.routing_share, range(outer, architecture.num_layers - outer))

    def apply(self, inputs: Inputs, key: tuple[int | str, ...]) -> Inputs:
        """Which of a sample's tokens are routed depends on `key` and its place in the pack, and on nothing else."""
        if not self.routed_layers:
            return replace(inputs, density=self.density)
        pack, kept = inputs.pack, []
        for sample, (grid, first) in enumerate(zip(pack.grids, accumulate(pack.lengths, initial=0), strict=False)):
            order = tile_order(grid, torch.device("cpu"))[0]  # so that sparse attention's tiles stay compact
            chosen = torch.randperm(len(order), generator=generator(*key, sample, "route"))[: self._kept(len(order))]
            places = first + order[chosen.sort().values]
            if inputs.given is not None:  # the adaLN kernels need each row of the modulation table in one run
                places = places[(~inputs.given[places]).int().argsort(stable=True)]
            kept.append(places)
        route = Route(self.routed_layers, torch.cat(kept), tuple(map(len, kept)))
        return replace(inputs, density=self.density, route=route)

    def flops(self, architecture: Architecture, tokens: int) -> float:
        """One sample's model FLOPs, less all that is skipped."""
        blockless = architecture.model_copy(update={"num_layers": 0})

        def block(tokens: int) -> float:
            dense = (architecture.flops(tokens) - blockless.flops(tokens)) / architecture.num_layers
            sparse = Sparse.of((1, 1, tokens), self.density)
            skipped = 1 - sparse.kept / math.ceil(tokens / TILE) if sparse else 0
            return dense - skipped * 12 * tokens**2 * architecture.hidden_size

        routed = len(self.routed_layers)
        blocks = (architecture.num_layers - routed) * block(tokens) + routed * block(self._kept(tokens))
        return blockless.flops(tokens) + blocks

    def _kept(self, tokens: int) -> int:
        return tokens - math.floor(self.routed_share * tokens)
