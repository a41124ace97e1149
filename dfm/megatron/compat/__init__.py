"""Every patch to Megatron-Bridge and Megatron-Core. tests/megatron/test_compat.py shows what fails without each."""

import torch

from dfm.megatron.compat import cpu, imports, quiet, startup


def import_bridge() -> None:
    with quiet.no_warnings(), imports.optional_packages():
        imports.defer_model_zoo()
        imports.import_training_loop()
    quiet.silence()
    startup.skip_language_model_warm_up()
    startup.leave_groups_open_on_failure()
    if not torch.cuda.is_available():
        cpu.redirect_cuda()
