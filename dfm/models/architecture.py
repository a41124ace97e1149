"""A model's sizes, without its weights. Nothing here imports torch, so mistakes in a config are reported at once."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict

from dfm.config.encoders import EncoderSpec

if TYPE_CHECKING:
    from dfm.models.packed import PackedModel


class Architecture(BaseModel, ABC):
    """One subclass for each model family. Run folders store it, so its field names are part of their format."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    diffusers_class: ClassVar[str]
    default_objective: ClassVar[Literal["flow", "edm"]]

    family: str
    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    latent_channels: int = 16
    text_width: int = 4096
    condition_channels: int = 0
    image_width: int | None = None
    takes_first_frame: bool = False
    """Whether a clip's first latent frame can be given clean, at timestep 0, to animate an image."""

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def fitted_to(self, encoders: EncoderSpec) -> Self:
        """With the input and output widths of a dataset's encoders."""
        return self.model_copy(update=encoders.model_dump(include=set(ENCODER_WIDTHS)))

    def mock_encoders(self) -> EncoderSpec:
        widths = self.model_dump(include=set(ENCODER_WIDTHS))
        return EncoderSpec(vae=None, text_encoder=None, time_stride=4, space_stride=8, **widths)

    @property
    @abstractmethod
    def block_parameters(self) -> int: ...

    @property
    @abstractmethod
    def outer_parameters(self) -> int:
        """Those outside the blocks."""

    @abstractmethod
    def flops(self, tokens: int) -> float:
        """Model FLOPs of one sample's forward and backward pass, without recomputation."""

    @classmethod
    @abstractmethod
    def from_diffusers(cls, config: dict[str, Any], pipeline: dict[str, Any]) -> Self:
        """From the transformer's `config.json` and the pipeline's `model_index.json`."""

    @abstractmethod
    def to_diffusers(self) -> dict[str, Any]:
        """The arguments of the Diffusers class."""

    @abstractmethod
    def stock_model(self) -> Any:
        """A new Diffusers model."""

    @abstractmethod
    def packed_model(self) -> "PackedModel":
        """A new model with the same parameters, which runs packs."""


ENCODER_WIDTHS = ("latent_channels", "text_width", "condition_channels", "image_width")
