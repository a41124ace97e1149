"""Every command as a user runs it, and its Python function: python -m benchmarks.commands [SIZE ...]

`small` is tiny, and `large` has ten times its clips, layers, prompts and GPUs. `wide` trains all of ten layers of Wan
1.3B, and `whole` a LoRA on all thirty, with random weights. Those two need 16 GiB of memory and 30 GB of disk.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import imageio.v3 as iio
import numpy as np

_TINY = "model.hidden_size=192 model.ffn_hidden_size=768 model.num_attention_heads=3"
_MISTAKE = "a mistyped key"


class Size(NamedTuple):
    model: str
    scale: int = 1


SIZES = {
    "small": Size(f"{_TINY} model.num_layers=2"),
    "large": Size(f"{_TINY} model.num_layers=20", scale=10),
    "wide": Size("model.num_layers=10"),
    "whole": Size("model.pretrained=../wan lora.rank=32"),
}


class Case(NamedTuple):
    label: str
    command: str
    call: str | None = None  # the same in Python
    run: str | None = None  # the run folder that it trains in


def _cases(size: Size) -> Iterator[Case]:
    yield Case("prepare", "prepare ../clips data --model builtin", "prepare('../clips', 'data', model='builtin')")
    yield Case("inspect a dataset", "inspect data", "inspect('data')")
    for engine in ("megatron", "automodel"):
        for steps, verb in enumerate(("start", "resume"), 1):
            keys = f"dataset.path=data {size.model} engine={engine} checkpoint.save={engine} train.train_iters={steps}"
            keys += " checkpoint.most_recent_k=1"
            yield Case(f"{engine}: {verb}", f"train {keys}", f"train(load_config(overrides={keys.split()}))", engine)
    yield Case("inspect a run", "inspect megatron", "inspect('megatron')")
    yield Case("report", "report megatron automodel --out a.html", "report(['megatron', 'automodel'], 'a.html')")
    merge = "lora" in size.model
    yield Case("export", "export megatron out" + " --merge" * merge, f"export('megatron', 'out', {merge=})")
    command = "generate out --steps 4 --out videos/clip.mp4" + " --prompt cat" * size.scale
    yield Case("generate", command, f"generate('out', {['cat'] * size.scale}, 'videos/clip.mp4', steps=4)")
    keys, gpus = "dataset.mock=true model.preset=wan-14b", 64 * size.scale
    yield Case("plan", f"plan {keys} --gpus {gpus}", f"plan(load_config(overrides={keys.split()}), {gpus})")
    yield Case(_MISTAKE, "train train.iters=1")
    yield Case("--help", "--help")


def _time_commands(size: Size, folder: Path) -> Iterator[tuple[str, str]]:
    for case in _cases(size):
        started, log = time.time(), folder / "log"
        with log.open("w") as output:
            command = [sys.executable, "-m", "dfm", *case.command.split()]
            _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=output, stderr=output).pid, 0)
        if status and case.label != _MISTAKE:
            sys.exit(f"dfm {case.command} failed:\n{log.read_text()}")
        cell = f"{time.time() - started:.1f} s, {usage.ru_maxrss / 2**20:.1f} GiB"
        print(f"{case.label}: {cell}", file=sys.stderr)
        yield case.label, cell
        if case.run:
            stepped = (folder / case.run / "metrics.jsonl").stat().st_mtime
            (saved,) = (file.stat().st_mtime for file in (folder / case.run).glob("checkpoints/*/dfm.json"))
            yield f"{case.label}: to the first step; its save", f"{stepped - started:.1f} s; {saved - stepped:.1f} s"


def _time_functions(name: str) -> None:
    """In a process of its own, with dfm's entry points imported. What they import on first use counts against them."""
    from dfm.config.load import load_config
    from dfm.data.prepare import prepare
    from dfm.inference.export import export
    from dfm.inference.generate import generate
    from dfm.reports.inspection import inspect
    from dfm.reports.plan import plan
    from dfm.reports.report import report
    from dfm.train import train

    functions = {it.__name__: it for it in (load_config, prepare, export, generate, inspect, plan, report, train)}
    seconds = {}
    for case in filter(lambda case: case.call, _cases(SIZES[name])):
        with redirect_stdout(sys.stderr):
            started = time.perf_counter()
            eval(case.call, functions)
            seconds[case.label] = time.perf_counter() - started
    print(json.dumps(seconds))


def _write_clips(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        frames = np.random.default_rng(number).integers(0, 256, (9, 96, 128, 3), np.uint8)
        iio.imwrite(clip := folder / f"{number}.mp4", frames, plugin="pyav", codec="libx264", fps=16)
        clip.with_suffix(".txt").write_text(f"clip number {number}")


def _write_wan() -> None:
    from dfm import encoders
    from dfm.diffusion.samplers import build_scheduler
    from dfm.diffusion.schedulers import DEFAULT_SCHEDULERS
    from dfm.models.families import PRESETS

    spec, folder = encoders.describe("builtin"), Path("wan")
    PRESETS["wan-1.3b"].fitted_to(spec).stock_model().save_pretrained(folder / "transformer")
    build_scheduler(DEFAULT_SCHEDULERS["flow"]).save_config(folder / "scheduler")
    (folder / "model_index.json").write_text(json.dumps(encoders.save_components(spec, folder)))


def _apart(call: str, folder: Path) -> str:
    """This process stays small, since a child's peak memory starts at its parent's."""
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); from benchmarks import commands; "
    result = subprocess.run([sys.executable, "-c", f"{script}commands.{call}"], cwd=folder, capture_output=True)
    return sys.exit(result.stderr.decode()) if result.returncode else result.stdout.decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["small", "large"], metavar="SIZE", help=", ".join(SIZES))
    names = parser.parse_args().sizes
    rows = defaultdict(list)
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            root, size = Path(scratch), SIZES[name]
            _write_clips(root / "clips", 10 * size.scale)
            if name == "whole":
                _apart("_write_wan()", root)
            (work := root / "work").mkdir()
            cells = dict(_time_commands(size, work))
            shutil.rmtree(work)
            work.mkdir()
            in_python = json.loads(_apart(f"_time_functions({name!r})", work))
        for label, cell in cells.items():
            rows[label].append(cell + (f" ({in_python[label]:.2f} s in Python)" if label in in_python else ""))
    print(f"| Command | {' | '.join(names)} |\n|{' --- |' * (1 + len(names))}")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
