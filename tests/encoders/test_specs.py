import json
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline, WanPipeline

from dfm.encoders import describe, describe_pair, mismatch, save_components
from dfm.errors import UserError


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("t2v", (16, 8, 16, 0, None)),
        ("i2v", (16, 8, 16, 20, 16)),
        ("ti2v", (48, 16, 24, 0, None)),
        ("a14b-t2v", (16, 8, 16, 0, None)),
        ("a14b-i2v", (16, 8, 16, 20, None)),
    ],
)
def test_each_variant_is_described(saved, variant, expected):
    spec = describe(saved(variant))
    assert (spec.latent_channels, spec.space_stride, spec.fps, spec.condition_channels, spec.image_width) == expected


def test_encoders_fit_whatever_their_place_precision_and_file_format(saved, tmp_path):
    pipeline = WanPipeline.from_pretrained(saved()).to(torch.bfloat16)
    pipeline.save_pretrained(tmp_path)
    pipeline.vae.save_pretrained(tmp_path / "bin", safe_serialization=False)
    for spec in (describe(tmp_path), describe(saved("a14b-t2v")), describe_pair(tmp_path / "bin", tmp_path)):
        assert spec.vae_fingerprint
        assert spec.text_fingerprint
        assert mismatch(spec, describe(saved())) is None


def test_other_encoders_do_not_fit(saved):
    model = describe(saved())
    assert "VAE" in mismatch(describe_pair(saved("t2v", 1), saved()), model)
    assert "text encoder" in mismatch(describe_pair(saved(), saved("t2v", 1)), model)
    assert "12 latent channels" in mismatch(describe("builtin"), model)
    assert "image-to-video" in mismatch(model, describe(saved("i2v")))


def test_saved_components_complete_a_pipeline(saved, tmp_path):
    index = json.loads((saved("i2v") / "model_index.json").read_text())
    entries = save_components(describe(saved("i2v")), tmp_path)
    assert entries == {name: index[name] for name in entries}
    for name in ("transformer", "scheduler"):
        shutil.copytree(saved("i2v") / name, tmp_path / name)
    shutil.copy(saved("i2v") / "model_index.json", tmp_path)
    assert DiffusionPipeline.from_pretrained(tmp_path).image_encoder is not None
    assert mismatch(describe(tmp_path), describe(saved("i2v"))) is None


def test_encoders_that_changed_in_place_are_not_exported(saved, tmp_path):
    model = shutil.copytree(saved(), tmp_path / "model")
    spec = describe(model)
    shutil.copytree(saved("t2v", 1) / "vae", model / "vae", dirs_exist_ok=True)
    with pytest.raises(UserError, match="have changed"):
        save_components(spec, tmp_path / "out")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: shutil.rmtree(model), "is not a folder"),
        (lambda model: (model / "model_index.json").unlink(), "not a Diffusers pipeline"),
        (lambda model: shutil.rmtree(model / "vae"), "cannot read"),
        (lambda model: shutil.rmtree(model / "tokenizer"), "no tokenizer"),
        (lambda model: (model / "text_encoder/model.safetensors").unlink(), "no weights"),
        (lambda model: (model / "text_encoder/model.safetensors").write_text("a pointer"), "damaged"),
        (lambda model: shutil.copy(model / "transformer/config.json", model / "vae"), "not a supported VAE"),
    ],
)
def test_a_broken_pipeline_gets_a_message(saved, tmp_path, damage, message):
    model = shutil.copytree(saved(), tmp_path / "model")
    damage(model)
    with pytest.raises(UserError, match=message):
        describe(model)
