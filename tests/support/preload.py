"""What the fork server imports, so that ranks don't have to. A process that has touched a GPU cannot be forked."""

import gc
from contextlib import suppress
from importlib import import_module
from pathlib import Path

if not Path("/dev/nvidiactl").exists():
    for name in (
        "dfm.training.job",
        "diffusers.models.transformers.transformer_wan",
        "torch.utils.tensorboard",
        "dfm.automodel.engine",
        "dfm.automodel.checkpoints",
        "dfm.megatron.engine",
    ):
        with suppress(Exception):  # the rank that needs the module will fail with the reason
            import_module(name)
    gc.freeze()  # or each rank's first collection would copy every page of the imports
