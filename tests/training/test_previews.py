import json
import shutil

import imageio.v3 as iio
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dfm.errors import UserError
from dfm.inference.generate import generate
from tests.support.generation import FROM_SCRATCH, TRAINING, difference, prepared
from tests.support.runs import MOCK, train_run, train_with, trained

PROMPTS = ["a red cat", "../<b>猫</b>", "a blue square moving up"]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    data = prepared(tmp_path_factory.mktemp("data"), "builtin")
    sampling = {"train.eval_interval": 1, "train.eval_iters": 0, "samples.prompts": PROMPTS, "samples.steps": 3}
    return TRAINING | FROM_SCRATCH | sampling | {"dataset.path": data}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"engine": "automodel"}),
        (2, {"model.pipeline_model_parallel_size": 2}),
        pytest.param(2, {"ddp.use_megatron_fsdp": True}, marks=slow),
        pytest.param(2, {"engine": "automodel", "model.context_parallel_size": 2}, marks=slow),
        pytest.param(4, {"model.tensor_model_parallel_size": 2, "model.sequence_parallel": True}, marks=slow),
    ],
)
def test_samples_are_what_generate_gives_for_that_step(settings, tmp_path, ranks, layout):
    run = train_run(tmp_path / "run", settings | layout | {"samples.frames": 1, "samples.height": 48}, ranks)
    files = generate(run.path, PROMPTS, tmp_path / "own.png", height=48, steps=3, precision="fp32")
    for number, file in enumerate(files):
        first, last = (iio.imread(run.path / f"samples/step_000000{step}/{number:02d}.png") for step in (1, 2))
        assert difference(last, iio.imread(file)) <= 1 < difference(first, last)


def test_videos_reach_the_folder_and_both_loggers_and_leave_the_training_alone(settings, tmp_path):
    run = train_run(tmp_path / "run", settings | {"logger.wandb_project": "previews"})
    assert json.loads((run.path / "samples/prompts.json").read_text()) == PROMPTS
    videos = sorted(run.path.glob("samples/step_*/*.mp4"))
    assert [iio.imread(video, plugin="pyav").shape for video in videos] == [(5, 32, 64, 3)] * 6
    images = EventAccumulator(str(run.path / "tensorboard")).Reload().Images("samples/01")
    assert [(it.step, len(iio.imread(it.encoded_image_string, extension=".gif"))) for it in images] == [(1, 5), (2, 5)]
    logged = {file.read_bytes() for file in run.path.glob("wandb/offline-run-*/files/media/videos/**/*.mp4")}
    assert logged == {video.read_bytes() for video in videos}
    plain = {key: value for key, value in settings.items() if not key.startswith(("samples.", "train.eval"))}
    expected = trained(train_run(tmp_path / "plain", plain))
    assert all(weight.equal(expected[name]) for name, weight in trained(run).items())


def test_an_impossible_size_is_refused_at_start_up(settings, tmp_path):
    with pytest.raises(UserError, match=r"samples\.frames is 4, .* use 1 or 5"):
        train_with(settings | {"samples.frames": 4, "checkpoint.save": tmp_path / "run"})
    assert not (tmp_path / "run").exists()


def test_someone_elses_samples_folder_is_left_alone(settings, tmp_path):
    (tmp_path / "samples").mkdir()
    with pytest.raises(UserError, match="did not write"):
        train_with(settings | {"checkpoint.save": tmp_path})


def test_only_a_resume_continues_a_wandb_run(tmp_path):
    def ids_after(steps):
        keys = MOCK | FROM_SCRATCH | {"engine": "automodel", "logger.wandb_project": "ids", "train.train_iters": steps}
        folder = train_run(tmp_path / "run", keys).path
        return {file.name for file in folder.glob("wandb/offline-run-*/run-*.wandb")}

    first = ids_after(1)
    assert len(first) == 1
    assert ids_after(2) == first
    shutil.rmtree(tmp_path / "run")
    assert ids_after(1) != first
