"""All that needs a GPU, offline and in under 9 minutes: python -m benchmarks.gpu_check [--out FILE.json]

The GPU tests, the ops alone, whole steps, then generation. A failing item is recorded and the rest go on.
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

LIMIT_S = 8.5 * 60

_MAIN = ["clip", "images", "mixed"]
_STEPS = [  # the most important first, in case time runs out
    *step.pairs_of(_MAIN, [*step.ENGINES, "stock"]),
    *step.pairs_of(["14b"], step.ENGINES),
    *step.pairs_of(["small"], ["megatron", "stock"]),
    ("clip", "sparse"),
    *step.pairs_of(_MAIN, ["recipe", "compiled"]),
]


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


def _json_of(*arguments: str) -> dict[str, Any]:
    finished, output = _finish(_start(*arguments), 50)
    return json.loads(output[output.index("{") :]) if finished else {"error": output}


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

    compiling = _start("benchmarks.ops")  # this run only fills the compilers' caches, while the tests share the GPU
    # Other test files need packages, such as PyAV, that a bare GPU image lacks.
    files = [str(file) for file in Path("tests").rglob("test_*.py") if b"mark.gpu" in file.read_bytes()]
    passed, output = _finish(_start("pytest", *files, "-m", "gpu", "-n", "12", "-q", "--tb=short"), 170)
    record(tests={"output" if passed else "error": output})
    print(output.strip().splitlines()[-1], flush=True)
    _finish(compiling, 30)
    record(device=torch.cuda.get_device_name(), ops_ms=_json_of("benchmarks.ops"))
    for result in step.measure(_STEPS, steps=3, deadline=deadline - 45):
        record(steps=[*report["steps"], result])
    record(
        generate=_json_of("benchmarks.generate", "--steps", "2", "--repeats", "1"), matmul_tflops=step.matmul_tflops()
    )
    print(step.table(report["steps"], report["matmul_tflops"]))
    sys.exit(any("error" in item for item in (report["tests"], report["ops_ms"], report["generate"], *report["steps"])))


if __name__ == "__main__":
    main()
