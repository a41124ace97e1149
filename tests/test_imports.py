"""The import rules that import-linter cannot state."""

import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "dfm"


def test_the_data_code_uses_no_part_of_megatron_but_energon():
    text = "".join(file.read_text() for file in (SOURCE / "data").rglob("*.py"))
    assert set(re.findall(r"(?:from|import) megatron\.(\w+)", text)) == {"energon"}


def test_training_runs_without_the_video_packages_and_automodel_without_megatron():
    script = """
import sys
sys.modules.update(dict.fromkeys(["av", "imageio", "wandb", "megatron.core", "megatron.bridge"]))
from dfm.cli import main
main("train --mock engine=automodel model.num_layers=1 model.hidden_size=24 model.ffn_hidden_size=8 "
     "train.train_iters=1 dataset.mock_shapes=[[1,4,4]] checkpoint.save=null".split())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "step 1/1" in result.stdout
