"""The work between a block's matmuls, each op in its one plain definition. All of it computes in fp32.

S is tokens, B the rows of a modulation table, H heads and D the head size. `owners` [S] never decreases.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def modulate(x: Tensor, shift: Tensor, gain: Tensor, owners: Tensor, eps: float) -> Tensor:
    """adaLN: LayerNorm of x [S, width], then each token's own row of shift and gain [B, width]."""
    normed = F.layer_norm(x.float(), x.shape[-1:], eps=eps)
    return torch.addcmul(shift.index_select(0, owners), normed, gain.index_select(0, owners)).to(x.dtype)


def gated_add(x: Tensor, y: Tensor, gate: Tensor, owners: Tensor) -> Tensor:
    """The residual x + gate * y, with each token's own row of gate [B, width]."""
    return torch.addcmul(x.float(), y.float(), gate.index_select(0, owners)).to(x.dtype)


def mean_square(x: Tensor) -> Tensor:
    """[S, H, D] -> [S, 1, 1]"""
    return x.float().square().mean((1, 2), keepdim=True)


def norm_rope(
    x: Tensor, gain: Tensor, rotation: Tensor | None, variance: Tensor | None, per_head: bool, eps: float
) -> Tensor:
    """RMSNorm of x [S, H, D] with gain [H, D], then RoPE by rotation [S, D / 2, (cos, sin)] if there is one.

    The norm spans each head or all of them. `variance` [S, 1, 1] replaces its statistic where other ranks hold heads.
    """
    y = x.float()
    if variance is None:
        variance = y.square().mean(2, keepdim=True) if per_head else mean_square(y)
    y = y * torch.rsqrt(variance + eps) * gain.float()
    if rotation is not None:
        even, odd = y.unflatten(2, (-1, 2)).unbind(3)
        cos, sin = rotation[:, None].unbind(3)
        y = torch.stack([even * cos - odd * sin, even * sin + odd * cos], 3).flatten(2)
    return y.to(x.dtype)


def precise_linear(linear: nn.Linear, x: Tensor) -> Tensor:
    """Keeps an fp32 input in fp32 when the weights are bf16."""
    dtype = torch.promote_types(x.dtype, linear.weight.dtype)
    return F.linear(x.to(dtype), linear.weight.to(dtype), None if linear.bias is None else linear.bias.to(dtype))


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def rope_rotation(positions: Tensor, head_size: int, theta: float = 10000.0) -> Tensor:
    """3D RoPE for positions [S, 3]: a third of each head turns with height, a third with width, the rest with time."""
    spatial = head_size // 6
    angles = []
    for axis, pairs in enumerate((head_size // 2 - 2 * spatial, spatial, spatial)):
        exponents = torch.arange(pairs, dtype=torch.float64, device=positions.device) / pairs
        angles.append(positions[:, axis, None] * theta**-exponents)
    angle = torch.cat(angles, 1)
    return torch.stack([angle.cos(), angle.sin()], 2).float()
