import json
import runpy
import shutil
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler, WanImageToVideoPipeline, WanPipeline
from PIL import Image

from dfm.cli import main
from dfm.errors import UserError
from dfm.inference.generate import generate
from dfm.sampling.prompts import Prompt
from tests.support.generation import SMALL, difference, our_frames, save_picture, stock_frames
from tests.support.ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
MIXED = [
    Prompt(prompt="a red cat", height=48, width=48, frames=9),
    Prompt(prompt="the blue square moving left", height=16, width=48, frames=1, negative_prompt="green"),
    Prompt(prompt="", seed=77),
]


@pytest.mark.parametrize("variant", ["t2v", "ti2v", "a14b-t2v"])
def test_text_gives_the_stock_pipelines_picture(pipeline_of, variant):
    options = {"seed": 3, "negative_prompt": "blue", "guidance": 4.0}
    (ours,) = our_frames(pipeline_of(variant), "a red cat", **options)
    stock = WanPipeline.from_pretrained(pipeline_of(variant))
    assert difference(ours, stock_frames(stock, "a red cat", **options)) <= 1
    assert difference(ours, stock_frames(stock, "the square moving up", **options)) > 1  # so the bound means something


@pytest.mark.parametrize("variant", ["i2v", "ti2v", "a14b-i2v"])
def test_an_image_gives_the_stock_pipelines_picture(pipeline_of, variant, tmp_path):
    image = save_picture(tmp_path / "first.png")
    (ours,) = our_frames(pipeline_of(variant), "a red cat", image=image)
    stock = WanImageToVideoPipeline.from_pretrained(pipeline_of(variant))
    assert difference(ours, stock_frames(stock, "a red cat", image=Image.open(image))) <= 1


@pytest.mark.parametrize("guidance", [1.0, 5.0])
def test_each_clip_of_a_mixed_batch_is_the_stock_pipelines_for_it_alone(pipeline_of, guidance):
    prompts = [it for it in MIXED if guidance > 1 or not it.negative_prompt]
    stock, clips = (
        WanPipeline.from_pretrained(pipeline_of("t2v")),
        our_frames(pipeline_of("t2v"), prompts, seed=10, guidance=guidance),
    )
    for number, (prompt, ours) in enumerate(zip(prompts, clips, strict=True)):
        options = {"seed": 10 + number, "guidance": guidance} | prompt.model_dump(exclude_none=True)
        assert difference(ours, stock_frames(stock, **options)) <= 1


def test_the_pipelines_own_scheduler_is_used_with_the_given_shift(pipeline_of, tmp_path):
    stock = DiffusionPipeline.from_pretrained(pipeline_of("t2v"), scheduler=FlowMatchEulerDiscreteScheduler(shift=2.0))
    stock.save_pretrained(tmp_path)
    assert difference(our_frames(tmp_path, "a cat")[0], stock_frames(stock, "a cat")) <= 1
    stock.scheduler = FlowMatchEulerDiscreteScheduler(shift=9.0)
    assert difference(our_frames(tmp_path, "a cat", shift=9.0)[0], stock_frames(stock, "a cat")) <= 1


def frames_on_a_rank(model, prompts, options):
    return our_frames(model, prompts, **options)


@pytest.mark.parametrize(
    ("variant", "ranks", "layout"),
    [
        ("t2v", 2, {}),
        ("t2v", 2, {"context_parallel": 2}),
        ("a14b-t2v", 2, {"tensor_parallel": 2}),
        pytest.param("ti2v", 3, {}, marks=pytest.mark.slow),
        pytest.param("i2v", 8, {"tensor_parallel": 2}, marks=pytest.mark.slow),
    ],
)
def test_many_ranks_equal_one(pipeline_of, tmp_path, variant, ranks, layout):
    prompts = ["a cat", Prompt(prompt="a red square", width=96)] if variant == "ti2v" else MIXED
    image = {"image": save_picture(tmp_path / "first.png")} if "i2v" in variant else {}
    first, *others = run_ranks(ranks, frames_on_a_rank, pipeline_of(variant), prompts, layout | image)
    assert not any(others)
    for split, whole in zip(first, our_frames(pipeline_of(variant), prompts, **image), strict=True):
        assert difference(split, whole) <= 1


def test_bf16_stays_close(pipeline_of):
    (rough,), (exact,) = (our_frames(pipeline_of("t2v"), "a cat", precision=it) for it in ("bf16", "fp32"))
    assert 0 < np.abs(rough.astype(int) - exact).mean() < 2


def test_the_command_writes_numbered_files_and_no_prompt_becomes_a_path(pipeline_of, tmp_path, capsys):
    lines = [{"prompt": "../../a/b\\c", "frames": 9}, {"prompt": "[red]猫", "height": 16}]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    sizes = [f"--{key}={value}" for key, value in SMALL.items()]
    prompts = ["--prompt", "a cat", "--prompt-file", str(tmp_path / "prompts.jsonl")]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["generate", str(pipeline_of("t2v")), *prompts, *sizes, f"--out={tmp_path}/new/clip.mp4"])
    files = sorted(tmp_path.rglob("*.mp4"))
    assert files == [tmp_path / f"new/clip_00{number}.mp4" for number in range(3)]
    assert capsys.readouterr().out.split() == list(map(str, files))
    assert [iio.imread(file, plugin="pyav").shape[:3] for file in files] == [(5, 32, 64), (9, 32, 64), (5, 16, 64)]
    assert iio.immeta(files[0], plugin="pyav")["fps"] == 16


def test_a_png_is_one_frame_of_the_stock_pipeline(pipeline_of, tmp_path):
    (file,) = generate(
        pipeline_of("t2v"), "a cat", tmp_path / "cat.png", height=32, width=64, steps=4, precision="fp32"
    )
    stock = stock_frames(WanPipeline.from_pretrained(pipeline_of("t2v")), "a cat", frames=1)
    assert difference(iio.imread(file), stock[0]) <= 1


def test_a_run_gives_its_datas_size_and_frame_rate(tuned, tmp_path):
    (file,) = generate(tuned.path, "a cat", tmp_path / "cat.mp4", steps=1)
    assert iio.imread(file, plugin="pyav").shape == (5, 32, 64, 3)
    assert iio.immeta(file, plugin="pyav")["fps"] == 12


def test_the_example_scripts_give_the_commands_pictures(pipeline_of, tmp_path, monkeypatch):
    def script(path, *arguments):
        monkeypatch.setattr("sys.argv", [path, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / path), run_name="__main__")

    model = pipeline_of("t2v")
    script(
        "megatron/recipes/wan/inference_wan.py",
        *("--task", "t2v-1.3B", "--checkpoint_dir", model, "--t5_checkpoint_dir", model, "--vae_checkpoint_dir", model),
        *("--prompts", "a dog", "a cat", "--sizes", "16*16", "64*32", "--frame_nums", 1, "--base_seed", 4),
        *("--sample_steps", 2, "--sample_guide_scale", 3, "--offload_model", True, "--t5_cpu"),
        *("--save_file", tmp_path / "dfm.png"),
    )
    with pytest.raises(SystemExit, match=r"^0$"):
        flags = "--height=32", "--width=64", "--seed=5", "--steps=2", "--guidance=3", f"--out={tmp_path}/own.png"
        script("automodel/generate/wan_generate.py", model, "--prompt=a cat", *flags)
    assert difference(iio.imread(tmp_path / "dfm_001.png"), iio.imread(tmp_path / "own.png")) <= 1


@pytest.fixture(scope="module")
def weightless(pipeline_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless")
    for variant in ("t2v", "i2v", "ti2v"):
        shutil.copytree(pipeline_of(variant), folder / variant, ignore=shutil.ignore_patterns("*.safetensors"))
    save_picture(folder / "first.png")
    return folder


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 8}, r"--frames is 8, but the model makes 4n\+1 frames; use 5 or 9"),
        ({"frames": 0}, "--frames"),
        ({"height": 40}, "--height is 40, but the model makes multiples of 16; use 32 or 48"),
        ({"model": "ti2v", "width": 16}, "multiples of 32; use 32$"),
        ({"steps": 0}, "--steps is 0"),
        ({"seed": -1}, "--seed"),
        ({"guidance": float("nan")}, "--guidance"),
        ({"guidance": 1, "negative_prompt": "blue"}, "no effect"),
        ({"prompts": []}, "no prompt"),
        ({"out": "clip.avi"}, r"\.mp4, \.gif or \.png"),
        ({"out": "clip.png"}, "cannot hold 5 frames"),
        ({"out": "first.png/clip.mp4"}, "cannot write in"),
        ({"image": "first.png"}, "takes no image"),
        ({"model": "i2v"}, "--image"),
        ({"model": "i2v", "image": "missing.png"}, "missing.png"),
        ({"model": "i2v", "image": "t2v/model_index.json"}, "cannot be decoded"),
        ({"model": "i2v", "image": "first.png", "out": "first.png", "frames": 1}, "overwrite an input"),
        ({"model": "./missing"}, "not a folder"),
        ({"model": "t2v/vae"}, "neither a run nor"),
        ({"ema": True}, "not a run folder"),
        ({"tensor_parallel": 3}, "must divide"),
        ({"context_parallel": 2}, "start 2 or 4 with torchrun"),
        ({"lora": "missing.safetensors"}, "does not exist"),
        ({"lora_scale": 0.5}, "without --lora"),
        ({"low_noise_lora": "first.png"}, "two experts"),
    ],
)
def test_mistakes_are_one_line_before_any_weights_load(weightless, monkeypatch, options, message):
    monkeypatch.chdir(weightless)
    with pytest.raises(UserError, match=message) as refusal:
        generate(**{"model": "t2v", "prompts": "a cat", "out": "clip.mp4"} | SMALL | options)
    assert "\n" not in str(refusal.value)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["t2v", "a14b-t2v"])
def test_a_gpu_with_its_defaults_is_close_to_the_stock_pipeline(pipeline_of, variant):
    (ours,) = our_frames(pipeline_of(variant), "a red cat", precision=None)
    stock = stock_frames(WanPipeline.from_pretrained(pipeline_of(variant)), "a red cat")
    assert np.abs(ours.astype(int) - stock).mean() < 2
