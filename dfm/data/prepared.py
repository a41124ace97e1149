"""A prepared dataset, opened for reading. Nothing here imports PyTorch."""

import io
import posixpath
import tarfile
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dfm.data import storage
from dfm.data.manifest import INDEX, MANIFEST, SPLITS, Index, Manifest, Split, checksum
from dfm.errors import UserError


class PreparedDataset:
    def __init__(self, location: str) -> None:
        self.location = location
        try:
            self.manifest = Manifest.parse(storage.read(f"{location}/{MANIFEST}"), location)
        except FileNotFoundError:
            raise UserError(
                f"{location} is not a prepared dataset (it has no {MANIFEST}); check the path, or make one with "
                "`dfm prepare` or `dfm import-dataset`"
            ) from None
        content = self.read(INDEX)
        self.indexes = {split: Index.parse(content, split, location) for split in SPLITS}

    def read(self, file: str, offset: int = 0, size: int | None = None) -> bytes:
        if posixpath.normpath(file).startswith(("/", "..")):
            raise UserError(f"{self.location}/{INDEX} names {file}, outside the dataset; prepare the dataset anew")
        try:
            return storage.read(f"{self.location}/{file}", offset, size)
        except FileNotFoundError:
            raise UserError(f"{self.location}/{file} is missing; copy it again, or prepare the dataset anew") from None


@dataclass(frozen=True)
class StoredSplit:
    """The samples of one split of a dataset, by their number."""

    dataset: PreparedDataset
    split: Split

    @property
    def index(self) -> Index:
        return self.dataset.indexes[self.split]

    def __len__(self) -> int:
        return len(self.index)

    @property
    def shapes(self) -> NDArray[np.int64]:
        """[samples, 3]: the latents' T, H, W."""
        return self.index.rows["shape"][:, 1:].astype(np.int64)

    def name(self, number: int) -> str:
        """The source file, with `#N` after it for all but the first of the clips cut from it."""
        clip = int(self.index.rows["key"][number].rpartition(b"-")[2])
        return self.index.sources[number] + (f"#{clip}" if clip else "")

    def members(self, number: int) -> tuple[bytes, bytes]:
        """The contents of a sample's KEY.safetensors and KEY.json, checked against the index."""
        row = self.index.rows[number]
        shard = self.index.shards[row["shard"]]
        content = self.dataset.read(shard, int(row["offset"]), int(row["size"]))
        with suppress(tarfile.TarError, ValueError), tarfile.TarFile(fileobj=io.BytesIO(content)) as archive:
            tensors, description = (file.read() for file in map(archive.extractfile, archive) if file)
            if checksum(tensors, description) == int(row["checksum"]):
                return tensors, description
        raise UserError(
            f"shard {self.dataset.location}/{shard} is corrupt at sample {self.name(number)}; "
            "copy it again, or delete it and run `dfm prepare` again"
        )
