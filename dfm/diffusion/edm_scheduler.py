"""EDM's deterministic samplers as a Diffusers scheduler. Exports name this module and class: don't move them.

Its samples are the network's inputs, which run from unit noise to normalised latents. So a loop that was written for
flow matching and rescales nothing, as `WanPipeline`'s is, samples an EDM model correctly.
"""

from typing import Any, Literal

import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from dfm.diffusion.edm import EDM, cos_sin


class EDMScheduler(SchedulerMixin, ConfigMixin):
    first_noise: Tensor  # the slope at the start of the step in progress

    @register_to_config
    def __init__(
        self,
        solver: Literal["heun", "euler"] = "heun",
        sigma_max: float = 80.0,
        sigma_min: float = 0.002,
        rho: float = 7.0,
    ) -> None:
        self.order = {"euler": 1, "heun": 2}[solver]

    def set_timesteps(self, num_inference_steps: int, device: torch.device | str | None = None) -> None:
        """Heun's method visits each level but the first twice. Its last step, to 0, is Euler's."""
        config = self.config
        ends = config.sigma_max ** (1 / config.rho), config.sigma_min ** (1 / config.rho)
        levels = torch.linspace(*ends, num_inference_steps, dtype=torch.float64) ** config.rho
        visits = levels.repeat_interleave(self.order)[self.order - 1 :]
        self.sigmas = torch.cat([visits, visits.new_zeros(1)])
        self.timesteps = EDM().timestep(visits).to(device, torch.float32)
        self.set_begin_index(0)

    def set_begin_index(self, begin_index: int) -> None:
        self.index = begin_index

    def step(self, model_output: Tensor, timestep: Tensor, sample: Tensor, return_dict: bool = True) -> Any:
        """Along the path of one `latents` and one `noise`, x is linear in sigma, so following it is an Euler step."""
        cos, sin = cos_sin(self.sigmas[self.index])
        output = model_output.to(sample.dtype)
        latents, noise = cos * sample + sin * output, sin * sample - cos * output
        if self.index % self.order:  # back at the end of a trial step: take it again, with the mean of the two slopes
            share = (1 - self.sigmas[self.index - 1] / self.sigmas[self.index]) / 2
            result = sample + sin * share * (noise - self.first_noise)
        else:
            cos, sin = cos_sin(self.sigmas[self.index + 1])
            result, self.first_noise = cos * latents + sin * noise, noise
        self.index += 1
        return SchedulerOutput(prev_sample=result) if return_dict else (result,)
