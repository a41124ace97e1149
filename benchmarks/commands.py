"""Every command's wall time and peak memory as a user runs it, small and at 10x: python -m benchmarks.commands"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import imageio.v3 as iio
import numpy as np

_TINY = "model.hidden_size=192 model.ffn_hidden_size=768 model.num_attention_heads=3"


def _commands(scale: int) -> Iterator[tuple[str, str]]:
    """Clips, layers and prompts all grow with `scale`."""
    train = f"train dataset.path=data {_TINY} model.num_layers={2 * scale}"
    yield "prepare", "prepare clips data --model builtin"
    yield "inspect a dataset", "inspect data"
    for engine in ("megatron", "automodel"):
        run = f"{train} engine={engine} checkpoint.save={engine}"
        yield f"{engine}: start, one step, save", f"{run} train.train_iters=1"
        yield f"{engine}: resume, one step, save", f"{run} train.train_iters=2"
    yield "inspect a run", "inspect megatron"
    yield "report", "report megatron automodel --out report.html"
    yield "export", "export megatron pipeline"
    yield "generate", "generate pipeline --steps 4 --out videos/clip.mp4" + " --prompt cat" * scale
    yield "plan", f"plan --mock model.preset=wan-14b --gpus {64 * scale}"
    yield "a mistyped key", f"{train} train.iters=1"
    yield "--help", "--help"


def _run(arguments: str, folder: Path) -> str:
    started, log = time.perf_counter(), folder / "log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "dfm", *arguments.split()]
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=output, stderr=output).pid, 0)
    if status and "train.iters" not in arguments:
        sys.exit(f"dfm {arguments} failed:\n{log.read_text()}")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows: dict[str, list[str]] = {}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            Path(name, "clips").mkdir()
            for number in range(10 * scale):
                frames = np.random.default_rng(number).integers(0, 256, (9, 96, 128, 3), np.uint8)
                iio.imwrite(clip := Path(name, f"clips/{number}.mp4"), frames, plugin="pyav", codec="libx264", fps=16)
                clip.with_suffix(".txt").write_text(f"clip number {number}")
            for label, arguments in _commands(scale):
                rows.setdefault(label, []).append(_run(arguments, Path(name)))
    print("| Command | Small | 10x |\n| --- | --- | --- |")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
