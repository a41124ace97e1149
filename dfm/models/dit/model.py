"""DiT's forward pass over packs. The parameters are those of `DiTTransformer3DModel`, names included."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dfm.models.dit.architecture import EPS, DiTArchitecture
from dfm.models.dit.transformer import Attention, Modulation, TextEmbedder, TimeEmbedder, embed_positions
from dfm.models.layout import Inputs, Layout
from dfm.models.packed import PackedBlock, PackedModel, Stream
from dfm.models.plan import ParallelPlan

PLAN = ParallelPlan(
    {
        "attn1.to_q": "column",
        "attn1.to_k": "column",
        "attn1.to_v": "column",
        "attn1.to_out.0": "row",
        "attn2.to_q": "column",
        "attn2.to_k": "column",
        "attn2.to_v": "column",
        "attn2.to_out.0": "row",
        "ffn.net.0.proj": "column",
        "ffn.net.2": "row",
    }
)


class DiTBlock(PackedBlock):
    modulation: Modulation
    attn1: Attention
    attn2: Attention
    ffn: Any

    def compute(self, x: Tensor, context: Tensor, time: Tensor, layout: Layout) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2, shift3, scale3, gate3 = self.modulation(time[:, 0])  # [rows, D]
        x = layout.gated_add(x, self.self_attention(layout.branch(x, shift1, 1 + scale1), layout), gate1)
        x = layout.gated_add(x, self.cross_attention(layout.branch(x, shift2, 1 + scale2), context, layout), gate2)
        hidden = layout.gelu(self.ffn.net[0].proj(layout.branch(x, shift3, 1 + scale3)))
        return layout.gated_add(x, self.ffn.net[2](hidden), gate3)

    def self_attention(self, x: Tensor, layout: Layout) -> Tensor:
        attention = self.attn1
        out = layout.self_attention(
            lambda: layout.qk_norm(attention.to_q(x), attention.norm_q.weight, rope=True, per_head=True),
            lambda: layout.qk_norm(attention.to_k(x), attention.norm_k.weight, rope=True, per_head=True),
            lambda: layout.heads(attention.to_v(x)),
        )
        return attention.to_out[0](out)

    def cross_attention(self, x: Tensor, text: Tensor, layout: Layout) -> Tensor:
        attention = self.attn2

        def keys_and_values() -> tuple[Tensor, Tensor]:
            k = layout.qk_norm(attention.to_k(text), attention.norm_k.weight, per_head=True)
            return k, layout.heads(attention.to_v(text))

        q = layout.qk_norm(attention.to_q(x), attention.norm_q.weight, per_head=True)
        return attention.to_out[0](layout.text_attention(q, *layout.once(attention, keys_and_values)))


class PackedDiT(PackedModel):
    plan = PLAN
    head_members = ("modulation", "proj_out")

    patch_embedding: nn.Linear
    text_embedder: TextEmbedder
    time_embedder: TimeEmbedder
    modulation: Modulation
    proj_out: nn.Linear

    def __init__(self, architecture: DiTArchitecture) -> None:
        stock = architecture.stock_model()
        super().__init__(architecture, stock, map(DiTBlock, stock.blocks), EPS)

    def embed(self, inputs: Inputs, layout: Layout) -> Stream:
        pack, (timesteps, samples) = inputs.pack, inputs.modulation_rows()
        patches = self.patch_embedding(self.parallel.own_tokens(pack.tokens).to(self.dtype))
        positions = embed_positions(self.parallel.own_tokens(pack.positions), patches.shape[1])
        return Stream(
            patches + positions.to(self.dtype),
            layout.once(self, lambda: self.text_embedder(pack.text.to(self.dtype))),
            self.time_embedder(timesteps, pack.fps[samples]),
        )

    def head(self, x: Tensor, time: Tensor, layout: Layout) -> Tensor:
        shift, scale = self.modulation(time[:, 0])
        return self.proj_out(layout.modulate(x, shift, 1 + scale))

    def initial_moments(self, name: str, shape: torch.Size) -> tuple[float, float]:
        """adaLN-Zero: every block starts as the identity, and the prediction as zero."""
        if name.endswith(("bias", "modulation.up.weight", "proj_out.weight")):
            return 0.0, 0.0
        return (1.0, 0.0) if len(shape) == 1 else (0.0, math.sqrt(2 / sum(shape)))  # Xavier
