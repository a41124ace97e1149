"""Stock Diffusers, run sample by sample: the reference for the packed forward.

Gradient tests run it in fp64. In fp32 its own sum over hundreds of equal padding keys is off by more than they allow.
"""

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
        if type(stock).__name__ == "DiTTransformer3DModel":
            conditions = text[None].to(stock.dtype), pack.fps[index, None]
        else:
            image = None if pack.image is None else pack.image[index, None].to(stock.dtype)
            conditions = F.pad(text, (0, 0, 0, 512 - len(text)))[None].to(stock.dtype), image
        outputs.append(patchify(stock(latents[index][None].to(stock.dtype), timestep, *conditions).sample[0]))
    return torch.cat(outputs)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same_gradients(actual, expected, tolerance=1e-5):
    """Each parameter on its own, relative to its norm.

    Rounding swamps a gradient that all but cancels, so no norm counts as less than a thousandth of the largest. A key
    bias always cancels, because softmax ignores what all keys share, and it is measured against the query bias.
    """
    assert actual.keys() == expected.keys()
    norms = {name: gradient.norm() for name, gradient in expected.items()}
    floor = 1e-3 * max(norms.values())
    scales = {name: max(floor, norms[name], norms.get(name.replace("to_k.bias", "to_q.bias"), 0)) for name in norms}
    errors = {name: ((actual[name] - expected[name]).norm() / scales[name]).item() for name in actual}
    wrong = {name: error for name, error in errors.items() if not error < tolerance}
    assert not wrong, wrong
