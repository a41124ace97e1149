"""A picture of what the model will see: samples decoded from their stored latents, with their captions."""

import math
import textwrap
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from matplotlib.figure import Figure

from dfm.data.blend import Blend
from dfm.data.source import stored_source
from dfm.encoders import load_vae
from dfm.errors import UserError

SAMPLES = 12
_COLUMNS = 2
_FRAMES = 4


def contact_sheet(dataset: str | Path, count: int = SAMPLES) -> Figure:
    """Up to `count` training samples from all over the dataset, each as a few frames from its first to its last."""
    source = stored_source(Blend.open(dataset))
    if source.encoders.vae is None:
        raise UserError(f"{dataset} does not record its VAE; import it again with --model")
    vae = load_vae(source.encoders.vae, "cuda" if torch.cuda.is_available() else "cpu")
    numbers = _spaced(source.samples, count)
    rows = math.ceil(len(numbers) / _COLUMNS)
    figure = Figure(figsize=(7 * _COLUMNS, 2.4 * rows), layout="constrained")
    for place, number in enumerate(numbers, 1):
        sample = source.train.read(number)
        pixels = vae.decode(sample.latents[None])[0].cpu()  # [3, frames, H, W] in [-1, 1]
        strip = rearrange(pixels[:, _spaced(pixels.shape[1], _FRAMES)], "c t h w -> h (t w) c")
        axes = figure.add_subplot(rows, _COLUMNS, place, anchor="NW")
        axes.imshow(((strip + 1) * 127.5).round().byte().numpy())
        axes.set_axis_off()
        heading = f"{sample.source}  ({' x '.join(map(str, pixels.shape[1:]))})"
        title = [textwrap.fill(text, 95, max_lines=3, placeholder=" …") for text in (heading, sample.captions[0])]
        axes.set_title("\n".join(title), loc="left", fontsize=9, parse_math=False, usetex=False)
    return figure


def write_contact_sheet(dataset: str | Path, file: Path) -> None:
    if file.suffix.lower() != ".png" or not file.parent.is_dir() or file.is_dir():
        raise UserError(f"cannot write a contact sheet to {file}; name a .png file in a folder that exists")
    contact_sheet(dataset).savefig(file)


def _spaced(length: int, count: int) -> list[int]:
    return np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()
