"""The table in docs/models.md: each model under the layouts of both engines, with LoRA, and at its tasks."""

import gc
from itertools import product

import pytest
import torch

from dfm import ranks
from dfm.config.load import bridge_is_installed
from dfm.data.prepare import prepare
from dfm.diffusion.edm_scheduler import EDMScheduler
from dfm.inference.export import export
from dfm.sampling.prompts import Prompt
from dfm.training.experts import runs_in
from dfm.training.weights import InitialWeights
from tests.engines.support import CP, SP, numbers
from tests.support.clips import write_captioned
from tests.support.dit import TINY_DIT
from tests.support.generation import difference, our_frames, save_picture
from tests.support.oracle import assert_same_gradients
from tests.support.pipelines import TEXT_WIDTH, VARIANTS, save_tiny_pipeline
from tests.support.ranks import run_ranks
from tests.support.runs import train_with, trained

pytestmark = pytest.mark.slow

MODELS = (*VARIANTS, "dit")
TAKES_TEXT_ALONE = ("t2v", "ti2v", "a14b-t2v", "dit")
TAKES_AN_IMAGE = ("i2v", "ti2v", "a14b-i2v")
METHODS = {"full": {}, "lora": {"lora.rank": 2, "lora.alpha": 8}}

MEGATRON, AUTOMODEL = ({"engine": name} for name in ("megatron", "automodel"))
LAYOUTS = {  # keys, ranks and methods
    "megatron-dp2-pp2": (MEGATRON | {"model.pipeline_model_parallel_size": 2}, 4, ["full"]),
    "megatron-tp2-sp-cp2": (MEGATRON | SP | CP, 4, ["full"]),
    "megatron-fsdp2": (MEGATRON | {"ddp.use_megatron_fsdp": True}, 2, ["full", "lora"]),
    "automodel-fsdp2": (AUTOMODEL, 2, ["full", "lora"]),
    "automodel-tp2-sp-cp2": (AUTOMODEL | SP | CP, 4, ["full"]),
}
# The engines' own tests put Wan's text-to-video model through every layout, and a14b-t2v is two of those.
SPREAD_MODELS = ("i2v", "ti2v", "a14b-i2v", "dit")

# Adam's large epsilon lets a gradient's scale show. A LoRA's first step moves only its B, so there are two.
TWO_STEPS = {
    "precision": "fp32",
    "train.train_iters": 2,
    "train.global_batch_size": 4,
    "optimizer.adam_eps": 0.01,
    "optimizer.lr": 0.1,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each model's pipeline folder, and clips and an image that were prepared for it."""
    folder, found = tmp_path_factory.mktemp("models"), {}
    for name in ("a", "b"):
        write_captioned(folder / "media", f"{name}.mp4", f"{name} red square")
    save_picture(folder / "media/c.png")
    (folder / "media/c.txt").write_text("a cat")
    for model in MODELS:
        pipeline, data = folder / model, folder / f"{model}-data"
        save_tiny_pipeline(pipeline, "t2v" if model == "dit" else model)
        if model == "dit":
            torch.manual_seed(0)
            widths = {"latent_channels": 16, "text_width": TEXT_WIDTH}
            TINY_DIT.model_copy(update=widths).stock_model().save_pretrained(pipeline / "transformer")
            EDMScheduler().save_config(pipeline / "scheduler")
        prepare(folder / "media", data, model=pipeline, height=32, width=96, frames=9, val_share=0)
        found[model] = {"model.pretrained": pipeline, "dataset.path": data}
    return found


def train_all(folder, models, layout, methods):
    gc.freeze()  # or collecting garbage among the engines' modules takes longer than the runs
    with ranks.process_group():
        for model, method in product(models, methods):
            keys = TWO_STEPS | models[model] | METHODS[method] | layout
            train_with(keys | {"checkpoint.save": folder / model / method})


@pytest.fixture(scope="module")
def alone(models, tmp_path_factory):
    run_ranks(1, train_all, folder := tmp_path_factory.mktemp("alone"), models, AUTOMODEL, METHODS)
    return folder


@pytest.fixture(scope="module", params=LAYOUTS)
def spread(request, models, tmp_path_factory):
    (layout, count, methods), folder = LAYOUTS[request.param], tmp_path_factory.mktemp("spread")
    if layout["engine"] == "megatron" and not bridge_is_installed():
        pytest.skip("needs Megatron-Bridge")
    run_ranks(count, train_all, folder, {model: models[model] for model in SPREAD_MODELS}, layout, methods)
    return folder, methods


def moves(run):
    start = InitialWeights(run.record())
    return {name: after - start.read(name) for name, after in trained(run).items()}


@pytest.mark.parametrize("model", SPREAD_MODELS)
def test_a_layout_trains_as_one_process_does(spread, alone, model):
    folder, methods = spread
    runs, references = (
        [run for method in methods for run in runs_in(root / model / method)] for root in (folder, alone)
    )
    assert len(runs) == len(methods) * (2 if model.startswith("a14b") else 1)
    for run, reference in zip(runs, references, strict=True):
        assert numbers(run) == [pytest.approx(line, rel=1e-4) for line in numbers(reference)]
        assert_same_gradients(moves(run), moves(reference), tolerance=1e-2)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model", MODELS)
def test_an_export_does_the_models_tasks_as_its_run_does(models, alone, tmp_path, model, method):
    tasks = [Prompt(prompt="a cat", frames=frames) for frames in (1, 5) if model in TAKES_TEXT_ALONE]
    tasks += [Prompt(prompt="a cat", frames=5, image=save_picture(tmp_path / "first.png"))] * (model in TAKES_AN_IMAGE)
    base, run = models[model]["model.pretrained"], alone / model / method
    exported = export(run, tmp_path / "export")
    after = our_frames(exported, tasks) if method == "full" else our_frames(base, tasks, lora=exported)
    for task, clip, from_run, before in zip(tasks, after, our_frames(run, tasks), our_frames(base, tasks), strict=True):
        assert clip.shape == (task.frames, 32, 64, 3)
        assert difference(clip, from_run) <= 1 < difference(clip, before)
