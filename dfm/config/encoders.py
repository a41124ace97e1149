"""What datasets and runs record about the encoders that their latents and text came from."""

from pydantic import BaseModel, ConfigDict

BUILTIN = "builtin"
MAX_TEXT_TOKENS, CLIP_TOKENS = 512, 257
TILE_ABOVE = 720 * 1280
"""A VAE tiles frames of more pixels than this, which saves memory and changes the result slightly."""


class EncoderSpec(BaseModel):
    """Enough to size a model for the encoders without loading them, and to load them again."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    vae: str | None
    """`builtin`, or a hub id or absolute folder that holds the VAE or a pipeline with it. None for mock data."""
    text_encoder: str | None
    """The same, for the text encoder and its tokenizer."""
    vae_fingerprint: str | None = None
    """Equal for VAEs with the same latent space, wherever their files are. None where it is unknown."""
    text_fingerprint: str | None = None
    """The same, for the text encoder."""
    latent_channels: int
    time_stride: int
    """A clip has `time_stride * n + 1` frames, and `n + 1` latent frames."""
    space_stride: int
    text_width: int
    max_text_tokens: int = MAX_TEXT_TOKENS
    fps: float = 16.0
    condition_channels: int = 0
    """The mask and image channels stored for an image-to-video model."""
    image_width: int | None = None
    """The width of the CLIP tokens stored for an image-to-video model."""
