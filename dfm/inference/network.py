"""A trained model on this rank's device, and how the ranks share its work."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from dfm.diffusion.flow import TIMESTEPS
from dfm.errors import UserError
from dfm.models.architecture import Architecture
from dfm.models.build import Weights, load_weights
from dfm.models.layout import Inputs
from dfm.models.packed import PackedModel
from dfm.ops.parallel import Parallel


@dataclass(frozen=True)
class Split:
    branches: int
    context: int
    tensor: int

    @classmethod
    def of(cls, world_size: int, tensor: int, context: int | None, guided: bool, architecture: Architecture) -> Self:
        """Guidance is split first, as it needs the least communication, and by default tokens take the other ranks."""
        heads, ffn = architecture.num_attention_heads, architecture.ffn_hidden_size
        if heads % tensor or ffn % tensor:
            raise UserError(f"--tensor-parallel {tensor} must divide the model's {heads} heads and MLP width of {ffn}")
        replica = tensor * (context or 1)
        branches = 2 if guided and world_size % (2 * replica) == 0 else 1
        split = cls(branches, context or max(1, world_size // (branches * tensor)), tensor)
        if branches * split.context * tensor != world_size:
            raise UserError(
                f"--tensor-parallel x --context-parallel is {replica}, and there are {world_size} ranks; "
                f"start {replica}{f' or {2 * replica}' if guided else ''} with torchrun"
            )
        return split

    def groups(self) -> tuple[Parallel, ProcessGroup | None]:
        """Call on every rank. The second is the pair that shares the guidance branches."""
        sizes = self.branches, self.context, self.tensor
        grid = torch.arange(self.branches * self.context * self.tensor).view(sizes)
        branches, context, tensor = (
            dist.new_subgroups_by_enumeration(grid.movedim(axis, -1).reshape(-1, size).tolist())[0]
            if size > 1
            else None
            for axis, size in enumerate(sizes)
        )
        return Parallel(tensor, context, sequence_parallel=self.tensor > 1), branches


class Experts:
    """Runs the expert that serves the timestep. Only that one is on the device; the other waits in host memory."""

    def __init__(
        self,
        build: Callable[[], PackedModel],
        weights: Mapping[str, Weights],
        boundary: float | None,
        device: torch.device,
        sparse_attention: Mapping[str, float],
    ) -> None:
        self.build, self.weights, self.boundary, self.device = build, [*weights.values()], boundary, device
        self.densities = [sparse_attention.get(component, 1.0) for component in weights]
        self.loaded: dict[int, PackedModel] = {}
        self.active: int | None = None

    def __call__(self, inputs: Inputs) -> Tensor:
        wanted = int(self.boundary is not None and inputs.timesteps[0].item() < self.boundary * TIMESTEPS)
        if wanted != self.active:
            if self.active is not None:
                self.loaded[self.active].cpu()
            if wanted not in self.loaded:
                self.loaded[wanted] = load_weights(self.build(), self.weights[wanted], self.device)
            self.loaded[wanted].to(self.device)
            self.active = wanted
        return self.loaded[wanted](replace(inputs, density=self.densities[wanted]))
