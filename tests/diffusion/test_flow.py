from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from scipy import stats

from dfm.diffusion.flow import PRESETS


def draws(objective, count=4000):
    generator = torch.Generator().manual_seed(0)
    return np.array([objective.draw_level(generator) for _ in range(count)])


@pytest.mark.parametrize(("mode", "shift", "uniform"), [("pretrain", 2.5, 0.2), ("finetune", 3.0, 1.0)])
def test_levels_follow_their_closed_form(mode, shift, uniform):
    @np.vectorize
    def cdf(level):
        u = level / (shift - (shift - 1) * level)
        return uniform * u + (1 - uniform) * NormalDist(0, 1.5).cdf(np.log(u / (1 - u)))

    assert stats.kstest(draws(PRESETS[mode]), cdf).pvalue > 0.01


def test_an_expert_draws_only_its_own_levels():
    levels = draws(replace(PRESETS["finetune"], levels=(0.875, 1.0)), 300)
    assert 0.875 <= levels.min() < 0.88 < 0.995 < levels.max() <= 1


def test_noising_is_that_of_diffusers_scheduler_and_the_target_leads_back():
    scheduler, objective = FlowMatchEulerDiscreteScheduler(shift=3.0), PRESETS["finetune"]
    clean, noise = torch.randn(2, 1, 8)
    level = scheduler.sigmas[400]
    noisy, target = objective.corrupt(clean, noise, level)
    torch.testing.assert_close(noisy, scheduler.scale_noise(clean, objective.timestep(level)[None], noise))
    torch.testing.assert_close(noisy - level * target, clean)
