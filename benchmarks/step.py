"""Whole optimizer steps through `dfm train`, beside the rivals': python -m benchmarks.step [--help]

Each measurement has a process of its own, so that none inherits another's memory.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads import TEXT_TOKENS, WORKLOADS, Workload
from dfm import ranks

ENGINES = ("megatron", "automodel")
SPARSE = ["model.attention_density=0.125"]
CONTENDERS = (*ENGINES, "sparse", "stock", "compiled", "recipe")
WARM_UP = 2
_IMPORTS = {
    "megatron": ("dfm.megatron.engine", "torch.utils.tensorboard"),
    "automodel": ("dfm.automodel.engine", "torch.utils.tensorboard"),
    "sparse": ("dfm.automodel.engine", "torch.utils.tensorboard"),
    "recipe": ("nemo_automodel.recipes.diffusion.train",),
}


def dfm_step_times(workload: Workload, steps: int, engine: str, overrides: Sequence[str] = ()) -> list[float]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from dfm.config.load import load_config
    from dfm.train import train

    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "engine": engine,
            "model.preset": workload.preset,
            **{f"model.{key}": value for key, value in workload.sizes.items()},
            "dataset.mock": True,
            "dataset.mock_shapes": workload.shapes,
            "dataset.mock_text_tokens": TEXT_TOKENS,
            "dataset.task_encoder_seq_length": sum(workload.lengths),
            "diffusion.caption_dropout": 0,
            "train.train_iters": steps,
            "checkpoint.save": None,  # writing a checkpoint would take longer than all the steps
            "logger.tensorboard_dir": scratch,
        }
        train(load_config(overrides=[*(f"{key}={json.dumps(value)}" for key, value in settings.items()), *overrides]))
        log = EventAccumulator(scratch).Reload()
    assert {point.value for point in log.Scalars("train/tokens")} == {sum(workload.lengths)}
    assert len(log.Scalars("train/grad_norm")) == steps, "a step was skipped"
    return [point.value for point in log.Scalars("train/step_time_s")]


def _step_times(contender: str, workload: Workload, steps: int, overrides: Sequence[str]) -> list[float]:
    if contender in ENGINES:
        return dfm_step_times(workload, steps, contender, overrides)
    if contender == "sparse":
        return dfm_step_times(workload, steps, "automodel", [*SPARSE, *overrides])
    if contender != "recipe":
        return import_module("benchmarks.stock").step_times(workload, steps, compiled=contender == "compiled")
    ((shape, count),) = Counter(workload.shapes).items()
    recipe = import_module("benchmarks.automodel_recipe")
    return recipe.step_times(workload.architecture, shape, count, steps, recompute=torch.cuda.is_available())


def _work(contender: str, name: str, steps: int, overrides: Sequence[str]) -> None:
    """A measuring process: it imports, waits for its turn, and prints its result last."""
    import_module("diffusers.models.transformers.transformer_wan")
    for module in _IMPORTS.get(contender, ()):
        import_module(module)
    sys.stdin.read()
    workload = WORKLOADS[ranks.device().type][name]
    times = _step_times(contender, workload, WARM_UP + steps, overrides)
    seconds = statistics.median(times[WARM_UP:])
    result: dict[str, Any] = {"step_s": seconds, "steps_s": times}
    if contender != "sparse":  # it skips most of the model's FLOPs
        result["model_tflops"] = workload.flops / seconds / 1e12
    if torch.cuda.is_available():
        result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    print(f"\n{json.dumps(result)}")


def measure(
    pairs: Sequence[tuple[str, str]], steps: int, overrides: Sequence[str] = (), deadline: float | None = None
) -> Iterator[dict[str, Any]]:
    """A result or an error for each workload and contender. `deadline` is on `time.monotonic`."""

    def start(name: str, contender: str) -> subprocess.Popen:
        script = f"from benchmarks.step import _work; _work{contender, name, steps, list(overrides)!r}"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-c", script], text=True, **pipes)

    lead = 3 if torch.cuda.is_available() else 1  # beside a GPU, spare cores do the next ones' imports meanwhile
    started: list[subprocess.Popen] = []
    try:
        for place, (name, contender) in enumerate(pairs):
            started += [start(*pair) for pair in pairs[len(started) : place + lead]]
            process, began = started[place], time.monotonic()
            try:
                output, errors = process.communicate("", timeout=deadline and deadline - began)
                result = json.loads(output.splitlines()[-1]) if process.returncode == 0 else {"error": errors[-2000:]}
            except subprocess.TimeoutExpired:
                process.kill()
                result = {"error": "out of time"}
            yield {"workload": name, "contender": contender, "wall_s": time.monotonic() - began} | result
    finally:
        for process in started:
            process.kill()


def matmul_tflops() -> float:
    """The machine's sustained bf16 rate, on random data."""
    device = ranks.device()
    size = 8192 if device.type == "cuda" else 2048
    a, b = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    rates = []
    for _ in range(9):
        started = time.perf_counter()
        for _ in range(repeats := 100 if device.type == "cuda" else 3):
            product = a @ b.T
        product[0, 0].item()
        rates.append(repeats * 2 * size**3 / (time.perf_counter() - started) / 1e12)
    return statistics.median(rates)


def pairs_of(workloads: Sequence[str], contenders: Sequence[str]) -> list[tuple[str, str]]:
    """AutoModel's recipe takes one shape a step, so it has no mixed workload."""
    return [(name, who) for name in workloads for who in contenders if (name, who) != ("mixed", "recipe")]


def table(results: Sequence[dict[str, Any]], peak_tflops: float) -> str:
    stock = {row["workload"]: row.get("step_s") for row in results if row["contender"] == "stock"}
    lines = [f"{'':18}{'s/step':>8}{'TFLOP/s':>9}{'of matmul':>11}{'x stock':>9}{'peak GiB':>10}"]
    for row in sorted(results, key=lambda row: row["workload"]):
        label = f"{row['workload']:8}{row['contender']:10}"
        if "error" in row:
            lines.append(f"{label}failed: {row['error'].strip().rpartition(chr(10))[2][:200]}")
            continue
        rate, baseline = row.get("model_tflops"), stock.get(row["workload"])
        rates = f"{rate:9.3g}{rate / peak_tflops:11.0%}" if rate else ""
        ratio = f"{baseline / row['step_s']:.2f}" if baseline else ""
        peak = f"{row['peak_gib']:.1f}" if "peak_gib" in row else ""
        lines.append(f"{label}{row['step_s']:8.3f}{rates:20}{ratio:>9}{peak:>10}")
    return "\n".join([*lines, f"matmul rate: {peak_tflops:.3g} TFLOP/s"])


def main() -> None:
    workloads = list(WORKLOADS[ranks.device().type])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads[:3])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=[*ENGINES, "stock"])
    parser.add_argument("--steps", type=int, default=7, help="timed steps, of which the median counts")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for dfm's runs")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    results = list(measure(pairs_of(options.workloads, options.contenders), options.steps, options.set))
    peak = matmul_tflops()
    print(table(results, peak))
    if options.json:
        options.json.write_text(json.dumps({"matmul_tflops": peak, "steps": results}, indent=2))
    sys.exit(any("error" in row for row in results))


if __name__ == "__main__":
    main()
