"""EDM against Diffusers' own EDM scheduler, and its samplers on a Gaussian, where the exact answer is known."""

import math
from itertools import pairwise

import pytest
import torch
from diffusers import EDMEulerScheduler
from hypothesis import given
from hypothesis import strategies as st

from dfm.diffusion.edm import EDM, SIGMA_DATA
from dfm.diffusion.samplers import build_sampler
from dfm.diffusion.schedulers import DEFAULT_SCHEDULERS
from dfm.errors import UserError
from dfm.seeds import generator

NOISE = torch.randn(64, dtype=torch.float64, generator=generator("noise"))
MEAN, DEVIATION = 0.7, 0.3  # of the latents
THEIRS = EDMEulerScheduler()


@given(log_sigma=st.floats(-6, 5))
def test_the_preconditioning_and_the_loss_are_the_papers(log_sigma):
    sigma = torch.tensor(log_sigma, dtype=torch.float64).exp()
    latents, output = torch.randn(2, 64, dtype=torch.float64, generator=generator("data"))
    network_input, target = EDM().corrupt(latents, NOISE, sigma)
    data = SIGMA_DATA * latents
    noisy = data + sigma * NOISE
    torch.testing.assert_close(network_input, THEIRS.precondition_inputs(noisy, sigma))
    torch.testing.assert_close(EDM().timestep(sigma), THEIRS.precondition_noise(sigma))
    torch.testing.assert_close(THEIRS.precondition_outputs(noisy, target, sigma), data)
    weight = (sigma**2 + SIGMA_DATA**2) / (sigma * SIGMA_DATA) ** 2
    expected = weight * (THEIRS.precondition_outputs(noisy, output, sigma) - data) ** 2
    torch.testing.assert_close(EDM().weight(sigma) * (output - target) ** 2, expected)


def test_levels_are_log_normal():
    logs = torch.tensor([EDM(0.5, 1.4).draw_level(generator(draw)) for draw in range(4000)]).log()
    assert (logs.mean().item(), logs.std().item()) == pytest.approx((0.5, 1.4), abs=0.07)
    assert ((logs - 0.5).abs() < 1.4).float().mean() == pytest.approx(0.683, abs=0.025)


def exact_edm(network_input, timestep):
    """The best network for the Gaussian, from the paper's formulas for the denoiser and its preconditioning."""
    sigma, mean, variance = math.exp(4 * timestep), SIGMA_DATA * MEAN, (SIGMA_DATA * DEVIATION) ** 2
    total = sigma**2 + SIGMA_DATA**2
    x = network_input * math.sqrt(total)
    denoised = mean + variance / (variance + sigma**2) * (x - mean)
    return (denoised - SIGMA_DATA**2 / total * x) / (sigma * SIGMA_DATA / math.sqrt(total))


def exact_flow(x, timestep):
    level = timestep / 1000
    slope = (level - (1 - level) * DEVIATION**2) / (level**2 + ((1 - level) * DEVIATION) ** 2)
    return slope * (x - (1 - level) * MEAN) - MEAN


def edm_solution():
    """Along the ODE, the distance from the mean is proportional to the deviation at that level."""
    start, deviation = NOISE * math.hypot(80, SIGMA_DATA), SIGMA_DATA * DEVIATION
    return MEAN + DEVIATION * (start - SIGMA_DATA * MEAN) / math.hypot(80, deviation)


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("heun", 2)])
@pytest.mark.parametrize(
    ("objective", "network", "solution"),
    [("edm", exact_edm, edm_solution()), ("flow", exact_flow, MEAN + DEVIATION * NOISE)],
    ids=["edm", "flow"],
)
def test_the_error_falls_with_the_solvers_power_of_the_step_size(objective, network, solution, solver, order):
    # EDM's last step, to level 0, does not shrink with the others, so it is made too short to matter.
    scheduler = DEFAULT_SCHEDULERS[objective] | ({"sigma_min": 1e-5} if objective == "edm" else {"flow_shift": 1.0})
    samplers = (build_sampler(scheduler, steps, solver=solver) for steps in (32, 64, 128))
    errors = [(sample(network, NOISE) - solution).norm() for sample in samplers]
    assert [math.log2(coarse / fine) for coarse, fine in pairwise(errors)] == pytest.approx([order] * 2, abs=0.2)


@pytest.mark.parametrize("steps", [1, 2, 18])
def test_euler_follows_diffusers(steps):
    def network(x, timestep):
        return torch.sin(x + timestep)

    theirs, x = EDMEulerScheduler(), NOISE.float() * math.hypot(80, SIGMA_DATA)
    theirs.set_timesteps(steps)
    for timestep in theirs.timesteps:
        x = theirs.step(network(theirs.scale_model_input(x, timestep), timestep), timestep, x).prev_sample
    ours = build_sampler(DEFAULT_SCHEDULERS["edm"], steps, solver="euler")(network, NOISE.float())
    assert ours.dtype == torch.float32
    torch.testing.assert_close(ours, x / SIGMA_DATA, rtol=1e-4, atol=1e-4)


def test_the_default_is_35_heun_steps_from_80_down():
    sample, sigmas = build_sampler(DEFAULT_SCHEDULERS["edm"]), []

    def network(x, timestep):
        sigmas.append(math.exp(4 * timestep))
        return exact_edm(x, timestep)

    torch.testing.assert_close(sample(network, NOISE), edm_solution(), rtol=0, atol=0.03)
    assert len(sigmas) == sample.evaluations == 69
    assert (sigmas[0], sigmas[-1]) == pytest.approx((80, 0.002), rel=1e-5)


@pytest.mark.parametrize("solver", ["euler", "heun"])
def test_another_solver_keeps_a_flow_models_shift(solver):
    assert build_sampler(DEFAULT_SCHEDULERS["flow"], solver=solver).config["shift"] == 3
    assert build_sampler(DEFAULT_SCHEDULERS["flow"], shift=5, solver=solver).config["shift"] == 5


def test_edm_has_no_shift():
    with pytest.raises(UserError, match="leave out --shift"):
        build_sampler(DEFAULT_SCHEDULERS["edm"], shift=3)
