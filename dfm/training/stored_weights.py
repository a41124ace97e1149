"""Read parameters out of either engine's checkpoints, without the engine and without running code from them."""

import math
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    FileSystemReader,
    HuggingFaceStorageReader,
    LoadPlan,
    Metadata,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from dfm.errors import UserError
from dfm.models.packed import Region
from dfm.training.run_folder import Location

_PLAIN_DATA = {
    "torch": {"Size"} | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "pathlib": {"PosixPath"},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not plain data")
        return super().find_class(module, name)


class SafeReader(FileSystemReader):
    """PyTorch's reader of distributed checkpoints, but for the unrestricted unpickling of `.metadata`."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        file = Path(self.path) / ".metadata"
        try:
            with file.open("rb") as stream:
                return _MetadataUnpickler(stream).load()
        except (pickle.UnpicklingError, EOFError, FileNotFoundError) as error:
            raise UserError(f"{file} was not loaded: {error}; use another checkpoint") from None


class _Into(DefaultLoadPlanner):
    """Reads into one plain tensor, wherever in the stored one it starts."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.tensor


class StoredWeights:
    def __init__(self, checkpoint: Path, location: Location) -> None:
        self.folder, self.prefix = checkpoint / location.folder, location.prefix
        self.reader = (
            SafeReader(self.folder) if location.storage == "dcp" else HuggingFaceStorageReader(str(self.folder))
        )
        with self._naming_damage():
            self.metadata = self.reader.read_metadata()
        self.reader.set_up_storage_reader(self.metadata, is_coordinator=True)

    def read(self, name: str, region: Region = ()) -> Tensor:
        key = self.prefix + name
        stored = self.metadata.state_dict_metadata.get(key)
        if not isinstance(stored, TensorStorageMetadata):
            raise UserError(f"{self.folder} lacks the parameter {name}; use another checkpoint")
        region = region or tuple(slice(0, extent) for extent in stored.size)
        wanted = ChunkStorageMetadata(
            offsets=torch.Size(part.start for part in region),
            sizes=torch.Size(part.stop - part.start for part in region),
        )
        tensor = torch.empty(wanted.sizes, dtype=torch.float32, device="cpu")
        parts = create_read_items_for_chunk_list(key, stored, [wanted])
        if sum(math.prod(part.lengths) for part in parts) != tensor.numel():
            raise UserError(f"{self.folder} lacks a part of {name}, so a file is missing; use another checkpoint")
        with self._naming_damage():
            self.reader.read_data(LoadPlan(parts), _Into(tensor)).wait()
        return tensor

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError, SafetensorError) as error:
            raise UserError(
                f"{self.folder} is damaged ({type(error).__name__}); restore it from a copy, "
                "or delete that checkpoint to go back to the one before"
            ) from None
