"""A run folder with a record, a config and a log, made without training."""

import yaml

from dfm.training.run_folder import METRICS, Origin, RunFolder, RunRecord
from tests.support.runs import TINY


def write_run(folder, losses=(), **config):
    run = RunFolder(folder)
    fixed = {"origin": Origin(), "seed": 0, "objective": "flow", "lora": None, "ema": False, "longest": (1, 2, 2)}
    record = RunRecord(engine="megatron", architecture=TINY, encoders=TINY.mock_encoders(), data={}, **fixed)
    with run.writing():
        run.begin(record, yaml.safe_dump({"rng": {"seed": 0}} | config), first_step=1)
    for step, loss in enumerate(losses, 1):
        run.append(METRICS, {"step": step, "loss": loss, "grad_norm": loss, "step_time_s": 0.25, "model_tflops": 3})
    return folder
