"""VAEs, text encoders and image encoders. Diffusers and Transformers are imported only when one of theirs is loaded."""

from dfm.encoders.export import save_components
from dfm.encoders.image import ImageEncoder, first_frame_condition, load_image_encoder
from dfm.encoders.specs import describe, describe_pair, mismatch, require_unchanged
from dfm.encoders.text import TextEncoder, load_text_encoder
from dfm.encoders.vae import Vae, load_vae

__all__ = [
    "ImageEncoder",
    "TextEncoder",
    "Vae",
    "describe",
    "describe_pair",
    "first_frame_condition",
    "load_image_encoder",
    "load_text_encoder",
    "load_vae",
    "mismatch",
    "require_unchanged",
    "save_components",
]
