"""Encoded samples wait here until all are done. Each process appends to its own files, so a kill loses little."""

import io
import json
import os
import tarfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
from torch import Tensor

from dfm.data.manifest import checksum, text_name
from dfm.seeds import derive_seed

STAGING = ".staging"


@dataclass(frozen=True)
class EncodedSample:
    """One image or clip with all its captions, as it is stored."""

    source: str
    latents: Tensor  # [C, T, H, W], normalised
    captions: Sequence[str]
    texts: Sequence[Tensor]  # [tokens, D] for each caption, unpadded
    fps: float = 16.0
    condition: Tensor | None = None  # [C', T, H, W]
    image: Tensor | None = None  # [image tokens, D']
    cut_captions: int = 0
    details: dict[str, object] = field(default_factory=dict)  # more fields for KEY.json

    def serialise(self) -> tuple[bytes, bytes]:
        """The contents of KEY.safetensors and KEY.json."""
        tensors = {"latents": self.latents, "condition": self.condition, "image": self.image}
        tensors |= {text_name(number): text for number, text in enumerate(self.texts)}
        description = {"source": self.source, "caption": self.captions[0], "fps": self.fps, **self.details}
        if len(self.captions) > 1:
            description["captions"] = list(self.captions)
        # safetensors refuses views, and tensors that share memory.
        owned = {name: value.cpu().contiguous().clone() for name, value in tensors.items() if value is not None}
        return safetensors.torch.save(owned), json.dumps(description, ensure_ascii=False).encode()


class Stored(NamedTuple):
    """A sample on disk. After `source`, these are the fields of the index's `ROW`."""

    source: str
    key: str
    shape: Sequence[int]
    text_tokens: int
    captions: int
    cut_captions: int
    checksum: int
    stamp: int
    file: str  # a staging file or a shard, within the dataset
    offset: int
    size: int


class Stage:
    """One process's tar members, and its journal of the sources that are complete in them."""

    def __init__(self, dataset: Path) -> None:
        self._file = f"{STAGING}/{uuid.uuid4().hex}.members"
        self._members = (dataset / self._file).open("wb")
        self._journal = (dataset / self._file).with_suffix(".journal").open("w")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._members.close()
        self._journal.close()

    def add(self, sample: EncodedSample, clip: int, stamp: int = 0) -> Stored:
        """Store a source's clip number `clip`."""
        key = f"{derive_seed(sample.source):016x}-{clip:07d}"
        tensors, description = sample.serialise()
        offset = self._members.tell()
        archive = tarfile.TarFile(fileobj=self._members, mode="w")  # never closed, which would end the archive
        for suffix, content in (("safetensors", tensors), ("json", description)):
            member = tarfile.TarInfo(f"{key}.{suffix}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        return Stored(
            source=sample.source,
            key=key,
            shape=tuple(sample.latents.shape),
            text_tokens=max(map(len, sample.texts)),
            captions=len(sample.texts),
            cut_captions=sample.cut_captions,
            checksum=checksum(tensors, description),
            stamp=stamp,
            file=self._file,
            offset=offset,
            size=self._members.tell() - offset,
        )

    def commit(self, sources: Sequence[Sequence[Stored]]) -> None:
        """Record that these sources, each given as all its clips, need not be encoded again."""
        self._members.flush()
        os.fsync(self._members.fileno())  # the journal must not outlive the data in a power cut
        self._journal.writelines(json.dumps(clips) + "\n" for clips in sources)
        self._journal.flush()


def committed(dataset: Path) -> Iterator[list[Stored]]:
    """The clips of each source that any process has committed."""
    for journal in sorted((dataset / STAGING).glob("*.journal")):
        with journal.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # a kill may have cut the last line short
                    yield [Stored(*fields) for fields in json.loads(line)]
