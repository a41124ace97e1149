"""Muon for the blocks' matrices, however an engine has sharded them.

Momentum is elementwise, so it stays with the shards. Orthogonalising takes a whole matrix, so the ranks work in rounds:
each is sent one matrix, runs PyTorch's Newton-Schulz iteration on it, and sends the parts of the result back.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import _muon as torch_muon

from dfm import ranks
from dfm.config.schema import OptimizerConfig
from dfm.models.packed import PackedModel, Region
from dfm.training.optimization import clip_divisor

_ITERATION = {
    "ns_coefficients": (torch_muon.DEFAULT_A, torch_muon.DEFAULT_B, torch_muon.DEFAULT_C),
    "ns_steps": torch_muon.DEFAULT_NS_STEPS,
    "eps": torch_muon.EPS,
}


def takes_muon(config: OptimizerConfig, model: PackedModel, name: str) -> bool:
    """The weights of the blocks' attention and MLP linears do. All else has AdamW."""
    return config.optimizer == "muon" and model.plan.linear_kind(name.removesuffix(".weight")) is not None


@dataclass(frozen=True)
class Place:
    """Where a rank's shard lies in its matrix: the shard is these boxes, flattened and laid end to end."""

    shape: tuple[int, ...]
    boxes: tuple[Region, ...]

    @property
    def size(self) -> int:
        return sum(math.prod(part.stop - part.start for part in box) for box in self.boxes)


class Tensors(NamedTuple):
    """A shard's fp32 tensors, contiguous and laid out alike."""

    weights: Tensor
    gradient: Tensor
    momentum: Tensor


@dataclass(frozen=True)
class _Matrix:
    name: str
    shape: tuple[int, ...]
    holders: dict[int, Place]  # by rank
    senders: dict[int, Place]  # of those that hold the same elements, only the first


class Muon:
    def __init__(self, config: OptimizerConfig, places: Mapping[str, Place]) -> None:
        """Call on every rank, with the matrices of which it holds a part."""
        self.config, self.rank, self.ranks = config, dist.get_rank(), dist.get_world_size()
        by_rank: list[Any] = [None] * self.ranks
        dist.all_gather_object(by_rank, dict(places))
        holders: dict[str, dict[int, Place]] = defaultdict(dict)
        for rank, held in enumerate(by_rank):
            for name, place in held.items():
                holders[name][rank] = place
        matrices = []
        for name, held in holders.items():
            firsts = {place: rank for rank, place in reversed(held.items())}
            senders = {rank: place for place, rank in firsts.items()}
            matrices.append(_Matrix(name, next(iter(firsts)).shape, held, senders))
        # Matrices of a size share a round, so that no rank waits long for another.
        self.rounds = list(batched(sorted(matrices, key=lambda matrix: sorted(matrix.shape)), self.ranks))

    @torch.no_grad()
    def step(self, shards: Mapping[str, Tensors], norm: Tensor, lr: float) -> None:
        """Call on every rank. `norm` is that of all the model's gradients: it clips them, or else skips the step."""
        if not norm.isfinite():
            return
        clipping = 1 / clip_divisor(norm, self.config.clip_grad).item()
        for matrices in self.rounds:
            self._round(matrices, shards, clipping, lr)

    def _round(self, matrices: Sequence[_Matrix], shards: Mapping[str, Tensors], clipping: float, lr: float) -> None:
        """Rank i orthogonalises the i-th matrix."""
        held = {owner: matrix for owner, matrix in enumerate(matrices) if self.rank in matrix.holders}
        directions = {owner: self._advance(shards[matrix.name], clipping) for owner, matrix in held.items()}
        directions = {owner: part for owner, part in directions.items() if self.rank in held[owner].senders}
        own = matrices[self.rank] if self.rank < len(matrices) else None
        parts = self._exchange(directions, own.senders if own else {})
        places = {owner: matrix.holders[self.rank] for owner, matrix in held.items()}
        for owner, update in self._exchange(_orthogonalised(own, parts) if own else {}, places).items():
            weights = shards[held[owner].name].weights
            # This scale gives the update the RMS of a typical AdamW update, so one learning rate serves both.
            scaled_lr = torch_muon._adjust_lr(lr, "match_rms_adamw", torch.Size(held[owner].shape))
            weights.mul_(1 - lr * self.config.weight_decay)
            weights.add_(update.to(weights.device).view_as(weights), alpha=-scaled_lr)

    def _advance(self, shard: Tensors, clipping: float) -> Tensor:
        """Update the momentum and give Nesterov's direction, in the bf16 that the iteration would round it to."""
        gradient, beta = shard.gradient * clipping, self.config.muon_momentum
        shard.momentum.lerp_(gradient, 1 - beta)
        return gradient.lerp_(shard.momentum, beta).bfloat16().to(ranks.device()).flatten()

    def _exchange(self, sent: Mapping[int, Tensor], expected: Mapping[int, Place]) -> Mapping[int, Tensor]:
        """Send flat tensors to some ranks, and receive them from others."""
        if self.ranks == 1:
            return sent
        nothing = torch.empty(0, dtype=torch.bfloat16, device=ranks.device())
        parts = [sent.get(rank, nothing) for rank in range(self.ranks)]
        sizes = [expected[rank].size if rank in expected else 0 for rank in range(self.ranks)]
        received = nothing.new_empty(sum(sizes))
        dist.all_to_all_single(received, torch.cat(parts), sizes, [len(part) for part in parts])
        return {rank: part for rank, part in enumerate(received.split(sizes)) if rank in expected}


def _orthogonalised(matrix: _Matrix, parts: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """From each sender's part of the direction to each holder's part of the update."""
    whole = torch.empty(matrix.shape, dtype=torch.bfloat16, device=ranks.device())
    for rank, part in parts.items():
        boxes = [whole[box] for box in matrix.senders[rank].boxes]
        for box, values in zip(boxes, part.split([box.numel() for box in boxes]), strict=True):
            box.copy_(values.view_as(box))
    update = torch_muon._zeropower_via_newtonschulz(whole, **_ITERATION)  # type: ignore[arg-type]
    return {rank: torch.cat([update[box].flatten() for box in place.boxes]) for rank, place in matrix.holders.items()}
