"""Small prepared datasets whose values tell where they came from."""

import torch

from dfm.config.encoders import EncoderSpec
from dfm.config.schema import DatasetConfig
from dfm.data.loader import Loader
from dfm.data.shards import write_dataset
from dfm.data.source import open_source
from dfm.data.staging import EncodedSample

SPEC = EncoderSpec(vae=None, text_encoder=None, latent_channels=3, time_stride=4, space_stride=8, text_width=5)
SHAPES = [(1, 4, 4), (3, 4, 6), (1, 2, 6), (2, 4, 4), (1, 6, 2)]
EMPTY = -1.0


def numbered_sample(number, shape, captions=1):
    """Its latents count up from its number, and the embedding of caption c is all c."""
    latents = number + torch.arange(3 * shape[0] * shape[1] * shape[2]).reshape(3, *shape) / 1024
    texts = [torch.full((2 + caption, 5), float(caption)) for caption in range(captions)]
    return EncodedSample(f"{number:03d}.mp4", latents, [f"clip {number}, {c}" for c in range(captions)], texts, fps=12)


def write_numbered(folder, count, captions=1, val_share=0.0, encoders=SPEC, **options):
    samples = (numbered_sample(number, SHAPES[number % len(SHAPES)], captions) for number in range(count))
    write_dataset(folder, samples, encoders, empty_text=torch.full((1, 5), EMPTY), val_share=val_share, **options)
    return folder


def loader_for(path=None, *, global_batch_size=2, seed=0, caption_dropout=0.0, encoders=SPEC, **keys):
    config = DatasetConfig(path=path and str(path), mock=path is None, **keys)
    return Loader(
        open_source(config, encoders),
        config,
        global_batch_size=global_batch_size,
        seed=seed,
        caption_dropout=caption_dropout,
        cost=lambda tokens: tokens + tokens**2 / 8,
    )
