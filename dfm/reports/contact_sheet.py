"""What the model will see: samples decoded from their stored latents, with their captions."""

import base64
import html
import io
import math
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from matplotlib.figure import Figure
from PIL import Image

from dfm.data.blend import Blend
from dfm.data.source import stored_source
from dfm.encoders import load_vae
from dfm.errors import UserError

_SAMPLES = 12
_FRAMES = 4
_COLUMNS = 2
_PAGE_HEAD = """<!doctype html><meta charset="utf-8"><title>Contact sheet</title>
<style>body { font: 15px sans-serif; max-width: 80em; margin: auto } img { max-width: 100% }</style>
"""


class Tile(NamedTuple):
    heading: str
    caption: str
    strip: Image.Image  # a few frames side by side, from the first to the last


def write_contact_sheet(dataset: str | Path, file: Path) -> None:
    """`file` is a .png, or an .html page, which has room for whole captions and fonts for every script."""
    write = {".png": _write_picture, ".html": _write_page}.get(file.suffix.lower())
    if write is None or not file.parent.is_dir() or file.is_dir():
        raise UserError(f"cannot write a contact sheet to {file}; name a .png or .html file in a folder that exists")
    write(_tiles(dataset), file)


def _tiles(dataset: str | Path) -> list[Tile]:
    source = stored_source(Blend.open(dataset))
    if source.encoders.vae is None:
        raise UserError(f"{dataset} does not record its VAE; import it again with --model")
    vae = load_vae(source.encoders.vae, "cuda" if torch.cuda.is_available() else "cpu")
    tiles = []
    for sample in map(source.train.read, _spaced(source.samples, _SAMPLES)):
        pixels = vae.decode(sample.latents[None])[0].cpu()  # [3, frames, H, W] in [-1, 1]
        strip = rearrange(pixels[:, _spaced(pixels.shape[1], _FRAMES)], "c t h w -> h (t w) c")
        heading = f"{sample.source} ({' x '.join(map(str, pixels.shape[1:]))})"
        tiles.append(Tile(heading, sample.captions[0], Image.fromarray(((strip + 1) * 127.5).round().byte().numpy())))
    return tiles


def _spaced(length: int, count: int) -> list[int]:
    return np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()


def _write_picture(tiles: list[Tile], file: Path) -> None:
    rows = math.ceil(len(tiles) / _COLUMNS)
    figure = Figure(figsize=(7 * _COLUMNS, 2.4 * rows), layout="constrained")
    for place, tile in enumerate(tiles, 1):
        axes = figure.add_subplot(rows, _COLUMNS, place, anchor="NW")
        axes.imshow(tile.strip)
        axes.set_axis_off()
        lines = [textwrap.fill(text, 95, max_lines=3, placeholder=" …") for text in (tile.heading, tile.caption)]
        axes.set_title("\n".join(lines), loc="left", fontsize=9, parse_math=False, usetex=False)
    figure.savefig(file)


def _write_page(tiles: list[Tile], file: Path) -> None:
    page = _PAGE_HEAD
    for tile in tiles:
        tile.strip.save(png := io.BytesIO(), "png")
        image = f'<img alt="" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
        page += f"<h4>{html.escape(tile.heading)}</h4><p>{html.escape(tile.caption)}</p>{image}\n"
    file.write_text(page, encoding="utf-8")
