"""The Slurm example, with two scripts in place of Slurm and real ranks on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dfm.training.run_folder import RunFolder
from tests.engines.support import assert_close
from tests.megatron.layouts import TEN_STEPS
from tests.support.ranks import free_port

SCRIPT = Path(__file__).parents[2] / "examples/megatron/slurm/train.sbatch"
COMMANDS = {
    "scontrol": "printf '127.0.0.1\\n127.0.0.1\\n'",
    "srun": """
        shift
        export SLURM_NTASKS=2 SLURM_LOCALID=0
        SLURM_PROCID=1 "$@" &
        SLURM_PROCID=0 "$@" && wait $!
    """,
    "dfm": f'exec "{sys.executable}" -m dfm "$@"',
}


@pytest.mark.slow
def test_the_batch_script_trains_on_two_nodes(settings, reference, tmp_path):
    for name, body in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = settings | TEN_STEPS | {"checkpoint.save": tmp_path / "a run"}
    overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in command.items()]
    slurm = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "both", "MASTER_PORT": str(free_port())}
    subprocess.run(["bash", SCRIPT, *overrides], env=os.environ | slurm, check=True)
    assert_close(RunFolder(tmp_path / "a run"), reference)
