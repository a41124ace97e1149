"""The built-in pair as pipeline components. Exported pipelines name this module and its classes: don't move them."""

from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.autoencoders.vae import DecoderOutput, IdentityDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizer
from transformers.modeling_outputs import BaseModelOutput

from dfm.encoders import builtin


def _anchor() -> nn.Parameter:
    """Both libraries find a model's device and dtype from its first parameter, so a model needs one."""
    return nn.Parameter(torch.zeros(1), requires_grad=False)


class BuiltinVae(ModelMixin, ConfigMixin):
    """Has the interface of `AutoencoderKLWan`."""

    @register_to_config
    def __init__(
        self,
        z_dim: int = builtin.CHANNELS,
        scale_factor_temporal: int = builtin.TIME_STRIDE,
        scale_factor_spatial: int = builtin.SPACE_STRIDE,
        latents_mean: tuple[float, ...] = (0.0,) * builtin.CHANNELS,
        latents_std: tuple[float, ...] = (builtin.PIXEL_STD,) * builtin.CHANNELS,
    ) -> None:
        super().__init__()
        self.anchor = _anchor()

    def encode(self, x: Tensor, return_dict: bool = True) -> Any:
        output = AutoencoderKLOutput(latent_dist=IdentityDistribution(builtin.box_encode(x)))
        return output if return_dict else output.to_tuple()

    def decode(self, z: Tensor, return_dict: bool = True) -> Any:
        output = DecoderOutput(sample=builtin.box_decode(z))
        return output if return_dict else output.to_tuple()


class BuiltinTextConfig(PretrainedConfig):
    model_type = "dfm-builtin"


class BuiltinTextEncoder(PreTrainedModel):
    config_class = BuiltinTextConfig

    def __init__(self, config: BuiltinTextConfig) -> None:
        super().__init__(config)
        self.anchor = _anchor()
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=builtin.embed(input_ids).to(self.dtype))


class BuiltinTokenizer(PreTrainedTokenizer):
    """An id is a word's hash, so there is no vocabulary, and no way back from ids to words."""

    vocab_size = 0
    _PAD = " "

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"pad_token": self._PAD, **kwargs})

    def get_vocab(self) -> dict[str, int]:
        return {self._PAD: builtin.END}

    def tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return builtin.words(text)

    def _convert_token_to_id(self, token: str) -> int:
        return builtin.word_id(token)

    def build_inputs_with_special_tokens(self, token_ids_0: list[int], token_ids_1: None = None) -> list[int]:
        return [*token_ids_0, builtin.END]

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str, ...]:
        return ()
