"""What a training objective is, apart from any network. Levels broadcast against the data."""

from typing import Protocol

import torch
from torch import Tensor


class Objective(Protocol):
    def draw_level(self, generator: torch.Generator) -> float:
        """One sample's noise level."""

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """The network's input, and the target for its output."""

    def timestep(self, level: Tensor) -> Tensor:
        """What the network is told about the level."""

    def weight(self, level: Tensor) -> Tensor:
        """The factor on the squared error."""
