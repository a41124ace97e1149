"""Either objective with either model, from training through previews and export to generation."""

import imageio.v3 as iio
import pytest
import torch
from diffusers import DiffusionPipeline, UniPCMultistepScheduler

from dfm import encoders
from dfm.cli import main
from dfm.data.prepare import prepare
from dfm.diffusion.edm import EDM
from dfm.diffusion.edm_scheduler import EDMScheduler
from dfm.encoders.video_file import to_frames
from dfm.errors import UserError
from dfm.inference.export import export
from dfm.inference.generate import generate
from dfm.models.dit.transformer import DiTTransformer3DModel
from dfm.training.job import Job
from dfm.training.setup import set_up
from tests.engines.support import SMALL
from tests.support.clips import write_captioned
from tests.support.generation import difference, our_frames
from tests.support.pipelines import save_tiny_pipeline
from tests.support.ranks import run_ranks
from tests.support.runs import config_of, train_run

PROMPT, STEPS, GUIDANCE = "a red square", 10, 2.0
PAIRS = {
    "dit-edm": {"model.preset": "dit-s"},
    "dit-flow": {"model.preset": "dit-s", "diffusion.objective": "flow", "diffusion.shift": 2},
    "wan-edm": {"model.preset": "wan-1.3b", "diffusion.objective": "edm", "diffusion.log_sigma_mean": 0},
}
SHORT_RUN = {
    "engine": "automodel",
    "precision": "fp32",
    "optimizer.lr": 2e-3,
    "train.train_iters": 6,
    "train.eval_interval": 6,
    "train.eval_iters": 0,
    "samples.prompts": [PROMPT],
    "samples.frames": 1,
    "samples.steps": STEPS,
    "samples.guidance": GUIDANCE,
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_captioned(folder / "clips", "a.mp4", PROMPT)
    prepare(folder / "clips", folder / "prepared", model="builtin", fps=12, frames=5, val_share=0)
    return folder / "prepared"


@pytest.fixture(scope="module", params=PAIRS)
def trained(request, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    run = train_run(folder / "run", SHORT_RUN | SMALL | PAIRS[request.param] | {"dataset.path": data})
    assert f"{run.record().architecture.family}-{run.record().objective}" == request.param
    return run, export(run.path, folder / "export")


@torch.no_grad()
def plain_picture(record, folder):
    """What the export gives without any of dfm's generation code."""
    generator = torch.Generator().manual_seed(0)
    if record.architecture.family == "wan":
        pipeline = DiffusionPipeline.from_pretrained(folder, trust_remote_code=True)
        size = {"height": 32, "width": 48, "num_frames": 1}
        options = {"num_inference_steps": STEPS, "guidance_scale": GUIDANCE, "generator": generator}
        return (255 * pipeline(PROMPT, **size, **options).frames[0][0]).round()
    model = DiTTransformer3DModel.from_pretrained(folder, subfolder="transformer")
    kind = EDMScheduler if record.objective == "edm" else UniPCMultistepScheduler
    scheduler, x = kind.from_pretrained(folder, subfolder="scheduler"), torch.randn(1, 12, 1, 4, 6, generator=generator)
    texts = encoders.load_text_encoder(folder).encode([PROMPT, ""])
    scheduler.set_timesteps(STEPS)
    for timestep in scheduler.timesteps:
        prompted, empty = (model(x, timestep[None], text[None], torch.tensor([12.0])).sample for text in texts)
        x = scheduler.step(empty + GUIDANCE * (prompted - empty), timestep, x).prev_sample
    return to_frames(encoders.load_vae(folder).decode(x)[0])[0]


def test_previews_generation_and_the_export_give_the_same_picture(trained, tmp_path):
    run, exported = trained
    files = [run.path / "samples/step_0000006/00.png"]
    for model in (run.path, exported):
        files += generate(model, PROMPT, tmp_path / f"{model.name}.png", steps=STEPS, guidance=GUIDANCE)
    expected = plain_picture(run.record(), exported).astype(int)
    assert len(set(expected.flat)) > 20  # so it is neither flat nor clipped
    assert [abs(iio.imread(file) - expected).max() <= 1 for file in files] == [True] * 3


def split_frames(model):
    return our_frames(model, PROMPT, steps=STEPS, tensor_parallel=2)


@pytest.mark.slow
def test_two_ranks_generate_what_one_does(trained):
    (clip,), _ = run_ranks(2, split_frames, trained[1])
    assert difference(clip, our_frames(trained[1], PROMPT, steps=STEPS)[0]) <= 1


def test_the_sampler_option_changes_the_picture(trained, tmp_path):
    for sampler in ("heun", "euler"):
        out = ["--out", str(tmp_path / f"{sampler}.png")]
        with pytest.raises(SystemExit, match="0"):
            main(["generate", str(trained[1]), "--prompt", PROMPT, "--steps", "3", "--sampler", sampler, *out])
    assert (iio.imread(tmp_path / "heun.png") != iio.imread(tmp_path / "euler.png")).any()


def test_further_training_keeps_the_objective_of_the_weights(trained, data):
    run, exported = trained
    for source in (run.path, exported):
        setup = set_up(config_of({"model.pretrained": source, "dataset.path": data}), world_size=1)
        assert setup.record.objective == run.record().objective


def objective_of(settings):
    return Job(set_up(config_of({"dataset.mock": True} | settings), world_size=1)).objective


def test_edms_keys_reach_it():
    keys = {"model.preset": "dit-b", "diffusion.log_sigma_mean": 0, "diffusion.log_sigma_std": 2}
    assert objective_of(keys) == EDM(0, 2)


@pytest.mark.parametrize("edm", [{"model.preset": "dit-s"}, {"diffusion.objective": "edm"}], ids=["default", "chosen"])
@pytest.mark.parametrize(
    ("key", "value"),
    [("mode", "finetune"), ("shift", 3), ("logit_std", 1), ("uniform_share", 0), ("weight_by_noise", True)],
)
def test_flow_keys_are_refused_under_edm(edm, key, value):
    with pytest.raises(UserError, match=f"diffusion.{key} has no effect with this run's objective, edm"):
        objective_of(edm | {f"diffusion.{key}": value})


def test_edm_keys_are_refused_under_flow():
    with pytest.raises(UserError, match=r"diffusion\.log_sigma_std has no effect"):
        objective_of({"diffusion.log_sigma_std": 1})


def test_two_experts_refuse_edm(tmp_path):
    with pytest.raises(UserError, match="two experts"):
        objective_of({"model.pretrained": save_tiny_pipeline(tmp_path, "a14b-t2v"), "diffusion.objective": "edm"})
