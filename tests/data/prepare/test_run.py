import json
import os
import shutil
import signal

import pytest
import torch
from diffusers import WanImageToVideoPipeline
from PIL import Image

from dfm.cli import main
from dfm.data import shards
from dfm.data.prepare import encoding, prepare
from dfm.encoders import describe, load_text_encoder, load_vae
from dfm.errors import UserError
from tests.support.clips import picture, read_samples, real_clip, scene, write_captioned, write_clip
from tests.support.pipelines import save_tiny_pipeline
from tests.support.ranks import start_ranks


@pytest.fixture
def source(tmp_path):
    for number in range(6):
        write_captioned(tmp_path / "source", f"{number}.mp4", frames=scene(5 + 2 * number, fps=4 + number))
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def run(source, out, **options):
    return prepare(source, out, **{"model": "builtin"} | options)


def shard_bytes(dataset):
    return {file.name: file.read_bytes() for file in (dataset / "shards").iterdir()}


def test_each_sample_has_its_own_pixels_and_caption_around_skipped_files(source, out):
    (source / "1.mp4").write_bytes(b"junk")
    (source / "3.txt").unlink()
    result = run(source, out, frames=9)
    listed = [json.loads(line) for line in (out / "skipped.jsonl").read_text().splitlines()]
    assert [(item["source"], item["reason"][:14]) for item in listed] == [
        ("1.mp4", "cannot be deco"),
        ("3.mp4", "has no caption"),
    ]
    assert (result.encoded, result.manifest.counts.skipped) == (4, 2)
    for number, sample in zip((0, 2, 4, 5), read_samples(out), strict=True):
        assert (sample["source"], sample["caption"], sample["fps"]) == (f"{number}.mp4", f"caption of {number}.mp4", 16)
        assert torch.equal(sample["text"], load_text_encoder("builtin").encode([sample["caption"]])[0])
        pixels = torch.from_numpy(scene(9 if number else 5, fps=4 + number)).permute(3, 0, 1, 2) / 127.5 - 1
        torch.testing.assert_close(sample["latents"], load_vae("builtin").encode(pixels[None])[0], atol=0.04, rtol=0)


def test_the_command_sums_up(source, out, capsys):
    write_clip(source / "[red].mp4")
    write_clip(source / "two.mp4")
    (source / "captions.json").write_text(json.dumps({"two.mp4": ["short", "long " * 600]}))
    with pytest.raises(SystemExit) as ended:
        main(["prepare", str(source), str(out), "--model", "builtin", "--val-share", "0"])
    assert not ended.value.code
    summary = capsys.readouterr().out
    for part in ("7 samples (7 train, 0 val)", "1 skipped", "[red].mp4: has no caption", "512 tokens: 1"):
        assert part in summary
    sample = read_samples(out)[-1]
    assert (len(sample["captions"]), len(sample["text"]), len(sample["text_1"])) == (2, 2, 512)


def test_a_rerun_redoes_only_what_changed_and_equals_a_fresh_run(source, out, tmp_path):
    first = run(source, out)
    again = run(source, out)
    assert (again.encoded, again.reused, again.manifest) == (0, 6, first.manifest)
    (source / "0.txt").write_text("another caption")
    write_clip(source / "1.mp4", 255 - scene())
    (source / "2.mp4").unlink()
    write_captioned(source, "new.mp4")
    updated = run(source, out, val_share=0.5)
    assert (updated.encoded, updated.reused, updated.removed) == (3, 3, 1)
    assert updated.manifest == run(source, tmp_path / "fresh", val_share=0.5).manifest
    assert shard_bytes(out) == shard_bytes(tmp_path / "fresh")


def test_a_lost_shard_is_made_again(source, out):
    run(source, out, val_share=0)
    before = shard_bytes(out)
    next(out.glob("shards/*.tar")).unlink()
    assert run(source, out, val_share=0).encoded == 6
    assert shard_bytes(out) == before


def run_until_killed(source, out, moment):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    if moment == "encoding":
        encoding.BATCH_CLIPS, real = 2, encoding.Encoders.encode
        encoding.Encoders.encode = lambda self, clips: die() if clips[0][0].source == "4.mp4" else real(self, clips)
    else:
        shards._index_for_energon = die
    run(source, out)


@pytest.mark.parametrize(("moment", "reused"), [("encoding", 4), ("finishing", 6)])
def test_a_killed_run_continues(source, out, tmp_path, moment, reused):
    with start_ranks(1, run_until_killed, source, out, moment) as ranks:
        assert ranks.wait() == [-signal.SIGKILL], ranks.output()
    assert not (out / "dataset.json").exists()
    with next(out.glob(".staging/*.journal")).open("a") as journal:
        journal.write('[["cut sho')
    with pytest.raises(UserError, match="frames 81, not 5"):
        run(source, out, frames=5)
    assert run(source, out).reused == reused
    run(source, tmp_path / "fresh")
    assert shard_bytes(out) == shard_bytes(tmp_path / "fresh")
    assert not (out / ".staging").exists()


def test_ranks_make_the_same_dataset_as_one_process(source, out, tmp_path):
    (source / "3.mp4").write_bytes(b"junk")
    with start_ranks(2, run, source, out) as ranks:
        assert ranks.results() == [run(source, tmp_path / "alone")] * 2
    assert shard_bytes(out) == shard_bytes(tmp_path / "alone")


def test_every_rank_hears_of_a_mistake(source):
    with start_ranks(2, run, source, source) as ranks:
        assert ranks.wait() == [1, 1]
        assert all("is not a dfm dataset" in ranks.output(rank) for rank in range(2))


def test_a_dataset_is_never_mixed_or_replaced(source, out, tmp_path):
    before = run(source, out).manifest
    pipeline = save_tiny_pipeline(tmp_path / "model")
    for change in ({"fps": 8}, {"cut": True}, {"height": 16, "width": 16}, {"max_area": 999}, {"model": pipeline}):
        with pytest.raises(UserError, match="never mixes"):
            run(source, out, **change)
    with pytest.raises(UserError, match="would replace"):
        run(write_captioned(tmp_path / "other", "0.mp4").parent, out)
    moved = source.rename(tmp_path / "moved")
    assert run(moved, out).reused == 6
    for caption in moved.glob("*.txt"):
        caption.unlink()
    with pytest.raises(UserError, match="no file is usable"):
        run(moved, out)
    assert json.loads((out / "dataset.json").read_text())["fingerprint"] == before.fingerprint
    assert len(read_samples(out)) == 6


@pytest.mark.parametrize("name", ["notes.txt", "dataset.json"])
def test_another_folder_is_left_alone(source, out, name):
    out.mkdir()
    (out / name).write_text("{}")
    with pytest.raises(UserError, match="output folder"):
        run(source, out)
    assert [(file.name, file.read_text()) for file in out.iterdir()] == [(name, "{}")]


def test_two_commands_cannot_write_one_dataset(source, out):
    with (
        shards.DatasetFolder(out, shards.Recipe(describe("builtin"))).writing(),
        pytest.raises(UserError, match="another"),
    ):
        run(source, out)
    assert run(source, out).encoded == 6


def test_the_dataset_may_lie_within_its_source(source):
    assert run(source, source / "out").manifest == run(source, source / "out").manifest


def test_nothing_usable_fails_and_binds_no_settings(tmp_path, out):
    folder = write_captioned(tmp_path / "small", "a.mp4", frames=scene(height=8, width=8)).parent
    with pytest.raises(UserError, match=r"a\.mp4: is too small"):
        run(folder, out)
    assert "too small" in (out / "skipped.jsonl").read_text()
    assert run(folder, out, height=16, width=16).encoded == 1


def test_the_clips_of_a_video_share_its_split(source, out):
    counts = run(source, out, frames=5, cut=True, val_share=0.5).manifest.counts
    train, val = ({sample["source"] for sample in read_samples(out, split)} for split in ("train", "val"))
    assert counts.train + counts.val == sum(length // 5 for length in range(5, 17, 2))
    assert val
    assert not train & val


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 80}, "try 77 or 81"),
        ({"frames": 0}, "4n\\+1"),
        ({"height": 32}, "both --height and --width"),
        ({"height": 30, "width": 32}, "multiple of 16; try 32"),
        ({"height": 32, "width": 32, "max_area": 999}, "no effect"),
        ({"max_area": 0}, "out of range"),
        ({"fps": float("nan")}, "--fps"),
        ({"val_share": 1}, "--val-share"),
        ({"model": None}, "either --model"),
        ({"vae": "builtin"}, "either --model"),
        ({"model": "./no/such/folder"}, "is not a folder"),
    ],
)
def test_a_wrong_option_writes_nothing(tmp_path, out, options, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, out, **options)
    assert not out.exists()


def test_an_empty_source_is_an_error(tmp_path, out):
    with pytest.raises(UserError, match="no videos or images"):
        run(tmp_path, out)


@pytest.mark.parametrize("variant", ["i2v", "a14b-i2v"])
def test_image_to_video_data_is_what_the_pipeline_builds(tmp_path, out, variant):
    model, source = save_tiny_pipeline(tmp_path / "model", variant), tmp_path / "source"
    write_clip(source / "a.mov", scene(5), codec="png", pixel_format="rgb24")
    (source / "a.txt").write_text("a cat")
    run(source, out, model=model)
    (sample,), first = read_samples(out), Image.fromarray(picture())
    pipeline = WanImageToVideoPipeline.from_pretrained(model)
    image = pipeline.video_processor.preprocess(first, height=32, width=48)
    _, condition = pipeline.prepare_latents(image, 1, 16, 32, 48, 5, torch.float32, torch.device("cpu"))
    torch.testing.assert_close(sample["condition"], condition[0])
    assert ("image" in sample) == (variant == "i2v")
    if variant == "i2v":
        torch.testing.assert_close(sample["image"], pipeline.encode_image(first)[0])


def test_a_real_clip_for_ti2v_is_at_24_fps_in_multiples_of_32(tmp_path, out):
    (source := tmp_path / "source").mkdir()
    shutil.copy(real_clip("carphone_pristine.mp4"), source / "a.mp4")
    (source / "a.txt").write_text("a man in a car")
    run(source, out, model=save_tiny_pipeline(tmp_path / "model", "ti2v"), frames=5)
    (sample,) = read_samples(out)
    assert (sample["fps"], sample["latents"].shape) == (24, (48, 2, 8, 12))  # 144x176, with pixels 9% wide


def test_a_rerun_keeps_the_split_and_stops_at_a_stored_file_that_it_cannot_read(source, out, monkeypatch):
    first = run(source, out, val_share=0.5).manifest
    assert first.counts.val
    assert run(source, out).manifest == first

    def unreachable(root, file):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr("dfm.data.prepare.run._stamp", unreachable)
    with pytest.raises(UserError, match=r"0\.mp4 is in the dataset, and now cannot be read"):
        run(source, out)
    assert len(read_samples(out)) == 6
