import json
import tarfile

import pytest
import torch
from megatron.energon import WorkerConfig
from megatron.energon.dataset_config import get_dataset_from_config

from dfm.data import manifest, shards
from dfm.data.manifest import Index, Manifest, Skipped
from dfm.data.shards import write_dataset
from dfm.data.staging import EncodedSample
from dfm.encoders import describe
from dfm.errors import UserError
from tests.support.clips import read_samples


def sample(number, caption="a"):
    texts = [torch.ones(length, 64) for length in (2, 3)]
    return EncodedSample(
        f"{number:03}.mp4", torch.full((12, 1 + number % 3, 2, 4), 1.0 * number), [caption, "b"], texts
    )


def write(folder, samples, **options):
    return write_dataset(folder, samples, describe("builtin"), empty_text=torch.zeros(1, 64), **options)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 30_000)


@pytest.mark.parametrize("split", manifest.SPLITS)
def test_the_index_lists_the_shards_in_energons_order(tmp_path, split):
    write(tmp_path, map(sample, range(40)), val_share=0.4)
    index = Index.parse((tmp_path / manifest.INDEX).read_bytes(), split, tmp_path)
    workers = WorkerConfig.default_worker_config()
    energon = get_dataset_from_config(tmp_path, split_part=split, training=False, worker_config=workers)
    assert len(energon) == len(index)
    assert len(energon.shards) > 1
    members = []
    for shard in energon.shards:
        with tarfile.open(tmp_path / shard.name) as archive:
            members += [(shard.name, member, archive.extractfile(member).read()) for member in archive]
    for row, source, (shard, member, tensors), (*_, description) in zip(
        index.rows, index.sources, members[::2], members[1::2], strict=True
    ):
        assert (member.name, member.offset) == (f"{row['key'].decode()}.safetensors", row["offset"])
        assert (shard, json.loads(description)["source"]) == (index.shards[row["shard"]], source)
        assert row["checksum"] == manifest.checksum(tensors, description)
        assert (*row["shape"], row["text_tokens"], row["captions"]) == (12, 1 + int(source[:3]) % 3, 2, 4, 3, 2)


def test_more_data_moves_no_sample_and_changes_few_shards(tmp_path):
    for count in (60, 61):
        write(tmp_path / str(count), map(sample, range(count)), val_share=0.3)
    before, after = ({item["source"] for item in read_samples(tmp_path / name, "val")} for name in ("60", "61"))
    assert 8 < len(before) < 30
    assert before == after - {"060.mp4"}
    before, after = ({file.name for file in (tmp_path / name).glob("shards/*.tar")} for name in ("60", "61"))
    assert len(after - before) == 1


def test_train_is_never_empty(tmp_path):
    assert write(tmp_path, [sample(0)], val_share=0.999).counts.train == 1


def test_the_fingerprint_follows_the_content_alone(tmp_path):
    versions = [[sample(0), sample(1)], [sample(1), sample(0)], [sample(0), sample(1, "c")], [sample(0)]]
    prints = [write(tmp_path / str(number), samples).fingerprint for number, samples in enumerate(versions)]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


def test_metadata_reads_back(tmp_path):
    skipped = [Skipped("猫\u2028.mp4", "has no caption")]
    written = write(tmp_path, [sample(0)], skipped=skipped)
    assert Manifest.parse((tmp_path / manifest.MANIFEST).read_bytes(), tmp_path) == written
    assert manifest.parse_skipped((tmp_path / manifest.SKIPPED).read_bytes()) == skipped
    with pytest.raises(UserError, match="already holds a dataset"):
        write(tmp_path, [sample(1)])


def test_metadata_that_cannot_be_read_gets_a_message():
    with pytest.raises(UserError, match="upgrade dfm"):
        Manifest.parse(b'{"format_version": 2}', "data")
    with pytest.raises(UserError, match="damaged"):
        Manifest.parse(b"{", "data")
    with pytest.raises(UserError, match="damaged"):
        Index.parse(b"PK\x03\x04", "train", "data")
