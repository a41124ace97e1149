import os

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    TOKENIZERS_PARALLELISM="false",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import HealthCheck, settings

from dfm.ops.fusion import can_compile

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "dfm", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("dfm")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("compiler") and not can_compile():
        pytest.skip("needs a C++ compiler and Python's headers")


@pytest.fixture(autouse=True, scope="session")
def heap_that_shrinks():
    """Traces reserve far more memory than there is. If this process kept it, as a fused run does, it could not fork."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dfm.ops.fusion._keep_freed_memory", lambda: None)
        yield
