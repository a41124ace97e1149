"""The mathematics of the built-in pair, which has no weights. Datasets depend on it, so it must never change."""

import hashlib
import html
import re

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

FINGERPRINT = "builtin-1"
TIME_STRIDE, SPACE_STRIDE, CHANNELS = 4, 8, 12
PIXEL_STD = 0.5  # of ordinary footage in [-1, 1], roughly

_WORD_BITS, _PLACE_BITS = 56, 8
TEXT_WIDTH = _WORD_BITS + _PLACE_BITS
END = 0
# Fixed ranges, as `\w` grows with Unicode. Alphabets make words; any other character is a token by itself.
_TOKEN = re.compile(r"[a-zA-Z0-9\u00c0-\u167f\u1681-\u1fff]+|[^\s\x00-\x20]")


def box_encode(pixels: Tensor) -> Tensor:
    """[B, 3, 4n+1, H, W] -> [B, 12, n+1, H/8, W/8]."""
    return fold(F.avg_pool2d(pixels.flatten(1, 2), SPACE_STRIDE).unflatten(1, (3, -1)))


def fold(means: Tensor) -> Tensor:
    """Move four frames at a time into the channels. The first fills a latent frame by itself, as in Wan."""
    frames = torch.cat([means[:, :, :1]] * (TIME_STRIDE - 1) + [means], dim=2)
    return rearrange(frames, "b c (t f) h w -> b (f c) t h w", f=TIME_STRIDE)


def box_decode(latents: Tensor) -> Tensor:
    frames = rearrange(latents, "b (f c) t h w -> b c (t f) h w", f=TIME_STRIDE)
    frames = torch.cat([frames[:, :, :TIME_STRIDE].mean(2, keepdim=True), frames[:, :, TIME_STRIDE:]], dim=2)
    return repeat(frames.clamp(-1, 1), "b c t h w -> b c t (h y) (w x)", y=SPACE_STRIDE, x=SPACE_STRIDE)


def words(text: str) -> list[str]:
    return _TOKEN.findall(text)


def word_id(word: str) -> int:
    lowered = word.encode(errors="replace").lower()
    return int.from_bytes(hashlib.sha256(lowered).digest()[: _WORD_BITS // 8])


def token_ids(text: str) -> list[int]:
    """The ids of a caption's words and of its end. HTML entities are resolved twice, as Wan's pipelines do."""
    return [*map(word_id, words(html.unescape(html.unescape(text)))), END]


def embed(ids: Tensor) -> Tensor:
    """[..., tokens] -> [..., tokens, 64]: the bits of each word's hash as ±1, then a fainter Gray code of its place."""
    places = torch.arange(ids.shape[-1], device=ids.device).expand_as(ids)
    return torch.cat([_signs(ids, _WORD_BITS), _signs(places ^ (places >> 1), _PLACE_BITS) / 2], dim=-1)


def _signs(numbers: Tensor, bits: int) -> Tensor:
    return ((numbers[..., None] >> torch.arange(bits, device=numbers.device)) & 1) * 2.0 - 1
