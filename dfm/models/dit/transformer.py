"""DiT (arXiv 2212.09748) with cross-attention to text and 3D positions, as a plain batched Diffusers model.

Exported pipelines name this module and its model: don't move them. Training runs `PackedDiT` over the same parameters.
B is samples, S tokens, D the width and H heads.
"""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.loaders import PeftAdapterMixin
from diffusers.models.attention import FeedForward
from diffusers.models.embeddings import get_timestep_embedding as sinusoid
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from einops import rearrange
from torch import Tensor, nn

from dfm.models.dit.architecture import ADALN_RANK, EPS, SINUSOID_WIDTH
from dfm.ops.pointwise import precise_linear


def axis_widths(width: int) -> tuple[int, int, int]:
    """Even shares of a width for time, rows and columns. Time takes what is left over."""
    side = 2 * (width // 6)
    return width - 2 * side, side, side


def embed_positions(positions: Tensor, width: int) -> Tensor:
    """[S, 3] -> [S, width]"""
    return torch.cat([sinusoid(*axis) for axis in zip(positions.T, axis_widths(width), strict=True)], 1)


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """RoPE: each pair in x [B, H, S, D / H] is a complex number that turns with one axis of the token's position."""
    rates = [1e4 ** -(torch.arange(0, n, 2, device=x.device).double() / n) for n in axis_widths(x.shape[-1])]
    angles = torch.cat([torch.outer(*axis) for axis in zip(positions.T, rates, strict=True)], 1)
    pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2).to(x.dtype)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return (F.layer_norm(x.to(shift.dtype), x.shape[-1:], eps=EPS) * (1 + scale) + shift).to(x.dtype)


class PreciseLinear(nn.Linear):
    forward = precise_linear  # type: ignore[assignment]


class TimeEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear_1, self.linear_2 = PreciseLinear(2 * SINUSOID_WIDTH, width), PreciseLinear(width, width)

    def forward(self, timestep: Tensor, fps: Tensor) -> Tensor:
        """[B], [B] -> [B, 1, D]"""
        waves = torch.cat([sinusoid(timestep, SINUSOID_WIDTH), sinusoid(fps, SINUSOID_WIDTH)], 1)
        return self.linear_2(F.silu(self.linear_1(waves)))[:, None]


class TextEmbedder(nn.Linear):
    def forward(self, text: Tensor) -> Tensor:
        """Text encoders differ in scale, so their output is normalised first."""
        return super().forward(F.rms_norm(text, text.shape[-1:], eps=EPS))


class Modulation(nn.Module):
    """adaLN's shifts, scales and gates, from the time embedding through a low-rank bottleneck."""

    def __init__(self, width: int, vectors: int) -> None:
        super().__init__()
        rank = min(ADALN_RANK, width)
        self.down, self.up = PreciseLinear(width, rank, bias=False), PreciseLinear(rank, vectors * width)

    def forward(self, time: Tensor) -> tuple[Tensor, ...]:
        return self.up(self.down(F.silu(time))).split(time.shape[-1], -1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.norm_q, self.norm_k = (nn.RMSNorm(width // heads, EPS) for _ in range(2))
        self.to_out = nn.Sequential(nn.Linear(width, width))  # `to_out.0`, as LoRA tools for Diffusers expect

    def forward(self, x: Tensor, source: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        projections = self.to_q(x), self.to_k(source), self.to_v(source)
        q, k, v = (rearrange(part, "b s (h d) -> b h s d", h=self.heads) for part in projections)
        q, k = self.norm_q(q), self.norm_k(k)
        if positions is not None:
            q, k = rotate(q, positions), rotate(k, positions)
        return self.to_out(rearrange(F.scaled_dot_product_attention(q, k, v, mask), "b h s d -> b s (h d)"))


class Block(nn.Module):
    def __init__(self, width: int, ffn_width: int, heads: int) -> None:
        super().__init__()
        self.modulation = Modulation(width, 9)
        self.attn1, self.attn2 = Attention(width, heads), Attention(width, heads)
        self.ffn = FeedForward(width, inner_dim=ffn_width, activation_fn="gelu-approximate")

    def forward(self, x: Tensor, text: Tensor, time: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2, shift3, scale3, gate3 = self.modulation(time)  # [B, 1, D]
        normed = modulate(x, shift1, scale1)
        x = (x + gate1 * self.attn1(normed, normed, positions)).to(x.dtype)
        x = (x + gate2 * self.attn2(modulate(x, shift2, scale2), text, mask=mask)).to(x.dtype)
        return (x + gate3 * self.ffn(modulate(x, shift3, scale3))).to(x.dtype)


class DiTTransformer3DModel(ModelMixin, ConfigMixin, PeftAdapterMixin):
    @register_to_config
    def __init__(
        self,
        num_layers: int,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        latent_channels: int,
        text_width: int,
    ) -> None:
        super().__init__()
        self.patch_embedding = nn.Linear(4 * latent_channels, hidden_size)
        self.text_embedder = TextEmbedder(text_width, hidden_size)
        self.time_embedder = TimeEmbedder(hidden_size)
        self.blocks = nn.ModuleList(Block(hidden_size, ffn_hidden_size, num_attention_heads) for _ in range(num_layers))
        self.modulation = Modulation(hidden_size, 2)
        self.proj_out = nn.Linear(hidden_size, 4 * latent_channels)

    def forward(
        self,
        hidden_states: Tensor,  # [B, C, T, height, width]
        timestep: Tensor,  # [B] in fp32
        encoder_hidden_states: Tensor,  # [B, text tokens, text width]
        fps: Tensor,  # [B]
        encoder_attention_mask: Tensor | None = None,  # [B, text tokens], false on padding
        return_dict: bool = True,
    ) -> Any:
        patches = rearrange(hidden_states, "b c t (h y) (w x) -> b t h w (y x c)", y=2, x=2)
        frames, rows, columns = grid = patches.shape[1:4]
        positions = torch.cartesian_prod(*(torch.arange(extent, device=patches.device) for extent in grid))  # [S, 3]
        x = self.patch_embedding(patches.flatten(1, 3))  # [B, S, D]
        x = x + embed_positions(positions, x.shape[-1]).to(x.dtype)
        text, time = self.text_embedder(encoder_hidden_states), self.time_embedder(timestep, fps)
        mask = None if encoder_attention_mask is None else encoder_attention_mask[:, None, None].bool()
        for block in self.blocks:
            x = block(x, text, time, positions, mask)
        x = self.proj_out(modulate(x, *self.modulation(time)))
        sample = rearrange(x, "b (t h w) (y x c) -> b c t (h y) (w x)", t=frames, h=rows, w=columns, y=2, x=2)
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)
