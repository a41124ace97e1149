"""The task encoder under Energon's own loaders."""

import io
import pickle
import tarfile
from itertools import islice

import pytest
import torch
from megatron import energon
from megatron.energon.errors import FatalSampleError

from dfm.data.task_encoder import PackingTaskEncoder
from tests.support.stored import EMPTY, SHAPES, numbered_sample, write_numbered


def stock_dataset(path, **options):
    return energon.get_train_dataset(
        path,
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=0),
        task_encoder=PackingTaskEncoder(30, torch.full((1, 5), EMPTY), caption_dropout=0.3, seed=0),
        batch_size=None,
        packing_buffer_size=10,
        shuffle_buffer_size=None,
        max_samples_per_sequence=None,
        **options,
    )


def test_energon_packs_every_sample_once(tmp_path):
    packs = list(energon.get_loader(stock_dataset(write_numbered(tmp_path / "data", 25, captions=2), repeat=False)))
    assert sorted(name for pack in packs for name in pack.names) == [f"{number:03d}.mp4" for number in range(25)]
    assert len(packs) < 12 and all(len(pack.tokens) <= 30 for pack in packs)
    assert set(torch.cat([pack.text for pack in packs]).flatten().tolist()) == {EMPTY, 0, 1}
    for pack in packs:
        for name, latents in zip(pack.names, pack.unpack(pack.tokens), strict=True):
            assert torch.equal(latents, numbered_sample(int(name[:3]), SHAPES[int(name[:3]) % 5]).latents)


def test_energon_resumes_exactly(tmp_path):
    path = write_numbered(tmp_path / "data", 25, captions=2)
    first, second = (energon.get_savable_loader(stock_dataset(path)) for _ in range(2))
    packs = iter(first)
    next(packs)
    state = first.save_state_rank()
    expected = [(pack.names, pack.text.tolist()) for pack in islice(packs, 12)]
    second.restore_state_rank(state)
    assert [(pack.names, pack.text.tolist()) for pack in islice(second, 12)] == expected


def test_a_bad_sample_stops_energon(tmp_path):
    path = write_numbered(tmp_path / "data", 5)
    (shard,) = path.glob("shards/*.tar")
    shard.write_bytes(shard.read_bytes().replace(b'"latents"', b'"patents"', 1))
    with pytest.raises(FatalSampleError):
        list(energon.get_loader(stock_dataset(path, repeat=False)))


def test_energon_unpickles_nothing(tmp_path):
    class Marks:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    path = write_numbered(tmp_path / "data", 1)
    (shard,) = path.glob("shards/*.tar")
    with tarfile.open(shard, "a") as archive:
        member, content = tarfile.TarInfo(archive.getnames()[-1].replace(".json", ".pickle")), pickle.dumps(Marks())
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    (path / ".nv-meta/index.sqlite").unlink()
    energon.BaseWebdatasetFactory.prepare_dataset(
        path, [f"shards/{shard.name}"], split_parts_ratio=[("train", 1.0)], workers=1
    )
    assert len(list(energon.get_loader(stock_dataset(path, repeat=False)))) == 1
    assert not (tmp_path / "ran").exists()
