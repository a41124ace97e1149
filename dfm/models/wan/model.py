"""Wan's forward pass over packs. The parameters are those of Diffusers' `WanTransformer3DModel`, names included."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from dfm.models.layout import Inputs, Layout
from dfm.models.packed import PackedBlock, PackedModel, Stream
from dfm.models.plan import ParallelPlan
from dfm.models.wan.architecture import TEXT_TOKENS, WanArchitecture
from dfm.ops.pointwise import precise_linear

PLAN = ParallelPlan(
    {
        "attn1.to_q": "column",
        "attn1.to_k": "column",
        "attn1.to_v": "column",
        "attn1.norm_q": "gain",
        "attn1.norm_k": "gain",
        "attn1.to_out.0": "row",
        "attn2.to_q": "column",
        "attn2.to_k": "column",
        "attn2.to_v": "column",
        "attn2.add_k_proj": "column",
        "attn2.add_v_proj": "column",
        "attn2.norm_q": "gain",
        "attn2.norm_k": "gain",
        "attn2.norm_added_k": "gain",
        "attn2.to_out.0": "row",
        "ffn.net.0.proj": "column",
        "ffn.net.2": "row",
    }
)


class WanBlock(PackedBlock):
    attn1: Any
    attn2: Any
    ffn: Any
    norm2: nn.LayerNorm
    scale_shift_table: nn.Parameter

    def compute(self, x: Tensor, context: Tensor, time: Tensor, layout: Layout) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = (self.scale_shift_table + time[:, :6]).unbind(1)  # [rows, width]
        x = layout.gated_add(x, self.self_attention(layout.branch(x, shift1, 1 + scale1), layout), gate1)
        x = x + self.cross_attention(layout.branch(x, self.norm2.bias, self.norm2.weight), context, layout)
        hidden = layout.gelu(self.ffn.net[0].proj(layout.branch(x, shift2, 1 + scale2)))
        return layout.gated_add(x, self.ffn.net[2](hidden), gate2)

    def self_attention(self, x: Tensor, layout: Layout) -> Tensor:
        attention = self.attn1
        out = layout.self_attention(
            lambda: layout.qk_norm(attention.to_q(x), attention.norm_q.weight, rope=True),
            lambda: layout.qk_norm(attention.to_k(x), attention.norm_k.weight, rope=True),
            lambda: layout.heads(attention.to_v(x)),
        )
        return attention.to_out[0](out)

    def cross_attention(self, x: Tensor, context: Tensor, layout: Layout) -> Tensor:
        attention = self.attn2
        text, image = context.split(layout.context_lengths)

        def keys_and_values(rows: Tensor, to_k: nn.Module, norm: nn.RMSNorm, to_v: nn.Module) -> tuple[Tensor, Tensor]:
            return layout.once(to_k, lambda: (layout.qk_norm(to_k(rows), norm.weight), layout.heads(to_v(rows))))

        q = layout.qk_norm(attention.to_q(x), attention.norm_q.weight)
        out = layout.text_attention(q, *keys_and_values(text, attention.to_k, attention.norm_k, attention.to_v))
        if attention.add_k_proj is not None:
            k, v = keys_and_values(image, attention.add_k_proj, attention.norm_added_k, attention.add_v_proj)
            out = out + layout.image_attention(q, k, v)
        return attention.to_out[0](out)


class PackedWan(PackedModel):
    plan = PLAN
    head_members = ("scale_shift_table", "proj_out")
    padded_text = TEXT_TOKENS

    patch_embedding: nn.Conv3d
    condition_embedder: Any
    scale_shift_table: nn.Parameter
    proj_out: nn.Linear

    def __init__(self, architecture: WanArchitecture) -> None:
        stock = architecture.stock_model()
        del stock.rope  # its tables serve one grid at a time; `Layout` turns each token by its own position
        super().__init__(architecture, stock, map(WanBlock, stock.blocks), architecture.eps)

    def embed(self, inputs: Inputs, layout: Layout) -> Stream:
        return Stream(
            self.embed_patches(inputs),
            layout.once(self, lambda: self.embed_context(inputs, layout)),
            self.embed_time(inputs),
        )

    def embed_patches(self, inputs: Inputs) -> Tensor:
        pack, patch = inputs.pack, math.prod(self.patch_embedding.kernel_size)
        parts = [self.parallel.own_tokens(part) for part in (pack.tokens, pack.condition) if part is not None]
        patches = torch.cat([rearrange(part, "s (p c) -> s c p", p=patch) for part in parts], 1)  # the kernel's order
        weight, bias = self.patch_embedding.weight, self.patch_embedding.bias
        return F.linear(patches.flatten(1).to(self.dtype), weight.flatten(1), bias)

    def embed_context(self, inputs: Inputs, layout: Layout) -> Tensor:
        text = self.condition_embedder.text_embedder(layout.text_rows(inputs.pack).to(self.dtype))
        if inputs.pack.image is None:
            return text
        return torch.cat([text, self.condition_embedder.image_embedder(inputs.pack.image.to(self.dtype)).flatten(0, 1)])

    def embed_time(self, inputs: Inputs) -> Tensor:
        """[rows, 7, width]: six vectors that modulate the blocks, and the embedding itself for the head."""
        embedder, mlp = self.condition_embedder, self.condition_embedder.time_embedder
        sinusoid = embedder.timesteps_proj(inputs.modulation_rows()[0])
        embedding = precise_linear(mlp.linear_2, F.silu(precise_linear(mlp.linear_1, sinusoid)))
        return torch.cat([precise_linear(embedder.time_proj, F.silu(embedding)), embedding], 1).unflatten(1, (7, -1))

    def head(self, x: Tensor, time: Tensor, layout: Layout) -> Tensor:
        shift, scale = (self.scale_shift_table + time[:, 6:]).unbind(1)
        return self.proj_out(layout.modulate(x, shift, 1 + scale))  # [own tokens, patch * C], channel-last

    def initial_moments(self, name: str, shape: torch.Size) -> tuple[float, float]:
        if name.endswith("bias") or name.startswith("proj_out"):
            return 0.0, 0.0
        if len(shape) == 1:
            return 1.0, 0.0
        if name.endswith("scale_shift_table"):
            return 0.0, shape[-1] ** -0.5
        if ".text_embedder." in name or ".time_embedder." in name:
            return 0.0, 0.02
        return 0.0, math.sqrt(2 / (shape[0] + math.prod(shape[1:])))  # Xavier
