"""A run finds what it builds on, and what it was trained with, wherever it is used."""

import shutil

import pytest
import torch
from diffusers import WanPipeline

from dfm import encoders
from dfm.data.shards import write_dataset
from dfm.data.staging import EncodedSample
from dfm.errors import UserError
from dfm.inference.export import export
from tests.support.generation import (
    FROM_SCRATCH,
    TRAINING,
    difference,
    our_frames,
    prepared,
    save_picture,
    stock_frames,
)
from tests.support.runs import train_run

ON_AUTOMODEL = TRAINING | {"engine": "automodel"}


def test_a_project_moves_as_a_whole(pipeline_of, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(pipeline_of("t2v"), old / "wan")
    settings = ON_AUTOMODEL | {"dataset.path": prepared(old, old / "wan")}
    train_run(old / "runs/full", settings | {"model.pretrained": old / "wan"})
    train_run(old / "runs/lora", settings | {"model.pretrained": old / "runs/full", "lora.rank": 2})
    (expected,) = our_frames(old / "runs/lora", "a cat")
    old.rename(new)
    assert difference(our_frames(new / "runs/lora", "a cat")[0], expected) == 0
    assert difference(our_frames(export(new / "runs/lora", tmp_path / "out", merge=True), "a cat")[0], expected) == 0
    with pytest.raises(UserError, match="holds no encoders"):
        export(new / "runs/lora", tmp_path / "adapter", vae=new / "wan")


def test_a_moved_run_resumes_and_keeps_its_encoders(pipeline_of, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(pipeline_of("t2v"), old / "wan")
    train_run(old / "run", ON_AUTOMODEL | FROM_SCRATCH | {"dataset.path": prepared(old, old / "wan")})
    old.rename(new)
    run = train_run(new / "run", ON_AUTOMODEL | FROM_SCRATCH | {"dataset.path": new / "data", "train.train_iters": 3})
    assert run.record().encoders.vae == run.record().encoders.text_encoder == str(new / "wan")


@pytest.mark.parametrize("tuned", [False, True])
def test_an_export_takes_encoders_that_have_moved(pipeline_of, tmp_path, tuned):
    old, new = shutil.copytree(pipeline_of("t2v"), tmp_path / "old"), tmp_path / "new"
    model = {"model.pretrained": old} if tuned else FROM_SCRATCH
    run = train_run(tmp_path / "run", ON_AUTOMODEL | model | {"dataset.path": prepared(tmp_path, old)})
    (expected,) = our_frames(run.path, "a cat")
    old.rename(new)
    with pytest.raises(UserError, match="old is not a folder"):
        export(run.path, tmp_path / "out")
    out = export(run.path, tmp_path / "out", vae=new, text_encoder=new)
    assert difference(our_frames(out, "a cat")[0], expected) == 0


def test_a_lone_vae_cannot_stand_for_the_pipeline_that_has_clip(pipeline_of, tmp_path):
    with pytest.raises(UserError, match="no image_encoder"):
        our_frames(pipeline_of("i2v"), "a cat", image=save_picture(tmp_path / "a.png"), vae=pipeline_of("i2v") / "vae")


def test_guidance_steers_away_from_the_empty_caption_that_was_trained_on(pipeline_of, tuning_of, tmp_path):
    spec = encoders.describe(pipeline_of("t2v"))
    text = torch.randn(3, spec.text_width, generator=torch.Generator().manual_seed(0))
    sample = EncodedSample("a", torch.ones(spec.latent_channels, 2, 4, 8), ["a"], [text])
    write_dataset(tmp_path / "data", [sample], spec, empty_text=torch.zeros(1, spec.text_width))
    run = train_run(tmp_path / "run", tuning_of("t2v") | ON_AUTOMODEL | {"dataset.path": tmp_path / "data"})
    stock = WanPipeline.from_pretrained(out := export(run.path, tmp_path / "out"))
    expected = stock_frames(stock, "a cat", negative_prompt_embeds=torch.zeros(1, 512, spec.text_width))
    assert difference(stock_frames(stock, "a cat"), expected) > 1
    for model in (run.path, out):
        assert difference(our_frames(model, "a cat")[0], expected) <= 1
