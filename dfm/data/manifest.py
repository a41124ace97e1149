"""What a prepared dataset says about itself. Everything here parses bytes, so the files may live anywhere.

dataset.json               `Manifest`; written last, so a folder without it is unfinished
index.npz                  `Index` of each split
empty_caption.safetensors  `text`: the embedding of "", for caption dropout
skipped.jsonl              a `Skipped` for each file left out
shards/*.tar               KEY.safetensors and KEY.json of each sample
.nv-meta/                  Energon's own metadata
"""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, JsonValue

from dfm.config.encoders import EncoderSpec
from dfm.errors import UserError
from dfm.formats import parse_record

FORMAT_VERSION = 1
MANIFEST = "dataset.json"
INDEX = "index.npz"
EMPTY_CAPTION = "empty_caption.safetensors"
SKIPPED = "skipped.jsonl"
VAL_SHARE = 0.02

type Split = Literal["train", "val"]
SPLITS: tuple[Split, ...] = ("train", "val")

ROW = np.dtype(
    [
        ("key", "S24"),
        ("shape", "<i4", 4),  # the latents' C, T, H, W
        ("text_tokens", "<i4"),  # of the longest caption
        ("captions", "<i4"),
        ("cut_captions", "<i4"),  # how many were longer than the text encoder reads
        ("checksum", "<u8"),
        ("stamp", "<u8"),  # the state of the source file and its captions when they were encoded
        ("shard", "<i4"),  # a place in `Index.shards`
        ("offset", "<i8"),  # where the sample's tar members start in the shard
        ("size", "<i8"),
    ]
)


def checksum(tensors: bytes, description: bytes) -> int:
    """The checksum of a sample, from the contents of its KEY.safetensors and KEY.json."""
    digest = hashlib.sha256(tensors)
    digest.update(description)
    return int.from_bytes(digest.digest()[:8])


def text_name(caption: int) -> str:
    """The name of a caption's embedding in KEY.safetensors: `text`, `text_1`, `text_2` and so on."""
    return f"text_{caption}" if caption else "text"


class Counts(BaseModel):
    train: int
    val: int
    skipped: int
    cut_captions: int


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    format_version: int = FORMAT_VERSION
    encoders: EncoderSpec
    settings: dict[str, JsonValue]
    """All else that decides what a file is encoded to. A dataset has one set of them."""
    source: str | None = None
    """The folder that the samples came from."""
    val_share: float
    counts: Counts
    fingerprint: str
    """Changes whenever a sample, a caption, their order or their split does."""

    @classmethod
    def parse(cls, content: bytes, dataset: object) -> Self:
        """Read the contents of dataset.json. `dataset` is its folder or URL, for messages."""
        return parse_record(cls, content, f"{dataset}/{MANIFEST}", "run `dfm prepare` with a new output folder")


@dataclass(frozen=True)
class Index:
    """The samples of one split, in Energon's order: enough to plan packs without opening a shard."""

    rows: np.ndarray  # [samples] of ROW
    sources: list[str]  # [samples]; the clips cut from one video share theirs
    shards: list[str]  # paths within the dataset

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def parse(cls, content: bytes, split: Split, dataset: object) -> Self:
        """Read one split from the contents of index.npz."""
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                return cls(arrays[split], **json.loads(arrays[f"{split}_names"].tobytes()))
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
            raise UserError(f"{dataset}/{INDEX} is damaged; copy it again, or prepare the dataset anew") from None


def dump_indexes(indexes: Mapping[Split, Index]) -> bytes:
    arrays: dict = {}
    for split, index in indexes.items():
        names = json.dumps({"sources": index.sources, "shards": index.shards}).encode()
        arrays |= {split: index.rows, f"{split}_names": np.frombuffer(names, np.uint8)}
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


@dataclass(frozen=True, order=True)
class Skipped:
    source: str
    reason: str


def parse_skipped(content: bytes) -> list[Skipped]:
    return [Skipped(**json.loads(line)) for line in content.splitlines()]


def dump_skipped(skipped: Iterable[Skipped]) -> bytes:
    lines = "".join(json.dumps(vars(item), ensure_ascii=False) + "\n" for item in skipped)
    return lines.encode(errors="backslashreplace")  # a file name that is not UTF-8 becomes a JSON escape
