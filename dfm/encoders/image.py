"""What an image-to-video model is told about the first frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dfm.encoders.sources import Component
from dfm.encoders.vae import Vae

if TYPE_CHECKING:
    from PIL.Image import Image


def first_frame_condition(vae: Vae, first: Tensor, frames: int) -> Tensor:
    """[B, 3, H, W] in [-1, 1] -> [B, 4 + C, T, h, w], for a clip of `frames` frames.

    A mask that is 1 in the first latent frame, then the latents of a clip that turns grey after its first frame.
    """
    latents = vae.encode(F.pad(first[:, :, None].to(vae.device), (0, 0, 0, 0, 0, frames - 1)))
    mask = latents.new_zeros(len(latents), vae.space.time_stride, *latents.shape[2:])
    mask[:, :, 0] = 1
    return torch.cat([mask, latents], dim=1)


@dataclass(frozen=True)
class ImageEncoder:
    processor: Any
    module: Any

    @torch.no_grad()
    def encode(self, images: Sequence["Image"]) -> Tensor:
        """[B, image tokens, D] on the CPU, from CLIP's last layer but one."""
        inputs = self.processor(images=list(images), return_tensors="pt").to(self.module.device)
        return self.module(**inputs, output_hidden_states=True).hidden_states[-2].cpu()


def load_image_encoder(pipeline: str | Path, device: torch.device | str = "cpu") -> ImageEncoder:
    """The CLIP of a Wan 2.1 image-to-video pipeline. Where a spec has an `image_width`, its `vae` names that."""
    import transformers

    component = Component.find(pipeline, "image_encoder")
    processor = transformers.CLIPImageProcessor.from_pretrained(component.folder.parent / "image_processor")
    projected = "CLIPVisionModelWithProjection" in component.config.get("architectures", ())
    model_class = transformers.CLIPVisionModelWithProjection if projected else transformers.CLIPVisionModel
    return ImageEncoder(processor, component.load(model_class, dtype=torch.float32).to(device))
