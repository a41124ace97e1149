"""`dfm train` as a function."""

import secrets
import shlex
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from dfm import ranks
from dfm.config.checks import data_parallel_size
from dfm.config.load import bridge_is_installed
from dfm.config.schema import Config
from dfm.errors import UserError

BRIDGE = "--no-deps megatron-core==0.21.0 megatron-bridge==0.8.0"


def train(config: Config) -> Path | None:
    """Train, or resume, and return the run folder. Under `torchrun`, call this on every rank.

    `dfm.config.load.load_config` makes a config from a YAML file and overrides.
    """
    _check_quickly(config)

    from dfm.sampling.clips import release_memory
    from dfm.training.expert_runs import runs_of
    from dfm.training.faults import shared_failure

    with ranks.process_group(config.dist.distributed_timeout_minutes), shared_failure():
        if "save" not in config.checkpoint.model_fields_set:
            config = config.updated("checkpoint", save=_new_run_folder())
        runs = runs_of(config)
        for number, run in enumerate(runs):
            if number:
                release_memory()
            folder, stopped = _run(run)
            if stopped:
                break
    return folder and folder.parent if len(runs) > 1 else folder


def _run(config: Config) -> tuple[Path | None, bool]:
    """The run folder, and whether the run was asked to stop."""
    from dfm.training.job import Job
    from dfm.training.setup import set_up

    job = Job(set_up(config, ranks.world_size()))
    if job.first_step > config.train.train_iters:
        if ranks.rank() == 0:
            run = f"{config.model.expert} expert" if config.model.expert else "run"
            print(f"The {run} has already reached step {job.first_step - 1}; raise train.train_iters to go on.")
        return (job.resume.path.parent.parent if job.resume else None), False
    engine = import_module(f"dfm.{config.engine}.engine")
    with job:
        engine.run(job)
        return config.checkpoint.save, job.was_asked_to_stop()


def _check_quickly(config: Config) -> None:
    """The refusals that need no torch, which takes seconds to import."""
    from dfm.training.origin import check_divisible, resolve_model

    if config.engine == "megatron" and not bridge_is_installed():
        raise UserError(
            f"engine=megatron needs Megatron-Bridge; add it with `{_add_bridge()}`, or set engine=automodel"
        )
    data_parallel_size(config, ranks.world_size())
    path = config.dataset.path
    if not path and not config.dataset.mock:
        raise UserError("there is no data; set dataset.path to the output of `dfm prepare`, or pass --mock")
    if path and "://" not in path and not Path(path).expanduser().exists():
        raise UserError(f"dataset.path={path} does not exist; set it to the output of `dfm prepare`")
    if not config.model.pretrained:
        check_divisible(config.model, resolve_model(config.model)[0])


def _add_bridge() -> str:
    """The command for this very environment. One that uv made has no pip."""
    python = shlex.quote(sys.executable)
    if find_spec("pip"):
        return f"{python} -m pip install {BRIDGE}"
    return f"uv pip install --python {python} --compile-bytecode {BRIDGE}"


def _new_run_folder() -> Path:
    import torch.distributed as dist

    stamp = time.strftime("%Y%m%d-%H%M%S")
    chosen = [Path("runs", f"{stamp}-{secrets.token_hex(3)}")]  # the jobs of a sweep start in the same second
    dist.broadcast_object_list(chosen)
    return chosen[0]
