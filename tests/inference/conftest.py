import functools

import pytest

from tests.support.generation import FROM_SCRATCH, TRAINING, prepared
from tests.support.pipelines import tiny_pipeline
from tests.support.runs import train_run


@pytest.fixture(scope="session")
def pipeline_of(tmp_path_factory):
    @functools.cache
    def save(variant):
        pipeline = tiny_pipeline(variant)
        for expert in filter(None, (pipeline.transformer, pipeline.transformer_2)):
            # With random weights the padding drowns the words, and a wrong prompt would give the same picture.
            expert.condition_embedder.text_embedder.linear_1.weight.data *= 100
        pipeline.save_pretrained(folder := tmp_path_factory.mktemp(variant))
        return folder

    return save


@pytest.fixture(scope="session")
def tuning_of(tmp_path_factory, pipeline_of):
    """The settings that fine-tune a variant on clips that it prepared."""

    @functools.cache
    def settings(variant):
        data = prepared(tmp_path_factory.mktemp("data"), pipeline_of(variant), fps=12)
        return TRAINING | {"model.pretrained": pipeline_of(variant), "dataset.path": data}

    return settings


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, tuning_of):
    settings = tuning_of("t2v") | {"ema.decay": 0.9, "checkpoint.save_interval": 1}
    return train_run(tmp_path_factory.mktemp("tuned"), settings)


@pytest.fixture(scope="session")
def scratch_settings(tmp_path_factory):
    return TRAINING | FROM_SCRATCH | {"dataset.path": prepared(tmp_path_factory.mktemp("data"), "builtin")}
