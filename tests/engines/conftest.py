import pytest

from dfm.config.load import bridge_is_installed
from tests.engines.support import LONG_RUN, SMALL
from tests.support.runs import MOCK, save_pretrained, train_run

_NEEDS_BRIDGE = pytest.mark.skipif(not bridge_is_installed(), reason="needs Megatron-Bridge")


@pytest.fixture(scope="session", params=["automodel", pytest.param("megatron", marks=_NEEDS_BRIDGE)])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def both_engines():
    if not bridge_is_installed():
        pytest.skip("needs Megatron-Bridge")


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    return save_pretrained(tmp_path_factory.mktemp("pretrained"))


@pytest.fixture(scope="session")
def settings(engine, pretrained):
    return MOCK | {"engine": engine, "model.pretrained": pretrained}


@pytest.fixture(scope="session")
def uninterrupted(settings, tmp_path_factory):
    """A run on two ranks that has all its checkpoints. Tests only read it."""
    return train_run(tmp_path_factory.mktemp("uninterrupted"), settings | LONG_RUN, ranks=2)


@pytest.fixture(scope="session")
def from_scratch(engine):
    """A small model for any prepared dataset."""
    return {"engine": engine, "precision": "fp32", "optimizer.lr": 1e-3} | SMALL
