import pytest

from dfm.config.load import bridge_is_installed
from tests.megatron.layouts import TEN_STEPS
from tests.support.runs import MOCK, TINY, save_pretrained, train_run

collect_ignore_glob = [] if bridge_is_installed() else ["test_*.py"]


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """Three layers, so that two pipeline stages are uneven."""
    model = save_pretrained(tmp_path_factory.mktemp("model"), TINY.model_copy(update={"num_layers": 3}))
    return MOCK | {"engine": "megatron", "model.pretrained": model}


@pytest.fixture(scope="session")
def reference(settings, tmp_path_factory):
    """Ten steps in one process."""
    return train_run(tmp_path_factory.mktemp("reference"), settings | TEN_STEPS)
