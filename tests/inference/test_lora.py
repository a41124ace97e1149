from types import SimpleNamespace

import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanPipeline
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model, set_peft_model_state_dict
from PIL import Image
from safetensors.torch import load_file, save_file

from dfm.errors import UserError
from dfm.inference.export import export
from dfm.inference.lora import COMFY_FILE, DIFFUSERS_FILE
from dfm.models.lora import is_adapter
from tests.support.generation import difference, our_frames, save_picture, stock_frames
from tests.support.models import packed_twin, random_inputs, run_backward, stock_twin
from tests.support.oracle import assert_same_gradients, relative_error, stock_prediction
from tests.support.pipelines import save_tiny_pipeline
from tests.support.runs import TINY, train_run

LORA = {"lora.rank": 4, "lora.alpha": 10, "optimizer.lr": 0.05}


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, tuning_of):
    """A LoRA run, and its export."""
    folder = tmp_path_factory.mktemp("lora")
    return train_run(folder / "run", tuning_of("t2v") | LORA).path, export(folder / "run", folder / "out")


def stock_with(base, lora, kind=WanPipeline, **options):
    pipeline = kind.from_pretrained(base)
    pipeline.load_lora_weights(lora, adapter_name="tested", **options)
    return pipeline


def test_our_adapters_compute_what_pefts_do():
    stock, targets = stock_twin(TINY), r"blocks\.\d+\.(attn\d\.to_(q|k|v|out\.0)|ffn\.net\.(0\.proj|2))"
    base = stock.state_dict()
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=10, target_modules=targets), stock)
    adapters = {name: torch.randn_like(it) / 10 for name, it in get_peft_model_state_dict(stock).items()}
    set_peft_model_state_dict(stock, adapters)
    whole = SimpleNamespace(state_dict=lambda: base | adapters)
    ours, inputs = packed_twin(TINY, whole, lora=(4, 10)), random_inputs(TINY, [((2, 3, 2), 5), ((1, 2, 2), 9)])
    assert set(filter(is_adapter, ours.full_shapes)) == adapters.keys()
    prediction, gradients = run_backward(ours, ours(inputs))
    expected, pefts = run_backward(stock, stock_prediction(stock.double(), inputs))
    assert relative_error(prediction, expected) < 1e-5
    assert_same_gradients(gradients, {name.replace(".default", ""): gradient for name, gradient in pefts.items()})


@pytest.mark.parametrize("file", ["", COMFY_FILE])
def test_both_forms_give_the_runs_picture_in_diffusers_and_in_generate(adapted, pipeline_of, file):
    (run, out), base = adapted, pipeline_of("t2v")
    (ours,) = our_frames(run, "a red cat")
    stock = stock_with(base, out / file)
    assert difference(ours, stock_frames(stock, "a red cat")) <= 1
    assert difference(ours, our_frames(base, "a red cat", lora=out / file)[0]) <= 1
    stock.set_adapters("tested", 0.4)  # what it would be if alpha were lost
    assert difference(ours, weaker := stock_frames(stock, "a red cat")) > 1
    assert difference(our_frames(base, "a red cat", lora=out / file, lora_scale=0.4)[0], weaker) <= 1


def test_an_export_holds_only_the_adapter_unless_it_is_merged(adapted, pipeline_of, tmp_path):
    run, out = adapted
    assert {file.name for file in out.iterdir()} == {DIFFUSERS_FILE, COMFY_FILE}
    fused = stock_with(pipeline_of("t2v"), out)
    fused.fuse_lora()
    fused.unload_lora_weights()
    merged = WanPipeline.from_pretrained(export(run, tmp_path, merge=True))
    torch.testing.assert_close(merged.transformer.state_dict(), fused.transformer.state_dict())


def test_an_image_to_video_lora_keeps_its_image_attention(tuning_of, pipeline_of, tmp_path):
    run, image = train_run(tmp_path / "run", tuning_of("i2v") | LORA), save_picture(tmp_path / "first.png")
    out = export(run.path, tmp_path / "out")
    assert "diffusion_model.blocks.1.cross_attn.k_img.lora_down.weight" in load_file(out / COMFY_FILE)
    stock = stock_with(pipeline_of("i2v"), out / COMFY_FILE, WanImageToVideoPipeline)
    (ours,) = our_frames(run.path, "a cat", image=image)
    assert difference(ours, stock_frames(stock, "a cat", image=Image.open(image))) <= 1


def foreign_lora(form):
    """Other trainers' names, in bf16, with mixed ranks, biases, and linears that we never adapt."""
    torch.manual_seed(0)
    linears, down, up = {
        "peft": (
            ["transformer.blocks.0.attn1.to_v", "transformer.condition_embedder.text_embedder.linear_2"],
            "lora_A",
            "lora_B",
        ),
        "comfy": (
            ["diffusion_model.blocks.0.self_attn.v", "diffusion_model.blocks.1.cross_attn.o"],
            "lora_down",
            "lora_up",
        ),
        "musubi": (
            [f"lora_unet_blocks_0_{kind}_attn_{it}" for kind in ("self", "cross") for it in "qkvo"],
            "lora_down",
            "lora_up",
        ),
    }[form]
    tensors = {}
    for rank, linear in enumerate(linears, 2):
        tensors |= {f"{linear}.{down}.weight": torch.randn(rank, 48), f"{linear}.{up}.weight": torch.randn(48, rank)}
        tensors |= {f"{linear}.diff_b": torch.randn(48)} if form == "comfy" else {}
        tensors |= {f"{linear}.alpha": torch.tensor(6.0)} if form != "peft" else {}
    if form == "musubi":
        for place, (inputs, outputs) in {0: (48, 64), 2: (64, 48)}.items():
            linear = f"lora_unet_blocks_0_ffn_{place}"
            tensors |= {
                f"{linear}.{down}.weight": torch.randn(2, inputs),
                f"{linear}.{up}.weight": torch.randn(outputs, 2),
            }
            tensors |= {f"{linear}.alpha": torch.tensor(6.0)}
    return {name: (tensor / 3).bfloat16() for name, tensor in tensors.items()}


@pytest.mark.parametrize("form", ["peft", "comfy", "musubi"])
def test_other_peoples_loras_load_as_in_diffusers(pipeline_of, tmp_path, form):
    save_file(foreign_lora(form), file := tmp_path / "theirs.safetensors")
    (ours,) = our_frames(pipeline_of("t2v"), "a cat", lora=tmp_path)
    assert difference(ours, stock_frames(stock_with(pipeline_of("t2v"), file), "a cat")) <= 1
    assert difference(ours, our_frames(pipeline_of("t2v"), "a cat")[0]) > 1


@pytest.mark.parametrize("other", [{"num_layers": 1}, {"ffn_dim": 32}])
def test_a_lora_for_another_model_is_refused(adapted, tmp_path, other):
    with pytest.raises(UserError, match="not a LoRA for this model"):
        our_frames(save_tiny_pipeline(tmp_path, **other), "a cat", lora=adapted[1])


def test_files_that_are_no_lora_are_refused(pipeline_of, tmp_path):
    base = pipeline_of("t2v")
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0\0")
    half = {name: tensor for name, tensor in foreign_lora("peft").items() if "to_v.lora_A" not in name}
    save_file(half, tmp_path / "half.safetensors")
    for lora in (*tmp_path.iterdir(), tmp_path, base / "transformer"):
        with pytest.raises(UserError, match="LoRA"):
            our_frames(base, "a cat", lora=lora)
