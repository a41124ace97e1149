from functools import cache

import pytest

from tests.support.pipelines import save_tiny_pipeline


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(variant, seed)` is the folder of a tiny pipeline, which tests must not change."""
    return cache(lambda variant="t2v", seed=0: save_tiny_pipeline(tmp_path_factory.mktemp(variant), variant, seed))
