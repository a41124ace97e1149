"""Wan 2.2 A14B, from one training command to its exports."""

import os
import signal
from unittest.mock import patch

import pytest
import torch
from diffusers import WanPipeline

from dfm.errors import UserError
from dfm.inference.export import export
from dfm.training.expert_runs import runs_of
from dfm.training.job import Job
from dfm.training.run_folder import RunFolder
from dfm.training.setup import set_up
from dfm.training.weights import InitialWeights
from tests.support.generation import difference, our_frames, stock_frames
from tests.support.ranks import run_ranks
from tests.support.runs import config_of, train_run, train_with, trained

COMPONENTS = {"high_noise": "transformer", "low_noise": "transformer_2"}


@pytest.fixture(scope="module")
def both(tmp_path_factory, tuning_of):
    return train_run(tmp_path_factory.mktemp("experts"), tuning_of("a14b-t2v")).path


def jobs_of(settings):
    return {config.model.expert: Job(set_up(config, 1)) for config in runs_of(config_of(settings))}


def test_each_expert_starts_from_its_own_weights_and_sees_only_its_own_noise(tuning_of, pipeline_of, tmp_path):
    stock = WanPipeline.from_pretrained(pipeline_of("a14b-t2v"))
    jobs = jobs_of(tuning_of("a14b-t2v") | {"train.train_iters": 40, "checkpoint.save": tmp_path})
    assert list(jobs) == list(COMPONENTS)
    for (name, job), (lowest, highest) in zip(jobs.items(), [(875, 1000), (0, 875)], strict=True):
        assert job.folder.path == tmp_path / name
        assert torch.equal(
            job.initial_weights.read("proj_out.weight"), getattr(stock, COMPONENTS[name]).proj_out.weight
        )
        timesteps = torch.cat([part.inputs.timesteps for step in job.steps(0, 1) for part in step.microbatches])
        assert lowest <= timesteps.min() < (lowest + highest) / 2 < timesteps.max() <= highest


def test_the_parent_folder_exports_and_generates(both, tmp_path):
    stock = WanPipeline.from_pretrained(export(both, tmp_path))
    for name, component in COMPONENTS.items():
        torch.testing.assert_close(getattr(stock, component).state_dict(), trained(RunFolder(both / name)))
    assert difference(our_frames(both, "a cat")[0], stock_frames(stock, "a cat")) <= 1


def test_one_experts_folder_takes_the_other_from_its_pipeline(both, pipeline_of):
    stock = WanPipeline.from_pretrained(pipeline_of("a14b-t2v"))
    stock.transformer_2.load_state_dict(trained(RunFolder(both / "low_noise")))
    assert difference(our_frames(both / "low_noise", "a cat")[0], stock_frames(stock, "a cat")) <= 1


def test_the_parent_folder_is_a_pretrained_model(both, tuning_of, tmp_path):
    settings = tuning_of("a14b-t2v") | {"model.pretrained": both, "checkpoint.save": tmp_path}
    jobs = jobs_of(settings)
    assert [job.objective.levels for job in jobs.values()] == [(0.875, 1), (0, 0.875)]
    for name, job in jobs.items():
        weight = InitialWeights(job.record).read("proj_out.weight")
        assert torch.equal(weight, trained(RunFolder(both / name))["proj_out.weight"])
    assert list(jobs_of(settings | {"model.expert": "low_noise"})) == ["low_noise"]
    assert list(jobs_of(settings | {"model.pretrained": both / "low_noise"})) == ["low_noise"]


def train_until_terminated(settings):
    finish_step = Job.finish_step

    def terminated(job, *arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        return finish_step(job, *arguments)

    with patch.object(Job, "finish_step", terminated):
        train_with(settings)


def test_a_stop_ends_the_command_and_the_same_command_finishes_both(both, tuning_of, tmp_path):
    run_ranks(1, train_until_terminated, tuning_of("a14b-t2v") | {"checkpoint.save": tmp_path})
    assert [folder.name for folder in tmp_path.iterdir()] == ["high_noise"]
    assert RunFolder(tmp_path / "high_noise").checkpoint().step == 1
    with pytest.raises(UserError, match="no low_noise expert yet"):
        our_frames(tmp_path, "a cat")
    train_run(tmp_path, tuning_of("a14b-t2v"))
    for name in COMPONENTS:
        torch.testing.assert_close(trained(RunFolder(tmp_path / name)), trained(RunFolder(both / name)), rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["automodel", pytest.param("megatron", marks=pytest.mark.slow)])
def test_a_lora_for_each_expert(tuning_of, pipeline_of, tmp_path, engine):
    base, lora = pipeline_of("a14b-t2v"), {"lora.rank": 2, "lora.alpha": 5, "optimizer.lr": 0.05, "engine": engine}
    run = train_run(tmp_path / "run", tuning_of("a14b-t2v") | lora, ranks=2).path
    out, stock = export(run, tmp_path / "out"), WanPipeline.from_pretrained(base)
    stock.load_lora_weights(out / "high_noise")
    stock.load_lora_weights(out / "low_noise", load_into_transformer_2=True)
    expected = stock_frames(stock, "a cat")
    apart = {"lora": out / "high_noise", "low_noise_lora": out / "low_noise"}
    for model, options in (run, {}), (base, {"lora": out}), (base, apart):
        assert difference(our_frames(model, "a cat", **options)[0], expected) <= 1
    assert difference(our_frames(base, "a cat", lora=out / "high_noise")[0], expected) > 1


def test_experts_and_whole_models_are_not_mixed_up(both, tuning_of):
    with pytest.raises(UserError, match="has no low_noise expert"):
        jobs_of(tuning_of("t2v") | {"model.expert": "low_noise"})
    with pytest.raises(UserError, match="cannot resume"):
        jobs_of(tuning_of("a14b-t2v") | {"checkpoint.save": both / "low_noise"})
    with pytest.raises(UserError, match="no high_noise expert"):
        jobs_of(tuning_of("t2v") | {"checkpoint.save": both})
