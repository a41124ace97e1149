"""The memory of `dfm generate` on one GPU. Its stages take turns on the device, so the largest is what must fit."""

from dataclasses import dataclass
from typing import NamedTuple

from dfm.config.encoders import MAX_TEXT_TOKENS, TILE_ABOVE
from dfm.grid import token_count
from dfm.models.architecture import Architecture
from dfm.sampling.prompts import PACK_TOKENS, Size

UMT5_PARAMETERS = 5_680_910_336
_TILE = 256 * 256  # Diffusers'


class _Vae(NamedTuple):
    parameters: int
    space_stride: int
    bytes_a_pixel: int  # of one frame: Diffusers decodes a latent frame at a time, and caches two for each convolution


_WAN_VAES = {16: _Vae(126_892_531, 8, 19_500), 48: _Vae(704_688_668, 16, 21_500)}  # by latent channels


@dataclass(frozen=True)
class Generation:
    size: Size | None  # known for Wan's own VAEs
    tokens: int
    stages: dict[str, float]  # bytes

    @property
    def peak(self) -> float:
        return max(self.stages.values())


def generation_memory(architecture: Architecture, latent_shape: tuple[int, int, int]) -> Generation:
    """For one guided clip in bf16. The encoders are counted only where the model takes Wan's."""
    time, height, width = latent_shape
    tokens = token_count(latent_shape)
    denoising = {"denoising": _denoising(architecture, tokens)}
    vae = _WAN_VAES.get(architecture.latent_channels)
    if not vae or (architecture.family, architecture.text_width) != ("wan", 4096):
        return Generation(None, tokens, denoising)
    size = Size(4 * time - 3, height * vae.space_stride, width * vae.space_stride)
    return Generation(size, tokens, {"text encoder": 2.05 * UMT5_PARAMETERS, **denoising, "VAE": _decoding(vae, size)})


def _denoising(architecture: Architecture, tokens: int) -> float:
    width, layers = architecture.hidden_size, architecture.num_layers
    weights = layers * architecture.block_parameters + architecture.outer_parameters
    in_a_pass = 2 * tokens if 2 * tokens <= PACK_TOKENS else tokens
    keys_and_values = 2 * layers * 2 * MAX_TEXT_TOKENS * width  # of the prompt and of the negative prompt
    return 2 * (weights + keys_and_values + in_a_pass * (2 * architecture.ffn_hidden_size + 3 * width))


def _decoding(vae: _Vae, size: Size) -> float:
    pixels = size.height * size.width
    clip = 3 * 4 * size.frames * pixels
    if pixels > TILE_ABOVE:  # the overlapping tiles, the rows that they are joined into, the clip and its clamped copy
        return 4 * vae.parameters + max(vae.bytes_a_pixel * _TILE + 2 * clip, 4 * clip)
    return 4 * vae.parameters + vae.bytes_a_pixel * pixels * (1 if size.frames > 1 else 0.36) + clip
