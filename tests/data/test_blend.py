import shutil
from collections import Counter
from itertools import islice

import pytest
from megatron import energon

from dfm.data.blend import Blend
from dfm.errors import UserError
from tests.support.stored import SPEC, loader_for, write_numbered

V2 = "__module__: megatron.energon\n__class__: MetadatasetV2\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blends")
    write_numbered(folder / "a", 30, val_share=0.25, encoders=SPEC.model_copy(update={"vae_fingerprint": "one"}))
    write_numbered(folder / "b", 10)
    write_numbered(folder / "other", 2, encoders=SPEC.model_copy(update={"vae_fingerprint": "two"}))
    (folder / "inner.yaml").write_text(
        V2 + "splits: {train: {blend: [{path: ./a, weight: 1}, {path: ./b, weight: 4}]}}"
    )
    return folder


def metadataset(folder, text):
    (folder / "blend.yaml").write_text(text)
    return folder / "blend.yaml"


@pytest.mark.parametrize(
    "text",
    [
        V2 + "splits: {train: {blend: [{path: ./a, weight: 3}, {path: ./b, subflavors: {kind: stills}}]}}",
        V2 + "splits: {train: {blend: [{path: ./inner.yaml, weight: 2}, {path: ./a, split_part: val}]}}",
        V2 + "splits: {train: {blend_epochized: [{path: ./a}, {path: ./b, repetitions: 2.5}]}}",
        V2 + "splits: {train: {path: ./b}}",
        "splits: {train: {datasets: [{path: ./a, weight: 0.2}, {path: ./b, weight: 0.5}]}}",
    ],
)
def test_weights_are_energons(folder, text):
    file = metadataset(folder, text)
    workers = energon.WorkerConfig(rank=0, world_size=1, num_workers=0)
    theirs = energon.load_dataset(file).get_datasets(training=True, split_part="train", worker_config=workers).datasets
    weights = [it.weight or len(it.dataset) * (it.repetitions or 1) for it in theirs]
    ours = Blend.open(file).train
    assert [(it.samples.dataset.location, len(it.samples)) for it in ours] == [
        (str(it.dataset.path), len(it.dataset)) for it in theirs
    ]
    total = sum(it.weight for it in ours)
    assert [it.weight / total for it in ours] == pytest.approx([weight / sum(weights) for weight in weights])


def test_a_blend_trains_by_weight_and_validates_on_what_is_held_out(folder):
    loader = loader_for(folder / "inner.yaml", global_batch_size=8, task_encoder_seq_length=40)
    names = [name for batch in islice(loader.batches(1, 0, 8), 40) for name in batch.names]
    assert Counter(name[0] for name in names)["b"] / len(names) == pytest.approx(0.8, abs=0.03)
    held_out = {name for batch in loader.validation_batches(9, 0, 1) for name in batch.names}
    assert held_out and len(held_out) + len(set(names)) == len(held_out | set(names)) == 40


def test_the_fingerprint_follows_the_weights_and_not_the_place(folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "moved") / "inner.yaml"
    assert Blend.open(moved).fingerprint == Blend.open(folder / "inner.yaml").fingerprint
    moved.write_text(moved.read_text().replace("weight: 4", "weight: 5"))
    assert Blend.open(moved).fingerprint != Blend.open(folder / "inner.yaml").fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("splits: {train: {blend: [{path: b}, {path: a}, {path: other}]}}", "different encoders.*vae_fingerprint"),
        ("splits: {train: {blend: [{path: absent}]}}", "absent is not a prepared dataset"),
        ("splits: {train: {blend: [{path: a, weight: 0}]}}", r"blend\.0\.weight"),
        ("splits: {train: {blend: [{path: a, subset: {range: [0, 5]}}]}}", "subset: dfm does not support"),
        ("splits: {train: {path: b, split_part: val}}", "b has no val samples"),
        ("splits: {train: {path: blend.yaml}}", "includes itself"),
        ("splits: {val: {path: a}}", r"splits\.train"),
        ("__module__: this\nsplits: {train: {path: a}}", "__module__"),
        ("splits: [", "not valid YAML"),
        ("", "top level"),
    ],
)
def test_faults_get_one_line(folder, text, message):
    with pytest.raises(UserError, match=message) as raised:
        Blend.open(metadataset(folder, text))
    assert "\n" not in str(raised.value)
