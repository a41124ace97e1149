"""Pixels to normalised latents and back, the same way for every kind of VAE."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from einops import rearrange
from torch import Tensor

from dfm.config.encoders import BUILTIN, TILE_ABOVE
from dfm.encoders import builtin
from dfm.encoders.sources import Component
from dfm.errors import UserError

BUILTIN_VAE = "BuiltinVae"
_FRAMES_AT_ONCE = 8  # through an image VAE


@dataclass(frozen=True)
class LatentSpace:
    channels: int
    time_stride: int
    space_stride: int
    mean: Tensor  # [C, 1], or [C, T] where latent frames differ; or [1, 1]
    scale: Tensor

    @classmethod
    def builtin(cls) -> Self:
        scale = _table(1 / builtin.PIXEL_STD)
        return cls(builtin.CHANNELS, builtin.TIME_STRIDE, builtin.SPACE_STRIDE, _table(0), scale)

    @classmethod
    def of(cls, vae: Component) -> Self:
        config = vae.config
        channels = config.get("z_dim") or config.get("latent_channels", 4)
        mean, scale = _table(config.get("shift_factor") or 0), _table(1)
        if config.get("latents_mean"):
            mean, scale = _table(config["latents_mean"], channels), 1 / _table(config["latents_std"], channels)
        match vae.kind:
            case "AutoencoderKLWan":
                strides = config.get("scale_factor_temporal") or 4, config.get("scale_factor_spatial") or 8
            case "AutoencoderKLCosmos":
                strides = config["temporal_compression_ratio"], config["spatial_compression_ratio"]
            case "AutoencoderKL":
                strides = 1, 2 ** (len(config["block_out_channels"]) - 1)
                scale = scale * config.get("scaling_factor", 0.18215)  # Diffusers' default, which old configs omit
            case _:
                raise UserError(
                    f"{vae.source} holds a {vae.kind}, which is not a supported VAE; "
                    "use an AutoencoderKLWan, AutoencoderKLCosmos or AutoencoderKL"
                )
        return cls(channels, *strides, mean, scale)

    def normalise(self, raw: Tensor) -> Tensor:
        mean, scale = self._statistics(raw)
        return (raw - mean) * scale

    def restore(self, latents: Tensor) -> Tensor:
        mean, scale = self._statistics(latents)
        return latents / scale + mean

    def _statistics(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and scale for [B, C, T, h, w] latents. Frames beyond a table take its last entry."""
        frames = torch.arange(latents.shape[2])
        mean, scale = (table[:, frames.clamp(max=table.shape[1] - 1), None, None] for table in (self.mean, self.scale))
        return mean.to(latents.device), scale.to(latents.device)


def _table(values: float | list[float], rows: int = 1) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).view(rows, -1)


class Vae(ABC):
    """Works in fp32, takes tensors from any device, and returns them on its own."""

    def __init__(self, space: LatentSpace, device: torch.device | str) -> None:
        self.space = space
        self.device = torch.device(device)

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """[B, 3, F, H, W] in [-1, 1] -> normalised [B, C, T, h, w]: the mode, never a draw."""
        return self.space.normalise(self._encode(pixels.to(self.device, torch.float32)))

    def encode_frames(self, frames: Tensor) -> Tensor:
        """The same for [B, F, H, W, 3] bytes, as decoders give them."""
        return self.encode(to_pixels(frames.to(self.device)))

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Normalised [B, C, T, h, w] -> [B, 3, F, H, W] in [-1, 1]."""
        return self._decode(self.space.restore(latents.to(self.device, torch.float32))).clamp_(-1, 1)

    @abstractmethod
    def _encode(self, pixels: Tensor) -> Tensor: ...

    @abstractmethod
    def _decode(self, raw: Tensor) -> Tensor: ...


def to_pixels(frames: Tensor) -> Tensor:
    """[B, F, H, W, 3] in [0, 255] -> a new [B, 3, F, H, W] in [-1, 1]."""
    pixels = frames.permute(0, 4, 1, 2, 3).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return pixels.div_(255).mul_(2).sub_(1)


class _BuiltinVae(Vae):
    def encode_frames(self, frames: Tensor) -> Tensor:
        # Adding up the boxes as integers spares a float copy of the clip, which would cost more than decoding it.
        side = builtin.SPACE_STRIDE
        rows = frames.to(self.device).unflatten(2, (-1, side))
        sums = rows[:, :, :, 0].to(torch.int16)
        for row in range(1, side):
            sums += rows[:, :, :, row]
        means = sum(sums.unflatten(3, (-1, side)).unbind(4), torch.tensor(0)) / side**2
        return self.space.normalise(builtin.fold(to_pixels(means)))

    def _encode(self, pixels: Tensor) -> Tensor:
        return builtin.box_encode(pixels)

    def _decode(self, raw: Tensor) -> Tensor:
        return builtin.box_decode(raw)


class _VideoVae(Vae):
    def __init__(self, space: LatentSpace, device: torch.device | str, module: Any, tile_above: int) -> None:
        super().__init__(space, device)
        self.module, self.tile_above = module.to(device), tile_above

    def _encode(self, pixels: Tensor) -> Tensor:
        self.module.use_tiling = pixels.shape[-2:].numel() > self.tile_above
        return self.module.encode(pixels).latent_dist.mode()

    def _decode(self, raw: Tensor) -> Tensor:
        self.module.use_tiling = raw.shape[-2:].numel() * self.space.space_stride**2 > self.tile_above
        return self.module.decode(raw).sample


class _FrameVae(_VideoVae):
    def _encode(self, pixels: Tensor) -> Tensor:
        return _frame_by_frame(super()._encode, pixels)

    def _decode(self, raw: Tensor) -> Tensor:
        return _frame_by_frame(super()._decode, raw)


def _frame_by_frame(function: Callable[[Tensor], Tensor], clips: Tensor) -> Tensor:
    frames = rearrange(clips, "b c t h w -> (b t) c h w")
    results = torch.cat([function(chunk) for chunk in frames.split(_FRAMES_AT_ONCE)])
    return rearrange(results, "(b t) c h w -> b c t h w", b=len(clips))


def find_vae(source: str | Path) -> Component | None:
    """None for the built-in VAE, whether by name or in an exported pipeline."""
    vae = None if source == BUILTIN else Component.find(source, "vae")
    return vae if vae and vae.kind != BUILTIN_VAE else None


def load_vae(source: str | Path, device: torch.device | str = "cpu", tile_above: int = TILE_ABOVE) -> Vae:
    """`source` is `builtin`, or a hub id or folder that holds a VAE or a pipeline."""
    component = find_vae(source)
    if component is None:
        return _BuiltinVae(LatentSpace.builtin(), device)
    import diffusers

    space = LatentSpace.of(component)
    module = component.load(getattr(diffusers, component.kind), torch_dtype=torch.float32)
    return (_FrameVae if component.kind == "AutoencoderKL" else _VideoVae)(space, device, module, tile_above)
