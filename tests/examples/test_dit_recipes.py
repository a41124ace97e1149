"""The DiT examples, and DiT on real data through real encoders. The slow tests download t5-small and sd-vae-ft-mse."""

import runpy
import shutil
import sys
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
import torch

from dfm import encoders
from dfm.config.load import load_config
from dfm.diffusion.edm import EDM
from dfm.encoders.video_file import to_frames
from dfm.training.loss import build_objective
from dfm.training.run_folder import RunFolder
from dfm.training.setup import set_up
from tests.engines.conftest import both_engines  # noqa: F401 (a fixture)
from tests.support.clips import read_samples, real_clip
from tests.support.ranks import run_ranks
from tests.support.runs import overrides_of

EXAMPLES = Path(__file__).parents[2] / "examples"
RECIPE = EXAMPLES / "megatron/recipes/dit"
CONFIGS = sorted([*RECIPE.glob("conf/*.yaml"), *EXAMPLES.glob("automodel/dit/*.yaml")])


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.name)
def test_a_config_trains_dit_with_edm_on_the_ranks_that_the_readme_gives_it(file):
    (row,) = (line for line in (RECIPE / "README.md").read_text().splitlines() if f"/{file.name}` |" in line)
    config, ranks = load_config(file, ["dataset.mock=true", "dataset.mock_shapes=[[1,8,8]]"]), int(row.split("|")[2])
    setup = set_up(config, ranks)
    assert setup.record.architecture.family == "dit"
    assert isinstance(build_objective(setup.config.diffusion), EDM)


def run_script(script, *arguments):
    sys.argv = [str(script), *map(str, arguments)]
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(script), run_name="__main__")


def run_digits(folder):
    return runpy.run_path(str(EXAMPLES / "digits.py"))["read_as_prompted"](folder)


@pytest.mark.slow
def test_nine_in_ten_generated_digits_read_as_prompted(tmp_path):
    (share,) = run_ranks(1, run_digits, tmp_path)
    print(f"{share:.1%} read as prompted")
    assert share >= 0.9


CLIPS = {"bigbuckbunny.mp4": "a cartoon rabbit", "carphone_pristine.mp4": "a man in a car"}


def run_recipe(folder):
    names = ["--vae", "stabilityai/sd-vae-ft-mse", "--text-encoder", "google-t5/t5-small"]
    size = ["--height", 64, "--width", 64, "--frames", 3, "--fps", 2, "--val-share", 0]
    run_script(RECIPE / "prepare_dit_dataset.py", folder / "clips", folder / "data", *names, *size)
    keys = {"dataset.path": folder / "data", "checkpoint.save": folder / "run", "train.train_iters": 400}
    keys |= {"diffusion.caption_dropout": 0, "diffusion.log_sigma_mean": -0.4, "diffusion.log_sigma_std": 1.4}
    keys |= {"optimizer.lr": 3e-3}
    run_script(RECIPE / "pretrain_dit_model.py", "-c", RECIPE / "conf/digits.yaml", *overrides_of(keys))
    prompts = [f"--prompt={caption}" for caption in CLIPS.values()]
    run_script(RECIPE / "inference_dit_model.py", folder / "run", *prompts, "--guidance=1", f"--out={folder}/clip.mp4")


@pytest.mark.slow
@pytest.mark.usefixtures("both_engines")
def test_the_recipe_learns_two_real_clips_through_an_image_vae(tmp_path):
    (tmp_path / "clips").mkdir()
    for name, caption in CLIPS.items():
        shutil.copyfile(real_clip(name), tmp_path / "clips" / name).with_suffix(".txt").write_text(caption)
    run_ranks(1, run_recipe, tmp_path)

    record = RunFolder(tmp_path / "run").record()
    assert (record.engine, record.architecture.latent_channels, record.architecture.text_width) == ("megatron", 4, 512)
    latents = torch.stack([sample["latents"] for sample in read_samples(tmp_path / "data")])
    real = np.stack([*map(to_frames, encoders.load_vae(record.encoders.vae).decode(latents))]).astype(float)
    generated = np.stack([iio.imread(file, plugin="pyav") for file in sorted(tmp_path.glob("clip_*.mp4"))])
    assert generated.shape == (2, 3, 64, 64, 3)
    errors, apart = abs(generated - real).mean((1, 2, 3, 4)), abs(real[0] - real[1]).mean()
    print(f"errors of {errors} grey levels, where the clips are {apart:.0f} apart")
    assert errors.max() < apart / 3
