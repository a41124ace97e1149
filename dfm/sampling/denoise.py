"""Denoise clips of any sizes together, in packs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from dfm.diffusion.samplers import Sampler, guide, is_guided
from dfm.grid import token_count
from dfm.models.layout import Inputs
from dfm.ops.parallel import Parallel
from dfm.pack import Pack
from dfm.sampling.clips import Clip
from dfm.sampling.prompts import PACK_TOKENS


@dataclass(frozen=True)
class Denoiser:
    predict: Callable[[Inputs], Tensor]  # this rank's tokens of the model's prediction
    sampler: Sampler
    guidance: float
    device: torch.device
    parallel: Parallel = Parallel()  # noqa: RUF009 (immutable)
    branches: ProcessGroup | None = None  # two ranks: one takes the prompts, and one the negative prompts
    pack_tokens: int = PACK_TOKENS

    @torch.no_grad()
    def __call__(self, clips: Sequence[Clip], advance: Callable[[float], None] = lambda share: None) -> list[Tensor]:
        """Each clip's [C, T, H, W] latents, on the CPU. `advance` is told the share of the work as it gets done."""
        latents: dict[int, Tensor] = {}
        total = sum(map(_tokens, clips)) * self.sampler.evaluations
        for numbers in self._group(clips):
            denoised = self._denoise([clips[number] for number in numbers], lambda tokens: advance(tokens / total))
            latents |= zip(numbers, denoised, strict=True)
        return [latents[number] for number in range(len(clips))]

    def _group(self, clips: Sequence[Clip]) -> list[list[int]]:
        """Clips of the same lengths lie side by side, where one attention call serves them all."""
        groups: list[list[int]] = []
        room = 0
        for number, clip in sorted(enumerate(clips), key=lambda it: (-_tokens(it[1]), len(it[1].sample.text))):
            if _tokens(clip) > room:
                groups.append([])
                room = self.pack_tokens
            groups[-1].append(number)
            room -= _tokens(clip)
        return groups

    def _denoise(self, clips: list[Clip], advance: Callable[[int], None]) -> list[Tensor]:
        start, passes = self._inputs(clips), [self._inputs(part) for part in self._passes(clips)]

        def with_given(x: Tensor) -> Tensor:
            return x if start.given is None else torch.where(start.given[:, None], start.pack.tokens, x)

        def network(x: Tensor, timestep: float) -> Tensor:
            x = with_given(x)
            outputs = torch.cat([self._run(inputs, x, timestep) for inputs in passes])
            advance(len(x))
            if self.branches:  # the two branches lie end to end, as the two halves of a split sequence do
                outputs = Parallel(cp=self.branches).all_tokens(outputs, 2 * len(x))
            return guide(outputs[: len(x)], outputs[len(x) :], self.guidance) if is_guided(self.guidance) else outputs

        return start.pack.unpack(with_given(self.sampler(network, start.pack.tokens)).cpu())

    def _passes(self, clips: list[Clip]) -> list[list[Clip]]:
        """What this rank runs the model on at each step. The two guidance branches share a pass where they fit."""
        if not is_guided(self.guidance):
            return [clips]
        negatives = [replace(clip, sample=replace(clip.sample, text=clip.negative)) for clip in clips]
        if self.branches:
            return [negatives if self.branches.rank() else clips]
        return [clips + negatives] if 2 * sum(map(_tokens, clips)) <= self.pack_tokens else [clips, negatives]

    def _inputs(self, clips: list[Clip]) -> Inputs:
        pack, flags = Pack.of([clip.sample for clip in clips]), torch.tensor([clip.first_frame_given for clip in clips])
        given = flags[pack.owners] & (pack.positions[:, 0] == 0) if flags.any() else None
        return Inputs(pack, torch.zeros(len(clips)), given, memo={}).to(self.device)

    def _run(self, inputs: Inputs, x: Tensor, timestep: float) -> Tensor:
        tokens = len(inputs.pack.tokens)
        pack = replace(inputs.pack, tokens=x.repeat(tokens // len(x), 1))
        shard = self.predict(replace(inputs, pack=pack, timesteps=torch.full_like(inputs.timesteps, timestep)))
        return self.parallel.all_tokens(shard, tokens).float()


def _tokens(clip: Clip) -> int:
    return token_count(clip.sample.latents.shape)
