"""From a batch of clean packs to the model's inputs, and from its prediction to the loss."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from dfm.config.schema import DiffusionConfig
from dfm.data.loader import Batch
from dfm.diffusion import flow
from dfm.diffusion.edm import EDM
from dfm.diffusion.objective import Objective
from dfm.errors import UserError
from dfm.models.layout import Inputs
from dfm.ops.parallel import Parallel
from dfm.pack import Pack, to_device
from dfm.seeds import generator

_OBJECTIVE_KEYS = {
    "flow": {"mode", "shift", "logit_std", "uniform_share", "weight_by_noise"},
    "edm": {"log_sigma_mean", "log_sigma_std"},
}


def build_objective(config: DiffusionConfig, levels: tuple[float, float] = (0.0, 1.0)) -> Objective:
    """`config.objective` has been filled in with the model's own, where the user left it out."""
    own, other = ("edm", "flow") if config.objective == "edm" else ("flow", "edm")
    for key in config.model_dump(include=_OBJECTIVE_KEYS[other], exclude_defaults=True):
        raise UserError(
            f"diffusion.{key} has no effect with this run's objective, {own}; "
            f"set it to {'false' if key == 'weight_by_noise' else 'null'}, or set diffusion.objective={other}"
        )
    settings = config.model_dump(include=_OBJECTIVE_KEYS[own], exclude_defaults=True)
    if own == "flow":
        objective = replace(flow.PRESETS[settings.pop("mode", "finetune")], levels=levels, **settings)
        if "logit_std" in settings and objective.uniform_share == 1:
            raise UserError(
                "diffusion.logit_std has no effect while all draws are uniform; lower diffusion.uniform_share"
            )
        return objective
    if levels != (0.0, 1.0):
        raise UserError("this model's two experts share out flow matching's noise levels; remove diffusion.objective")
    return EDM(**settings)


@dataclass
class Microbatch:
    """One noised pack."""

    inputs: Inputs
    target: Tensor  # [S, patch * C]
    weights: Tensor  # [S]: each token's factor in the mean over the global batch
    token_losses: Tensor | None = field(default=None, init=False)  # [S], zero where another rank counts the token

    def loss(self, prediction: Tensor, parallel: Parallel) -> Tensor:
        """This rank's share of the global batch's mean. The shares of all ranks and micro-batches add up to it."""
        errors = prediction.float() - parallel.own_tokens(self.target)
        losses = errors.square().sum(1) * parallel.own_tokens(self.weights)
        self.token_losses = torch.zeros_like(self.weights)
        if parallel.sequence_parallel or parallel.tp_rank == 0:
            span = parallel.own_span(len(self.weights))
            counted = self.token_losses[span.start : span.stop]
            counted.copy_(losses.detach()[: len(counted)])
        return losses.sum()

    def non_finite_samples(self) -> list[str]:
        if self.token_losses is None:
            return []
        pack = self.inputs.pack
        return [pack.names[owner] for owner in pack.owners[~self.token_losses.isfinite()].unique().tolist()]

    def to(self, device: torch.device) -> Self:
        return type(self)(self.inputs.to(device), to_device(self.target, device), to_device(self.weights, device))


@dataclass(frozen=True)
class Step:
    """This rank's part of one global batch."""

    number: int
    microbatches: list[Microbatch]
    names: list[str]  # of every sample in the global batch
    lengths: list[int]  # likewise, in tokens

    def to(self, device: torch.device) -> Self:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # a new thread starts on GPU 0, and pinning there would open a context on it
        return replace(self, microbatches=[part.to(device) for part in self.microbatches])

    def own_loss(self, device: torch.device) -> Tensor:
        losses = [part.token_losses.sum() for part in self.microbatches if part.token_losses is not None]
        return sum(losses, torch.zeros((), device=device))


def noise_batch(batch: Batch, objective: Objective, key: tuple[int | str, ...], animates: bool = False) -> Step:
    """Each sample's level and noise depend on `key`, the step and its place in the global batch, and on nothing else.

    With `animates`, every other clip on average is given its first frame, and is scored on the rest.
    """
    lengths = [math.prod(grid) for grid in batch.grids]
    microbatches = [
        _noise_pack(pack, objective, (*key, batch.step, place), sum(lengths), animates)
        for place, pack in batch.packs.items()
    ]
    return Step(batch.step, microbatches, batch.names, lengths)


def _noise_pack(
    pack: Pack, objective: Objective, key: tuple[int | str, ...], batch_tokens: int, animates: bool
) -> Microbatch:
    noise, levels = torch.empty_like(pack.tokens), torch.empty(len(pack.grids))
    for sample, own_noise in enumerate(noise.split(pack.lengths)):
        levels[sample] = objective.draw_level(generator(*key, sample, "level"))
        own_noise.normal_(generator=generator(*key, sample, "noise"))
    noisy, target = objective.corrupt(pack.tokens, noise, levels[pack.owners, None])
    weights = objective.weight(levels)[pack.owners] / (batch_tokens * target.shape[1])
    given = None
    if animates:
        chosen = torch.rand(len(levels), generator=generator(*key, "first frame")) < 0.5
        is_clip = torch.tensor(pack.grids)[:, 0] > 1
        given = (chosen & is_clip)[pack.owners] & (pack.positions[:, 0] == 0)
        noisy, weights = torch.where(given[:, None], pack.tokens, noisy), weights * ~given
    return Microbatch(Inputs(replace(pack, tokens=noisy), objective.timestep(levels), given), target, weights)
