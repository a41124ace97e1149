"""All that needs a GPU, offline and in under 9 minutes: python -m benchmarks.gpu_check [--out FILE.json]

The GPU tests, the ops alone, then whole steps. A failing item is recorded and the rest go on.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import step
from benchmarks.workloads import WORKLOADS

LIMIT_S = 8.5 * 60


def _start(*arguments: str) -> subprocess.Popen:
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", *arguments], text=True, **pipes)


def _finish(process: subprocess.Popen, limit_s: float) -> tuple[bool, str]:
    try:
        output, errors = process.communicate(timeout=limit_s)
    except subprocess.TimeoutExpired:
        process.kill()
        return False, "out of time"
    return (True, output) if process.returncode == 0 else (False, output[-12000:] + errors[-3000:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    out, deadline = parser.parse_args().out, time.monotonic() + LIMIT_S
    if not torch.cuda.is_available():
        sys.exit("error: no CUDA device was found; run `make bench` for the CPU benchmark")
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline")
    report: dict[str, Any] = {"torch": torch.__version__, "steps": []}

    def record(**items: Any) -> None:
        report.update(items)
        out.write_text(json.dumps(report, indent=2))

    passed, output = _finish(_start("pytest", "-m", "gpu", "-n", "12", "-q", "--tb=short"), 150)
    record(tests={"passed": passed, "output": output})
    print(output.strip().splitlines()[-1], flush=True)
    timed, output = _finish(_start("benchmarks.ops"), 90)
    record(ops_ms=json.loads(output.splitlines()[-1]) if timed else {"error": output})

    names = list(WORKLOADS["cuda"])
    pairs = step.pairs_of(names, [*step.ENGINES, "stock"]) + step.pairs_of(names[:3], ["compiled", "recipe"])
    for result in step.measure(pairs, steps=3, deadline=deadline):
        record(steps=[*report["steps"], result])
    record(device=torch.cuda.get_device_name(), matmul_tflops=step.matmul_tflops())
    print(step.table(report["steps"], report["matmul_tflops"]))
    sys.exit(not passed or not timed or any("error" in row for row in report["steps"]))


if __name__ == "__main__":
    main()
