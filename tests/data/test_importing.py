import io
import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from dfm.cli import main
from dfm.data.blend import Blend
from dfm.data.importing import WAN, import_dataset
from dfm.data.source import stored_source
from dfm.encoders import describe, load_text_encoder
from dfm.errors import UserError
from dfm.reports.inspection import inspect


def tensors(seed, channels=16, width=4096):
    """Latents, and 226 rows of text of which 3 + seed are not padding."""
    generator = torch.Generator().manual_seed(seed)
    text = torch.zeros(226, width, dtype=torch.bfloat16)
    text[: 3 + seed] = torch.randn(3 + seed, width, generator=generator)
    return torch.randn(channels, 2, 4, 6, generator=generator).half(), text


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def write_shard(file, members):
    with tarfile.open(file, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def dfm_members(*seeds):
    members = {}
    for seed in seeds:
        latents, text = tensors(seed)
        fields = json.dumps({"caption": f"clip {seed}", "video_path": f"videos/{seed}.mp4"}).encode()
        members |= {
            f"{seed:06}.json": fields,
            f"{seed:06}.pickle": pickle.dumps(text),
            f"{seed:06}.pth": saved(latents),
        }
    return members


def meta(seed, **changes):
    latents, text = tensors(seed)
    preview = {"first_frame": np.zeros((4, 4, 3), np.uint8), "folder": Path("videos")}
    return {"video_latents": latents[None], "text_embeddings": text[None], "prompt": f"clip {seed}"} | preview | changes


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/480x832").mkdir(parents=True)
    return tmp_path / "source"


def reasons(dataset):
    return {item["source"]: item["reason"] for item in inspect(dataset)["skipped"]}


def test_both_formats_keep_their_values(source, tmp_path, capsys):
    write_shard(source / "shard-0.tar", dfm_members(0, 1))
    (source / "480x832/raw.meta").write_bytes(pickle.dumps(meta(2)))
    (source / "480x832/saved.meta").write_bytes(saved(meta(3)))
    (source / "._hidden.meta").write_bytes(b"junk")
    with pytest.raises(SystemExit, match="0"):
        main(["import-dataset", str(source), str(tmp_path / "out"), "--val-share", "0"])
    assert capsys.readouterr().out.endswith("4 training and 0 validation samples\n")
    imported = stored_source(Blend.open(tmp_path / "out"))
    samples = {sample.captions[0]: sample for sample in map(imported.train.read, range(4))}
    for seed, name in enumerate(["videos/0.mp4", "videos/1.mp4", "480x832/raw.meta", "480x832/saved.meta"]):
        sample, (latents, text) = samples[f"clip {seed}"], tensors(seed)
        assert sample.source == name
        assert torch.equal(sample.latents, latents) and torch.equal(sample.texts[0], text[: 3 + seed])
    assert (imported.encoders.vae, imported.encoders.text_width) == (WAN, 4096)
    assert imported.empty_text.shape == (1, 4096) and not imported.empty_text.any()


def test_no_code_runs(source, tmp_path):
    class Marks:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    class MarksFromAStorage:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (saved(Marks()),)

    write_shard(
        source / "0.tar", dfm_members(0, 1, 2) | {"000001.pth": saved(Marks()), "000002.pickle": pickle.dumps(Marks())}
    )
    for name, payload in [("plain", Marks()), ("nested", MarksFromAStorage())]:
        (source / f"{name}-raw.meta").write_bytes(pickle.dumps(meta(0, video_latents=payload)))
        (source / f"{name}-saved.meta").write_bytes(saved(meta(0, video_latents=payload)))
    counts = import_dataset(source, tmp_path / "out").counts
    assert not (tmp_path / "ran").exists()
    assert (counts.train, counts.skipped) == (1, 6)


def test_each_unusable_sample_has_its_reason(source, tmp_path):
    members = dfm_members(0, 1)
    del members["000001.pickle"]
    write_shard(source / "0.tar", members)
    write_shard(source / "cut.tar", dfm_members(2, 3))
    (source / "cut.tar").write_bytes((source / "cut.tar").read_bytes()[:-100_000])
    (source / "empty.tar").touch()
    (source / "junk.tar").write_bytes(b"junk" * 1000)
    faults = {
        "odd height": {"video_latents": torch.ones(1, 16, 1, 3, 4)},
        "not finite": {"video_latents": torch.full((1, 16, 1, 4, 4), torch.nan)},
        "have shape": {"video_latents": torch.ones(2, 16, 1, 4, 4)},
        "stored in full": {"video_latents": torch.ones(1).expand(16, 10**4, 10**4, 10**4)},
        "channels": {"text_embeddings": torch.ones(1, 4, 8)},
        "600 tokens": {"text_embeddings": torch.ones(1, 600, 2)},
        "no floating-point tensor": {"text_embeddings": None},
    }
    for reason, changes in faults.items():
        (source / f"x {reason}.meta").write_bytes(saved(meta(0, **changes)))
    (source / "junk.meta").write_bytes(b"junk")
    assert import_dataset(source, tmp_path / "out", val_share=0).counts.train == 2
    expected = {"0.tar/000001": "no .pickle", "junk.meta": "damaged"} | {f"x {it}.meta": it for it in faults}
    expected |= dict.fromkeys(["cut.tar", "empty.tar", "junk.tar"], "cannot be read")
    found = reasons(tmp_path / "out")
    assert found.keys() == expected.keys()
    assert all(expected[name] in reason for name, reason in found.items())


def test_a_model_gives_the_encoders_and_the_empty_caption(source, tmp_path):
    encoders = describe("builtin")
    latents, text = tensors(0, encoders.latent_channels, encoders.text_width)
    (source / "a.meta").write_bytes(saved(meta(0)))
    (source / "b.meta").write_bytes(saved(meta(0, video_latents=latents, text_embeddings=text.float())))
    import_dataset(source, tmp_path / "out", model="builtin")
    imported = stored_source(Blend.open(tmp_path / "out"))
    assert imported.encoders == encoders and list(reasons(tmp_path / "out")) == ["a.meta"]
    assert torch.equal(imported.empty_text, load_text_encoder("builtin").encode([""])[0])


def test_refusals_leave_nothing_behind(source, tmp_path):
    for folder, message in [(tmp_path / "absent", "not a folder"), (source, "no .tar shards or .meta files")]:
        with pytest.raises(UserError, match=message):
            import_dataset(folder, tmp_path / "out")
    (source / "a.meta").write_bytes(b"junk")
    with pytest.raises(UserError, match=r"a\.meta: it is damaged"):
        import_dataset(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (source / "a.meta").write_bytes(saved(meta(0)))
    with pytest.raises(UserError, match="not a dfm dataset"):
        import_dataset(source, source)
