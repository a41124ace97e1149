"""Checkpoints in PyTorch's distributed format, with each tensor under its parameter's name and in its full shape.

Bridge's own loader unpickles files and instantiates the classes that they name, and its one format that fits any layout
gathers the whole optimizer state onto every rank. Here a rank writes and reads only its shards, as plain tensors.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from dfm import ranks
from dfm.megatron.optimizer import MOMENTS, ShardedAdamW
from dfm.models.build import Weights
from dfm.training.run_folder import Checkpoint, Location
from dfm.training.stored_weights import StoredWeights

WEIGHTS, EMA = Location(storage="dcp", prefix="model."), Location(storage="dcp", prefix="ema.")
_ADAM = Location(storage="dcp", prefix="optimizer.")
_MOMENTS = {key: Location(storage="dcp", prefix=f"{_ADAM.prefix}{key}.") for key in MOMENTS}


def save(optimizer: ShardedAdamW, folder: Path) -> None:
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # copying ahead pins that much host memory for good
    dcp.save({}, storage_writer=writer, planner=_PiecePlanner(list(_pieces(optimizer))))


def load(optimizer: ShardedAdamW, checkpoint: Checkpoint, frozen: Weights) -> None:
    optimizer.load_weights(StoredWeights(checkpoint.path, checkpoint.record.weights), frozen)
    for key, location in _MOMENTS.items():
        optimizer.fill(optimizer.state_of(key), StoredWeights(checkpoint.path, location))
    updates = StoredWeights(checkpoint.path, _ADAM).read("step").item()
    for count in optimizer.state_of("step"):
        count.fill_(updates)
    if optimizer.ema and checkpoint.record.ema:
        optimizer.fill(optimizer.ema, StoredWeights(checkpoint.path, checkpoint.record.ema))


def _pieces(optimizer: ShardedAdamW) -> Iterator[tuple[WriteItem, Tensor]]:
    sections = [(WEIGHTS, optimizer.masters), (EMA, optimizer.ema or [])]
    sections += [(location, optimizer.state_of(key)) for key, location in _MOMENTS.items()]
    for location, tensors in sections:
        for shard, tensor in zip(optimizer.shards, tensors, strict=False):
            for region, piece in shard.pieces(tensor) if shard.is_original else ():
                offsets = torch.Size(part.start for part in region)
                yield _write_item(location.prefix + shard.name, shard.full_shape, offsets, piece), piece
    if ranks.rank() == 0:  # Adam's count, which leaves out skipped steps
        count = optimizer.state_of("step")[0].view(1)
        yield _write_item(f"{_ADAM.prefix}step", count.shape, torch.Size([0]), count), count


def _write_item(key: str, full_shape: torch.Size, offsets: torch.Size, piece: Tensor) -> WriteItem:
    chunk = dcp.ChunkStorageMetadata(offsets, piece.shape)
    data = TensorWriteData(chunk, TensorProperties(piece.dtype), full_shape)
    return WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data)


class _PiecePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: list[tuple[WriteItem, Tensor]]) -> None:
        super().__init__(flatten_state_dict=False)
        self.items = [item for item, _ in pieces]
        self.tensors = {item.index: tensor for item, tensor in pieces}

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self.items)

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self.tensors[index]
