from typing import TYPE_CHECKING, Any, Literal, Self

from dfm.config.encoders import EncoderSpec
from dfm.errors import UserError
from dfm.models.architecture import Architecture

if TYPE_CHECKING:
    from dfm.models.packed import PackedModel

ADALN_RANK = 256
"""A narrower model uses its own width."""
SINUSOID_WIDTH = 256
EPS = 1e-6

_SIZES = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "latent_channels", "text_width")


class DiTArchitecture(Architecture):
    diffusers_class = "DiTTransformer3DModel"
    default_objective = "edm"

    family: Literal["dit"] = "dit"
    text_width: int = 1024

    def fitted_to(self, encoders: EncoderSpec) -> Self:
        if encoders.condition_channels:
            raise UserError(
                "the dataset was prepared for an image-to-video model, and DiT takes no first frame; "
                "prepare it with --vae and --text-encoder"
            )
        return super().fitted_to(encoders)

    @property
    def block_parameters(self) -> int:
        d, ffn = self.hidden_size, self.ffn_hidden_size
        return 8 * d * d + 2 * d * ffn + ffn + 9 * d + 4 * self.head_size + self._modulation_parameters(9)

    @property
    def outer_parameters(self) -> int:
        d, patch = self.hidden_size, 4 * self.latent_channels
        return d * (2 * patch + self.text_width + 2 * SINUSOID_WIDTH + d + 4) + patch + self._modulation_parameters(2)

    def _modulation_parameters(self, vectors: int) -> int:
        d = self.hidden_size
        return min(ADALN_RANK, d) * (1 + vectors) * d + vectors * d

    def flops(self, tokens: int) -> float:
        """Captions are not padded, so their cost varies. It is left out, which makes this a lower bound."""
        s, d = tokens, self.hidden_size
        block = 12 * s * d * d + 4 * s * d * self.ffn_hidden_size + 4 * s * s * d
        return 3 * (self.num_layers * block + 16 * self.latent_channels * s * d)

    @classmethod
    def from_diffusers(cls, config: dict[str, Any], pipeline: dict[str, Any]) -> Self:
        return cls(**{key: config[key] for key in _SIZES})

    def to_diffusers(self) -> dict[str, Any]:
        return self.model_dump(include=set(_SIZES))

    def stock_model(self) -> Any:
        from dfm.models.dit.transformer import DiTTransformer3DModel

        return DiTTransformer3DModel(**self.to_diffusers())

    def packed_model(self) -> "PackedModel":
        from dfm.models.dit.model import PackedDiT

        return PackedDiT(self)


def _dit(layers: int, width: int, heads: int) -> DiTArchitecture:
    return DiTArchitecture(num_layers=layers, hidden_size=width, ffn_hidden_size=4 * width, num_attention_heads=heads)


PRESETS = {
    "dit-s": _dit(12, 384, 6),
    "dit-b": _dit(12, 768, 12),
    "dit-l": _dit(24, 1024, 16),
    "dit-xl": _dit(28, 1152, 16),
}
