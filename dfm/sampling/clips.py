"""From prompts to all that the model reads. The encoders are loaded one at a time, and none stays in memory."""

import gc
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dfm import encoders, ranks
from dfm.config.encoders import EncoderSpec
from dfm.errors import UserError
from dfm.pack import Sample
from dfm.sampling.prompts import Prompt, Size

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Clip:
    """A prompt, encoded."""

    sample: Sample  # its latents are the starting noise
    negative: Tensor  # [text tokens, D]
    first_frame_given: bool = False  # if so, the first latent frame is no noise but an image


def encode_prompts(
    prompts: Sequence[Prompt], sizes: Sequence[Size], spec: EncoderSpec, empty_is_zeros: bool, text_on_cpu: bool = False
) -> list[Clip]:
    """Call on every rank. Rank 0 alone loads the encoders. The empty prompt is what the model was trained on."""
    shared = [_encode(prompts, sizes, spec, empty_is_zeros, text_on_cpu) if ranks.rank() == 0 else []]
    release_memory()
    if ranks.world_size() > 1:
        dist.broadcast_object_list(shared)
    return shared[0]


def release_memory() -> None:
    """Hand back to the GPU what the last model held, for the next one."""
    gc.collect()
    torch.cuda.empty_cache()


def open_image(path: Path) -> "Image":
    """At its own size, and otherwise as `dfm prepare` sees it: upright, and in sRGB."""
    from PIL.Image import fromarray

    from dfm.data.media.framing import MAX_PIXELS, Framing, Unusable
    from dfm.data.media.images import image_frames

    whole = Framing(size=None, max_area=MAX_PIXELS, multiple=1, frames=1, time_stride=1, fps=1)
    try:
        with closing(image_frames(path, whole)) as frames:  # type: ignore[type-var]
            return fromarray(next(frames).render())
    except (OSError, Unusable) as error:
        raise UserError(f"cannot use the image {path} ({error}); give a whole PNG, JPEG or WebP file") from None


def _encode(
    prompts: Sequence[Prompt], sizes: Sequence[Size], spec: EncoderSpec, empty_is_zeros: bool, text_on_cpu: bool
) -> list[Clip]:
    vae_source, text_source = encoders.require_unchanged(spec)
    captions = sorted({text for prompt in prompts for text in (prompt.prompt, prompt.negative_prompt or "")})
    encoded = encoders.load_text_encoder(text_source, "cpu" if text_on_cpu else ranks.device()).encode(captions)
    texts = dict(zip(captions, encoded, strict=True))
    if empty_is_zeros:
        texts[""] = torch.zeros_like(encoded[0][:1])
    clips = []
    for number, (prompt, size) in enumerate(zip(prompts, sizes, strict=True)):
        # The draw of a Diffusers pipeline that is given a CPU generator with this seed.
        noise = torch.randn(size.latent_shape(spec), generator=torch.Generator().manual_seed(prompt.seed or 0))
        sample = Sample(str(number), noise, texts[prompt.prompt], spec.fps)
        clips.append(Clip(sample, texts[prompt.negative_prompt or ""]))
    if any(prompt.image for prompt in prompts):
        release_memory()
        vae = encoders.load_vae(vae_source, ranks.device())
        viewer = encoders.load_image_encoder(vae_source, ranks.device()) if spec.image_width else None
        for number, (prompt, size) in enumerate(zip(prompts, sizes, strict=True)):
            if prompt.image:
                clips[number] = _with_image(clips[number], open_image(prompt.image), size, spec, vae, viewer)
    return clips


def _with_image(
    clip: Clip, image: "Image", size: Size, spec: EncoderSpec, vae: encoders.Vae, viewer: encoders.ImageEncoder | None
) -> Clip:
    from PIL.Image import Resampling

    resized = np.array(image.resize((size.width, size.height), Resampling.LANCZOS))
    first = torch.from_numpy(resized).permute(2, 0, 1)[None] / 127.5 - 1  # [1, 3, H, W]
    if spec.condition_channels:
        condition = encoders.first_frame_condition(vae, first, size.frames)[0].cpu()
        view = viewer.encode([image])[0] if viewer else None
        return replace(clip, sample=replace(clip.sample, condition=condition, image=view))
    latents = torch.cat([vae.encode(first[:, :, None])[0].cpu(), clip.sample.latents[:, 1:]], dim=1)
    return replace(clip, sample=replace(clip.sample, latents=latents), first_frame_given=True)
