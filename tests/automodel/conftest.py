import pytest

from tests.support.runs import MOCK, save_pretrained


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    return MOCK | {"engine": "automodel", "model.pretrained": save_pretrained(tmp_path_factory.mktemp("model"))}
