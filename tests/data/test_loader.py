import math
import os
import shutil
from collections import Counter
from itertools import islice

import pytest
import torch

from dfm.config.schema import DatasetConfig
from dfm.data.source import open_source
from dfm.errors import UserError
from tests.support.stored import EMPTY, SHAPES, SPEC, loader_for, numbered_sample, write_numbered


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("loader") / "data", 40, captions=3, val_share=0.25)


@pytest.fixture
def copy(dataset, tmp_path):
    return shutil.copytree(dataset, tmp_path / "copy")


def take(loader, steps, first=1, rank=0, ranks=1):
    return list(islice(loader.batches(first, rank, ranks), steps))


def contents(batches):
    return {
        (batch.step, place): (pack.names, pack.tokens.tolist(), pack.text.tolist())
        for batch in batches
        for place, pack in batch.packs.items()
    }


def captions(batches):
    packs = (pack for batch in batches for pack in batch.packs.values())
    return [[text[0, 0].item() for text in pack.text.split(pack.text_lengths)] for pack in packs]


def test_packs_hold_the_stored_samples(dataset):
    for batch in take(loader_for(dataset), 6):
        assert batch.names == [name for pack in batch.packs.values() for name in pack.names]
        assert batch.grids == [grid for pack in batch.packs.values() for grid in pack.grids]
        for pack in batch.packs.values():
            assert len(pack.tokens) <= 18
            assert set(pack.fps.tolist()) == {12}
            for name, latents in zip(pack.names, pack.unpack(pack.tokens), strict=True):
                number = int(name[:3])
                assert torch.equal(latents, numbered_sample(number, SHAPES[number % 5]).latents)


@pytest.mark.parametrize(("ranks", "workers"), [(2, 0), (4, 3)])
def test_data_depends_on_neither_ranks_nor_workers(dataset, ranks, workers):
    settings = {"global_batch_size": 4, "caption_dropout": 0.3}
    whole = take(loader_for(dataset, **settings), 8)
    parts = [take(loader_for(dataset, num_workers=workers, **settings), 8, 1, rank, ranks) for rank in range(ranks)]
    assert contents(batch for part in parts for batch in part) == contents(whole)
    assert all(len(batch.packs) == 4 // ranks for part in parts for batch in part)
    assert [batch.names for batch in parts[-1]] == [batch.names for batch in whole]


def test_a_later_start_continues_the_same_run(dataset):
    loader = loader_for(dataset, caption_dropout=0.3)
    assert contents(take(loader, 5, first=12)) == contents(take(loader, 16)[11:])


def test_the_seed_decides_the_order(dataset):
    assert contents(take(loader_for(dataset, seed=1), 3)) != contents(take(loader_for(dataset, seed=2), 3))


def test_each_sample_draws_its_own_caption_and_dropout(dataset):
    drawn = captions(take(loader_for(dataset, caption_dropout=0.25, task_encoder_seq_length=60), 60))
    counts = Counter(caption for pack in drawn for caption in pack)
    assert {caption: count / counts.total() for caption, count in counts.items()} == pytest.approx(
        {EMPTY: 0.25, 0: 0.25, 1: 0.25, 2: 0.25}, abs=0.05
    )
    assert sum(len(set(pack)) > 1 for pack in drawn) > 0.9 * len(drawn)


def test_validation_covers_the_held_out_split_with_first_captions(dataset):
    loader = loader_for(dataset, caption_dropout=1.0)
    batches = list(loader.validation_batches(100, 0, 1))
    held_out = {name for batch in batches for name in batch.names}
    trained = {name for batch in take(loader, 40) for name in batch.names}
    assert len(held_out) + len(trained) == len(held_out | trained) == 40
    assert {caption for pack in captions(batches) for caption in pack} == {0}
    assert [batch.step for batch in batches] == list(range(1, len(batches) + 1))
    assert 1 < len(batches) <= math.ceil(len(held_out) / 2)
    assert contents(batch for rank in (0, 1) for batch in loader.validation_batches(100, rank, 2)) == contents(batches)
    assert contents(loader.validation_batches(1, 0, 1)) == contents(batches[:1])


def test_fewer_samples_than_ranks(tmp_path):
    loader = loader_for(write_numbered(tmp_path / "one", 1), global_batch_size=4)
    for rank in range(4):
        assert [batch.packs[rank].names for batch in take(loader, 2, 1, rank, 4)] == [("000.mp4",)] * 2
    assert list(loader.validation_batches(4, 0, 4)) == []


def test_a_sample_longer_than_a_pack_is_named(dataset):
    with pytest.raises(UserError, match=r"\d[16].mp4 has 18 tokens.*dataset.task_encoder_seq_length to at least 18"):
        loader_for(dataset, task_encoder_seq_length=17)


def flip(shard, position):
    content = bytearray(shard.read_bytes())
    content[position] ^= 1
    shard.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda shard: flip(shard, 3),
        lambda shard: flip(shard, 900),
        lambda shard: shard.write_bytes(shard.read_bytes()[:5000]),
        lambda shard: shard.write_bytes(bytes(shard.stat().st_size)),
        lambda shard: shard.unlink(),
    ],
    ids=["header", "latents", "cut", "zeroed", "missing"],
)
def test_a_corrupt_shard_stops_the_run_with_its_name(copy, damage):
    (shard,) = copy.glob("shards/train-*.tar")
    damage(shard)
    with pytest.raises(UserError, match=shard.name):
        take(loader_for(copy), 40)


@pytest.mark.parametrize("file", ["dataset.json", "index.npz", "empty_caption.safetensors"])
def test_damaged_or_missing_metadata_is_named(copy, file):
    (copy / file).write_bytes(b"nonsense")
    with pytest.raises(UserError, match=file):
        loader_for(copy)
    (copy / file).unlink()
    with pytest.raises(UserError, match=file):
        loader_for(copy)


def test_paths_that_are_no_dataset(tmp_path, dataset):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(UserError, match="is not a prepared dataset"):
            loader_for(path)
    with pytest.raises(UserError, match="Not a directory"):
        loader_for(dataset / "index.npz")
    with pytest.raises(UserError, match=r"dataset\.path"):
        open_source(DatasetConfig(), SPEC)


def test_a_dataset_of_links_under_an_odd_name(dataset, tmp_path, monkeypatch):
    shutil.copytree(dataset, tmp_path / "a: [b] #1?%20", copy_function=os.symlink)
    monkeypatch.chdir(tmp_path)
    assert contents(take(loader_for("a: [b] #1?%20"), 2)) == contents(take(loader_for(dataset), 2))


def test_mock_shapes_that_fit_one_pack_are_every_pack():
    loader = loader_for(mock_shapes=SHAPES, task_encoder_seq_length=50, mock_text_tokens=7)
    for batch in take(loader, 3):
        for pack in batch.packs.values():
            assert pack.grids == tuple((t, h // 2, w // 2) for t, h, w in SHAPES)
            assert pack.text.shape == (35, 5)
            assert pack.condition is None and pack.image is None
    (validation,) = loader.validation_batches(4, 0, 1)
    assert not torch.equal(validation.packs[0].tokens, pack.tokens)


def test_mock_data_is_the_same_everywhere_and_fits_image_to_video():
    encoders = SPEC.model_copy(update={"condition_channels": 7, "image_width": 6})
    first, second = (take(loader_for(mock_shapes=[(2, 4, 4)], encoders=encoders), 1) for _ in range(2))
    assert contents(first) == contents(second)
    assert first[0].packs[0].condition.shape == (8, 28)
    assert first[0].packs[0].image.shape == (1, 257, 6)
