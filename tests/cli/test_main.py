import subprocess
import sys

import pytest

from dfm.cli import COMMANDS


def without_torch(*arguments, cwd=None):
    """The command, in a process where importing torch fails: an answer that needed it would take seconds."""
    script = "import sys; sys.modules['torch'] = None; from dfm.cli import main; main()"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, cwd=cwd)


def test_help_lists_every_command():
    result = without_torch("--help")
    assert result.returncode == 0, result.stderr
    assert all(command in result.stdout for command in COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --mock train.train_iter=3", "did you mean train.train_iters?"),
        ("train --mock train.micro_batch_size=2", "dataset.task_encoder_seq_length"),
        ("train", "set dataset.path"),
        ("train dataset.path=nowhere", "dataset.path=nowhere does not exist"),
        ("train -c nowhere.yaml", "nowhere.yaml does not exist"),
        ("train --mock model.preset=wan-2b", "wan-1.3b"),
        ("train --mock model.hidden_size=100", "model.num_attention_heads=12"),
        ("train --mock model.context_parallel_size=2", "torchrun"),
    ],
)
def test_a_mistake_ends_in_one_line_and_leaves_nothing_behind(tmp_path, arguments, message):
    result = without_torch(*arguments.split(), cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("error: ")
    assert message in line
    assert not list(tmp_path.iterdir())
