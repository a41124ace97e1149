"""Stock Diffusers, run sample by sample: the reference for the packed forward."""

import torch
import torch.nn.functional as F

from dfm.pack import patchify


def randomise(module, seed=0):
    """No parameter is left at a value, such as a gain of 1, at which a mistake would not show."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    return module


def stock_prediction(stock, inputs):
    pack, outputs = inputs.pack, []
    latents = pack.unpack(pack.tokens)
    if pack.condition is not None:
        latents = [torch.cat(pair) for pair in zip(latents, pack.unpack(pack.condition), strict=True)]
    for index, text in enumerate(pack.text.split(pack.text_lengths)):
        timestep = inputs.timesteps[index, None]
        if inputs.given is not None:
            timestep = (timestep * ~inputs.given[pack.owners == index])[None]
        image = None if pack.image is None else pack.image[index, None].to(stock.dtype)
        padded = F.pad(text, (0, 0, 0, 512 - len(text)))[None].to(stock.dtype)
        outputs.append(patchify(stock(latents[index][None].to(stock.dtype), timestep, padded, image).sample[0]))
    return torch.cat(outputs)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same_gradients(actual, expected, tolerance=1e-5):
    """Each parameter on its own. One whose gradient all but cancels is held to a thousandth of the largest's scale."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(gradient.norm() for gradient in expected.values())
    errors = {
        name: ((actual[name] - expected[name]).norm() / expected[name].norm().clamp(floor)).item() for name in actual
    }
    wrong = {name: error for name, error in errors.items() if not error < tolerance}
    assert not wrong, wrong
