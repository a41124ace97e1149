from typing import TYPE_CHECKING, Any, Literal, Self

from dfm.errors import UserError
from dfm.models.architecture import Architecture

if TYPE_CHECKING:
    from dfm.models.packed import PackedModel

TEXT_TOKENS = 512
"""Wan pads every caption with zeros to this length, and attends to the padding."""

_FIXED = {"patch_size": [1, 2, 2], "cross_attn_norm": True, "pos_embed_seq_len": None}


class WanArchitecture(Architecture):
    diffusers_class = "WanTransformer3DModel"
    default_objective = "flow"

    family: Literal["wan"] = "wan"
    freq_dim: int = 256
    eps: float = 1e-6

    @property
    def block_parameters(self) -> int:
        d, ffn = self.hidden_size, self.ffn_hidden_size
        return 8 * d * d + 2 * d * ffn + ffn + 21 * d + (2 * d * d + 3 * d if self.image_width else 0)

    @property
    def outer_parameters(self) -> int:
        d, image = self.hidden_size, self.image_width
        inputs = 4 * (2 * self.latent_channels + self.condition_channels) + self.freq_dim + self.text_width
        image_embedder = image * (image + d + 3) + 3 * d if image else 0
        return d * (inputs + 8 * d + 13) + 4 * self.latent_channels + image_embedder

    def flops(self, tokens: int) -> float:
        """Megatron-Bridge's count, in which every caption has 512 tokens."""
        s, t, d, ffn = tokens, TEXT_TOKENS, self.hidden_size, self.ffn_hidden_size
        block = 12 * s * d * d + 4 * s * d * ffn + 4 * s * s * d + 4 * t * d * d + 4 * s * t * d
        patches = 8 * (2 * self.latent_channels + self.condition_channels) * s * d
        return 3 * (self.num_layers * block + patches + 2 * t * (self.text_width * d + d * d))

    @classmethod
    def from_diffusers(cls, config: dict[str, Any], pipeline: dict[str, Any]) -> Self:
        for key, value in _FIXED.items():
            if config.get(key, value) != value:
                raise UserError(f"this Wan variant has {key}={config[key]}, and only {key}={value} is supported")
        latent_channels = config["out_channels"] or config["in_channels"]
        return cls(
            num_layers=config["num_layers"],
            hidden_size=config["num_attention_heads"] * config["attention_head_dim"],
            ffn_hidden_size=config["ffn_dim"],
            num_attention_heads=config["num_attention_heads"],
            latent_channels=latent_channels,
            text_width=config["text_dim"],
            condition_channels=config["in_channels"] - latent_channels,
            image_width=config.get("image_dim"),
            takes_first_frame=bool(pipeline.get("expand_timesteps")),
            freq_dim=config["freq_dim"],
            eps=config["eps"],
        )

    def to_diffusers(self) -> dict[str, Any]:
        return _FIXED | {
            "num_layers": self.num_layers,
            "num_attention_heads": self.num_attention_heads,
            "attention_head_dim": self.head_size,
            "ffn_dim": self.ffn_hidden_size,
            "in_channels": self.latent_channels + self.condition_channels,
            "out_channels": self.latent_channels,
            "text_dim": self.text_width,
            "image_dim": self.image_width,
            "added_kv_proj_dim": self.hidden_size if self.image_width else None,
            "freq_dim": self.freq_dim,
            "eps": self.eps,
        }

    def stock_model(self) -> Any:
        from diffusers import WanTransformer3DModel

        return WanTransformer3DModel(**self.to_diffusers())

    def packed_model(self) -> "PackedModel":
        from dfm.models.wan.model import PackedWan

        return PackedWan(self)


def _wan(layers: int, width: int, ffn: int, heads: int, **particulars: Any) -> WanArchitecture:
    return WanArchitecture(
        num_layers=layers, hidden_size=width, ffn_hidden_size=ffn, num_attention_heads=heads, **particulars
    )


PRESETS = {
    "wan-1.3b": _wan(30, 1536, 8960, 12),
    "wan-14b": _wan(40, 5120, 13824, 40),
    "wan-i2v-14b": _wan(40, 5120, 13824, 40, condition_channels=20, image_width=1280),
    "wan-ti2v-5b": _wan(30, 3072, 14336, 24, latent_channels=48, takes_first_frame=True),
}
