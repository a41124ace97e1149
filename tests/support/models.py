"""A stock model and its packed twin, with random weights and inputs."""

import torch
from torch.profiler import ProfilerActivity, profile

from dfm.models.build import build_model, load_weights
from dfm.models.layout import Inputs
from dfm.pack import Pack, Sample
from tests.support.oracle import randomise


class StateWeights:
    def __init__(self, state):
        self.state = state

    def read(self, name, region=()):
        return self.state[name][region].detach().float().clone()


def stock_twin(architecture):
    torch.manual_seed(0)
    return randomise(architecture.stock_model())


def packed_twin(architecture, stock, device="cpu", **options):
    return load_weights(build_model(architecture, **options), StateWeights(stock.state_dict()), torch.device(device))


def random_inputs(architecture, samples, seed=0):
    """`samples` holds each one's token grid and caption length."""
    torch.manual_seed(seed)

    def sample(grid, text_tokens):
        size = grid[0], 2 * grid[1], 2 * grid[2]
        return Sample(
            name=str(grid),
            latents=torch.randn(architecture.latent_channels, *size),
            text=torch.randn(text_tokens, architecture.text_width),
            condition=torch.randn(architecture.condition_channels, *size) if architecture.condition_channels else None,
            image=torch.randn(5, architecture.image_width) if architecture.image_width else None,
        )

    pack = Pack.of([sample(*shape) for shape in samples])
    given = (pack.positions[:, 0] == 0) & (pack.owners % 2 == 0) if architecture.takes_first_frame else None
    return Inputs(pack, 1000 * torch.rand(len(samples)), given)


def run_backward(model, prediction):
    """The prediction, and every gradient of a fixed random projection of it."""
    direction = torch.randn(prediction.shape, generator=torch.Generator().manual_seed(1))
    (prediction.float() * direction.to(prediction.device)).sum().backward()
    grads = {
        name: parameter.grad.float().cpu() for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    return prediction.detach().float().cpu(), grads


def retained_bytes(model, inputs):
    """What a forward pass leaves allocated for the backward pass, by the allocator's own account."""
    model(inputs).sum().backward()  # compile first
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        prediction = model(inputs)
    assert prediction.requires_grad
    return sum(event.nbytes() for event in trace.profiler.kineto_results.events() if event.name() == "[memory]")
