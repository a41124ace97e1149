"""EDM (arXiv 2206.00364): x = y + sigma e for data y of deviation `SIGMA_DATA`, with a preconditioned network.

Latents are normalised to deviation 1, so y is the latents times `SIGMA_DATA`. The paper's c_in, c_skip and c_out then
amount to a rotation of (latents, e) by the angle whose tangent is sigma / `SIGMA_DATA`, and its loss weight cancels.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

SIGMA_DATA = 0.5


def cos_sin(sigma: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of data and of noise in the network's input."""
    deviation = (sigma**2 + SIGMA_DATA**2).sqrt()
    return SIGMA_DATA / deviation, sigma / deviation


@dataclass(frozen=True)
class EDM:
    """The defaults are those of EDM2 (arXiv 2312.02696), which also trains on a VAE's latents."""

    log_sigma_mean: float = -0.4
    log_sigma_std: float = 1.0

    def draw_level(self, generator: torch.Generator) -> float:
        sigma = torch.empty((), dtype=torch.float64)
        return sigma.log_normal_(self.log_sigma_mean, self.log_sigma_std, generator=generator).item()

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = cos_sin(level)
        return cos * clean + sin * noise, sin * clean - cos * noise

    def timestep(self, level: Tensor) -> Tensor:
        return level.log() / 4

    def weight(self, level: Tensor) -> Tensor:
        return torch.ones_like(level)
