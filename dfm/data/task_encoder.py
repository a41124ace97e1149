"""The Energon task encoder that turns stored samples into THD packs."""

import json
from collections.abc import Sequence

import safetensors.torch
from megatron import energon
from torch import Tensor

from dfm.data import packing
from dfm.data.manifest import text_name
from dfm.data.staging import EncodedSample
from dfm.grid import token_count
from dfm.pack import Pack, Sample
from dfm.seeds import derive_seed


def deserialise(tensors: bytes, description: bytes) -> EncodedSample:
    """Read the contents of a sample's KEY.safetensors and KEY.json."""
    values, fields = safetensors.torch.load(tensors), json.loads(description)
    captions = fields.get("captions", [fields["caption"]])
    return EncodedSample(
        source=fields["source"],
        latents=values["latents"],
        captions=captions,
        texts=[values[text_name(number)] for number in range(len(captions))],
        fps=fields["fps"],
        condition=values.get("condition"),
        image=values.get("image"),
    )


@energon.edataclass
class StoredSample(energon.Sample):
    """A sample with all its captions."""

    content: EncodedSample


@energon.edataclass
class CaptionedSample(energon.Sample):
    """A sample with the one caption that it trains on this time."""

    content: Sample

    @property
    def tokens(self) -> int:
        return token_count(self.content.latents.shape)


@energon.stateless
def _cook(members: dict) -> StoredSample:
    content = deserialise(members["safetensors"], members["json"])
    return StoredSample(**energon.basic_sample_keys(members), content=content)


class PackingTaskEncoder(energon.TaskEncoder):
    """Packs of at most `pack_tokens`. Without a `seed`, as in validation, every sample takes its first caption."""

    cookers = (energon.Cooker(_cook),)
    decoder = None  # Energon's decoder would unpickle any member named .pth or .pickle
    __default_failure_tolerance__ = 1  # Energon would skip up to 100 bad samples in a row

    def __init__(
        self, pack_tokens: int, empty_text: Tensor, *, caption_dropout: float = 0.0, seed: int | None = None
    ) -> None:
        super().__init__()
        self.pack_tokens, self.empty_text = pack_tokens, empty_text
        self.caption_dropout, self.seed = caption_dropout, seed

    @energon.stateless
    def encode_sample(self, sample: StoredSample, turn: Sequence[int] | None = None) -> CaptionedSample:
        """Draw the caption. `turn` tells this use of the sample from every other; Energon's loaders leave it out."""
        stored = sample.content
        text = stored.texts[0]
        if self.seed is not None:
            if turn is None:
                turn = energon.WorkerConfig.active_worker_config.global_worker_id(), self.current_sample_index
            text = stored.texts[derive_seed(self.seed, "caption", *turn) % len(stored.texts)]
            if derive_seed(self.seed, "caption dropout", *turn) < self.caption_dropout * 2**64:
                text = self.empty_text
        content = Sample(stored.source, stored.latents, text, stored.fps, stored.condition, stored.image)
        return CaptionedSample.derive_from(sample, content=content)

    def select_samples_to_pack[T: packing.HasTokens](self, samples: list[T]) -> list[list[T]]:
        """Only lengths count, so entries of an index do as well as samples that have been read."""
        return packing.select(samples, self.pack_tokens)

    @energon.stateless
    def pack_selected_samples(self, samples: list[CaptionedSample]) -> Pack:
        return Pack.of([sample.content for sample in samples])
