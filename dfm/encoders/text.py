"""Captions to unpadded embeddings."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dfm.config.encoders import BUILTIN, MAX_TEXT_TOKENS
from dfm.encoders import builtin
from dfm.encoders.sources import Component
from dfm.errors import UserError

BUILTIN_TEXT = "dfm-builtin"
CLASSES = {"t5": "T5EncoderModel", "umt5": "UMT5EncoderModel"}
_CAPTIONS_AT_ONCE = 16


class TextEncoder:
    """This base is the built-in text encoder."""

    @torch.no_grad()
    def encode(self, captions: Sequence[str]) -> list[Tensor]:
        """A [tokens, D] tensor on the CPU for each caption. Even "" has one token: the end, which a cut also keeps."""
        ids = [torch.tensor(row[:-1][: MAX_TEXT_TOKENS - 1] + row[-1:]) for row in map(self._token_ids, captions)]
        return [text for batch in batched(ids, _CAPTIONS_AT_ONCE) for text in self._embed(batch)]

    def cuts(self, caption: str) -> bool:
        """Whether the caption is longer than the encoder reads."""
        return len(self._token_ids(caption)) > MAX_TEXT_TOKENS

    def _token_ids(self, caption: str) -> list[int]:
        return builtin.token_ids(caption)

    def _embed(self, ids: Sequence[Tensor]) -> list[Tensor]:
        return [builtin.embed(row) for row in ids]


class _T5(TextEncoder):
    def __init__(self, tokenizer: Any, module: Any) -> None:
        self.tokenizer, self.module = tokenizer, module

    def _token_ids(self, caption: str) -> list[int]:
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean

        return self.tokenizer(prompt_clean(caption), verbose=False).input_ids

    def _embed(self, ids: Sequence[Tensor]) -> list[Tensor]:
        padded = pad_sequence(list(ids), batch_first=True, padding_value=self.tokenizer.pad_token_id)
        mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
        states = self.module(padded.to(self.module.device), mask.to(self.module.device)).last_hidden_state.cpu()
        return [state[: len(row)] for state, row in zip(states, ids, strict=True)]


def find_text_encoder(source: str | Path) -> Component | None:
    """None for the built-in text encoder, whether by name or in an exported pipeline."""
    encoder = None if source == BUILTIN else Component.find(source, "text_encoder")
    if encoder is None or encoder.kind == BUILTIN_TEXT:
        return None
    if encoder.kind not in CLASSES:
        raise UserError(
            f"{source} holds a {encoder.kind} model, which is not a supported text encoder; use a T5 or UMT5"
        )
    tokenizer_folder(encoder)
    return encoder


def tokenizer_folder(encoder: Component) -> Path:
    for folder in (encoder.folder, encoder.folder.parent / "tokenizer"):
        if (folder / "tokenizer.json").is_file() or (folder / "spiece.model").is_file():
            return folder
    raise UserError(f"{encoder.source} has no tokenizer; save it with the text encoder, or in tokenizer/ beside it")


def load_tokenizer(encoder: Component) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer_folder(encoder), trust_remote_code=False)


def load_text_encoder(
    source: str | Path, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
) -> TextEncoder:
    """`source` is `builtin`, or a hub id or folder that holds a T5, a UMT5 or a pipeline.

    By default a T5 runs in bf16 on a GPU, and in fp32 on a CPU.
    """
    component = find_text_encoder(source)
    if component is None:
        return TextEncoder()
    import transformers

    dtype = dtype or (torch.bfloat16 if torch.device(device).type == "cuda" else torch.float32)
    module = component.load(getattr(transformers, CLASSES[component.kind]), dtype=dtype)
    return _T5(load_tokenizer(component), module.to(device))
