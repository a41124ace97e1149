import json
import re
import shutil
import subprocess
import sys
from itertools import islice
from urllib.request import urlopen

import numpy as np
import pytest
import torch
from PIL import Image

from dfm.cli import main
from dfm.data.manifest import Skipped
from dfm.data.shards import write_dataset
from dfm.data.staging import EncodedSample
from dfm.encoders import describe, load_text_encoder, load_vae
from dfm.errors import UserError
from dfm.models.families import PRESETS
from dfm.reports.contact_sheet import write_contact_sheet
from dfm.reports.inspection import inspect
from dfm.training.run_folder import METRICS, VALIDATION, CheckpointRecord, Location, Origin, RunFolder, RunRecord
from tests.support.stored import SPEC, loader_for, write_numbered

ODD_NAME = "[bold]{x}\x1b[2J.mp4"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspect") / "data"
    return write_numbered(folder, 10, captions=2, skipped=[Skipped(ODD_NAME, "it has no caption")])


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path / "run")
    record = RunRecord(
        engine="megatron",
        architecture=PRESETS["wan-1.3b"],
        encoders=SPEC,
        origin=Origin(),
        seed=0,
        objective="flow",
        lora=(8, 8.0),
        ema=False,
        longest=(1, 2, 2),
        data={},
    )
    with run.writing():
        run.begin(record, "train: {train_iters: 10}", first_step=1)
    return run


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["inspect", *map(str, arguments)])
    return capsys.readouterr().out


def test_a_datasets_facts(dataset):
    facts = inspect(dataset)
    assert [facts[key] for key in ("samples", "images", "clips", "captions", "pack_tokens")] == [10, 6, 4, 20, 18]
    assert {"frames": 9, "height": 32, "width": 48, "tokens": 18, "samples": 2} in facts["sizes"]
    assert facts["tokens"] == {"min": 3, "median": 4, "max": 18}
    assert facts["skipped"] == [{"source": ODD_NAME, "reason": "it has no caption"}]


def test_the_fill_is_that_of_training(dataset):
    facts = inspect(dataset, pack_tokens=25)
    batches = loader_for(dataset, global_batch_size=1, task_encoder_seq_length=25).batches(1, 0, 1)
    epoch = [batch.packs[0] for batch in islice(batches, facts["packs"])]
    assert len({name for pack in epoch for name in pack.names}) == 10
    assert np.mean([len(pack.tokens) for pack in epoch]) / 25 == pytest.approx(facts["pack_fill"])
    with pytest.raises(UserError, match="18 tokens"):
        inspect(dataset, pack_tokens=17)


def test_names_stay_text(dataset, capsys):
    output = printed(capsys, dataset)
    assert r"[bold]{x}\x1b[2J.mp4: it has no caption" in output and "--sheet" in output
    assert json.loads(printed(capsys, dataset, "--json")) == inspect(dataset)


def test_a_blend_shows_each_share(dataset, tmp_path, capsys):
    blend = [{"path": str(dataset), "weight": weight} for weight in (1, 3)]
    (tmp_path / "blend.yaml").write_text(json.dumps({"splits": {"train": {"blend": blend}}}))
    output = printed(capsys, tmp_path / "blend.yaml")
    assert "25.0% of the blend" in output and "75.0% of the blend" in output


def test_a_runs_progress_and_complete_checkpoints(run, capsys):
    assert "step 0 of 10" in printed(capsys, run.path)
    for step in range(1, 5):
        run.append(METRICS, {"step": step, "loss": 1 / step, "samples": 3, "step_time_s": 20.0})
        run.checkpoint_path(step).mkdir(parents=True)
    run.append(VALIDATION, {"step": 4, "loss": None})
    run.commit(CheckpointRecord(step=2, weights=Location(storage="dcp"), ema=None), keep=-1)
    facts = inspect(run.path)
    assert (facts["step"], facts["samples_seen"], facts["remaining_s"]) == (4, 12, 120)
    assert [checkpoint["step"] for checkpoint in facts["checkpoints"]] == [2]
    output = printed(capsys, run.path)
    for part in ("LoRA rank 8", "0.2500 at step 4", "0:02:00 to go", "not finite", "iter_0000002"):
        assert part in output


def test_a_run_of_two_experts_shows_both(run, tmp_path, capsys):
    for name in ("high_noise", "low_noise"):
        shutil.copytree(run.path, tmp_path / "experts" / name)
    assert printed(capsys, tmp_path / "experts").count("step 0 of 10") == 2


def test_it_does_not_import_torch(dataset, run):
    for path in (dataset, run.path):
        command = [sys.executable, "-X", "importtime", "-m", "dfm", "inspect", path]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " numpy\n" in imports and " torch\n" not in imports


def test_a_path_that_is_neither(tmp_path):
    with pytest.raises(UserError, match="not a prepared dataset"):
        inspect(tmp_path)


COLOUR = [200, 40, 90]


def one_colour_dataset(folder, caption):
    pixels = (torch.tensor(COLOUR) / 127.5 - 1).view(1, 3, 1, 1, 1).expand(1, 3, 9, 32, 48)
    text, empty = load_text_encoder("builtin").encode([caption, ""])
    sample = EncodedSample("a.mp4", load_vae("builtin").encode(pixels)[0], [caption], [text])
    write_dataset(folder, [sample], describe("builtin"), empty_text=empty)
    return folder


def test_a_sheet_as_a_picture(tmp_path, capsys):
    printed(capsys, one_colour_dataset(tmp_path / "data", r"costs $\frac or $6"), "--sheet", tmp_path / "sheet.png")
    assert (np.array(Image.open(tmp_path / "sheet.png").convert("RGB")) == COLOUR).all(axis=2).mean() > 0.1


def test_a_sheet_as_a_page(tmp_path, capsys):
    printed(capsys, one_colour_dataset(tmp_path / "data", "<script>一只兔子"), "--sheet", tmp_path / "sheet.html")
    page = (tmp_path / "sheet.html").read_text(encoding="utf-8")
    assert "a.mp4 (9 x 32 x 48)" in page and "&lt;script&gt;一只兔子" in page
    with urlopen(re.search(r'src="(data:[^"]+)"', page)[1]) as strip:
        assert np.array_equal(Image.open(strip), np.tile(COLOUR, (32, 4 * 48, 1)))


def test_a_sheet_needs_a_vae_and_a_place(dataset, tmp_path):
    for file, message in [("sheet.png", "--model"), ("sheet.txt", ".png or .html"), ("absent/sheet.png", "exists")]:
        with pytest.raises(UserError, match=message):
            write_contact_sheet(dataset, tmp_path / file)
