"""The scripts and configs under examples/automodel."""

import subprocess
import sys
from pathlib import Path

import pytest

from dfm.config.checks import data_parallel_size
from dfm.config.load import load_config
from dfm.training.run_folder import RunFolder
from tests.engines.support import SMALL
from tests.support.runs import overrides_of
from tests.support.stored import write_numbered

EXAMPLES = Path(__file__).parents[2] / "examples" / "automodel"
CONFIGS = sorted(file for kind in ("pretrain", "finetune") for file in EXAMPLES.glob(f"{kind}/*.yaml"))


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_config_fits_the_gpus_that_the_readme_gives_it(file):
    (row,) = (
        line
        for line in (EXAMPLES / "README.md").read_text().splitlines()
        if f"| `{file.parent.name}/{file.name}`" in line
    )
    config = load_config(file)
    assert (config.engine, config.diffusion.mode) == ("automodel", file.parent.name)
    assert data_parallel_size(config, int(row.split("|")[2])) >= 1


def test_the_script_trains_quietly_and_without_megatron_core(tmp_path):
    small = SMALL | {"dataset.path": write_numbered(tmp_path / "data", 4), "checkpoint.save": tmp_path / "run"}
    small |= {"train.global_batch_size": 1, "train.train_iters": 1, "scheduler.lr_warmup_iters": 0}
    small |= {"checkpoint.save_consolidated": True}
    script, config = EXAMPLES / "pretrain/pretrain.py", EXAMPLES / "pretrain/wan_1.3b.yaml"
    command = [sys.executable, "-X", "importtime", script, "-c", config, *overrides_of(small)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)

    lines = result.stderr.splitlines()
    assert [line for line in lines if not line.startswith("import time:")] == []
    assert len(result.stdout.splitlines()) < 10
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "nemo_automodel.components.distributed" in imported
    assert not imported & {"megatron.core", "megatron.bridge"}
    assert RunFolder(tmp_path / "run").checkpoint().step == 1
