"""Flow matching along straight paths: x = (1 - s) x0 + s e for a level s in [0, 1], and the network predicts e - x0."""

from dataclasses import dataclass

import torch
from torch import Tensor

TIMESTEPS = 1000


@dataclass(frozen=True)
class FlowMatching:
    shift: float
    uniform_share: float
    logit_std: float = 1.5
    weight_by_noise: bool = False
    levels: tuple[float, float] = (0.0, 1.0)
    """An expert that serves only some levels draws from the same distribution, restricted to them."""

    def draw_level(self, generator: torch.Generator) -> float:
        while True:
            choice, u = torch.rand(2, generator=generator, dtype=torch.float64).tolist()
            if choice >= self.uniform_share:
                u = (self.logit_std * torch.randn((), generator=generator, dtype=torch.float64)).sigmoid().item()
            level = self.shift * u / (1 + (self.shift - 1) * u)
            if self.levels[0] <= level <= self.levels[1]:
                return level

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        return torch.lerp(clean, noise, level), noise - clean

    def timestep(self, level: Tensor) -> Tensor:
        return TIMESTEPS * level

    def weight(self, level: Tensor) -> Tensor:
        return 1 + self.shift * level if self.weight_by_noise else torch.ones_like(level)


PRESETS = {
    "pretrain": FlowMatching(shift=2.5, uniform_share=0.2),
    "finetune": FlowMatching(shift=3.0, uniform_share=1.0),
}
