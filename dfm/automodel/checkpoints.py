"""Checkpoints, written by AutoModel's checkpointer.

model/                 the trained parameters' shards: the whole model, or a LoRA run's adapters
model/consolidated/    with `checkpoint.save_consolidated`, the same as one Diffusers model
optim/                 Adam's state and the EMA
"""

import logging
import warnings
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

from nemo_automodel.components.checkpoint import CheckpointingConfig, checkpointing
from nemo_automodel.components.checkpoint.config import SaveConsolidatedMode
from torch import Tensor, nn

from dfm.automodel.optimizer import Optimizer
from dfm.training.job import Job
from dfm.training.run_folder import Checkpoint, Location
from dfm.training.stored_weights import StoredWeights

_STATE, _UPDATES = "optim", "updates"

# The checkpointer advises on options of AutoModel's own recipes, and calls a deprecated part of PyTorch.
checkpointing.logger.setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="nemo_automodel")


def save(job: Job, step: int, optimizer: Optimizer) -> None:
    parameters, consolidated = optimizer.parameters, job.config.checkpoint.save_consolidated
    model = _as_module(parameters.distributed(parameters.masters))
    model.config = {"_class_name": job.architecture.diffusers_class} | job.architecture.to_diffusers()  # type: ignore[assignment]
    state = {_UPDATES: optimizer.updates[:1].clone()}
    for kind, tensors in optimizer.state.items():
        state |= {f"{kind}.{name}": tensor for name, tensor in parameters.distributed(tensors).items()}

    weights = Location(storage="safetensors" if consolidated else "dcp", folder="model")
    with (
        job.saving(step, weights, _location("ema")) as path,
        closing(_checkpointer(path, optimizer, consolidated)) as writer,
    ):
        writer.save_model(model, str(path))
        writer.save_distributed_state(SimpleNamespace(state_dict=lambda: state), _STATE, str(path))


def load(checkpoint: Checkpoint, optimizer: Optimizer) -> None:
    """Into any layout. AutoModel's own loader would unpickle the checkpoint's index, and so run any code in it."""
    parameters = optimizer.parameters
    parameters.fill(parameters.masters, StoredWeights(checkpoint.path, checkpoint.record.weights))
    for kind, tensors in optimizer.state.items():
        parameters.fill(tensors, StoredWeights(checkpoint.path, _location(kind)))
    optimizer.updates.copy_(StoredWeights(checkpoint.path, Location(storage="dcp", folder=_STATE)).read(_UPDATES))


def _location(kind: str) -> Location:
    return Location(storage="dcp", folder=_STATE, prefix=f"{kind}.")


def _checkpointer(path: Path, optimizer: Optimizer, consolidated: bool) -> checkpointing.Checkpointer:
    config = CheckpointingConfig(
        checkpoint_dir=path.parent,
        model_save_format="safetensors" if consolidated else "torch_save",
        save_consolidated=False,
        diffusers_compatible=True,
    )
    if consolidated:  # as an argument, this sets up the root logger to warn about Transformers 4
        config.save_consolidated = SaveConsolidatedMode.EVERY
    mesh = optimizer.parameters.mesh
    return config.build(dp_rank=mesh.data.get_local_rank(), tp_rank=mesh.parallel.tp_rank, pp_rank=0)


def _as_module(tensors: Mapping[str, Tensor]) -> nn.Module:
    """The checkpointer takes a module, and the model itself holds compute copies and frozen weights."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        owner = root
        for child in path:
            if not hasattr(owner, child):
                owner.add_module(child, nn.Module())
            owner = owner.get_submodule(child)
        owner.register_buffer(leaf, tensor)
    return root
