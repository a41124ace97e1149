import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from dfm.cli import main
from dfm.errors import UserError
from dfm.models.build import build_model
from dfm.models.families import PRESETS
from dfm.reports.plan import plan
from dfm.reports.plan_generation import UMT5_PARAMETERS, generation_memory
from dfm.training.memory import GIB, Recomputation, usable_bytes
from dfm.training.run_folder import CheckpointRecord, Location, RunFolder
from dfm.training.setup import set_up
from tests.support.models import random_inputs
from tests.support.run_logs import write_run
from tests.support.runs import TINY, config_of
from tests.support.stored import write_numbered
from tests.support.tracing import Ledger, gpu_ops

LARGE = {"model.preset": "wan-14b", "dataset.mock": True, "dataset.mock_shapes": [[24, 60, 104]]}
WAN_5B_VAE = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
WAN_5B_VAE |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("plan") / "data", 10)


def test_flops_are_bridges_count_and_full_recomputation_adds_a_forward_pass():
    flops = plan(config_of({"model.recompute_granularity": "full"}), 8).given.flops
    assert flops.model == pytest.approx(8 * 849e12, rel=1e-3)
    assert flops.repeated == pytest.approx(flops.model / 3)


def test_flops_of_mixed_sizes_are_the_sum_over_the_samples():
    shapes, lengths = [[9, 60, 104], [5, 40, 72], [1, 64, 64], [1, 48, 80]], [14040, 3600, 1024, 960]
    settings = {"dataset.mock": True, "dataset.mock_shapes": shapes, "dataset.task_encoder_seq_length": sum(lengths)}
    assert plan(config_of(settings), 1).given.flops.model == pytest.approx(sum(map(PRESETS["wan-1.3b"].flops, lengths)))


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [
        (LARGE | {"train.global_batch_size": 128}, 128),
        (LARGE | {"engine": "automodel"}, 24),
        (LARGE | {"model.recompute_granularity": "full", "model.recompute_method": "uniform"}, 16),
        ({"model.tensor_model_parallel_size": 2, "model.sequence_parallel": True, "model.tp_comm_overlap": True}, 6),
    ],
)
def test_each_suggestion_is_a_config_that_fits_and_keeps_the_batch(settings, gpus):
    planned = plan(config_of(settings), gpus)
    assert planned.best
    assert sorted(planned.best, key=lambda layout: layout.estimated_step_s) == planned.best
    for layout in planned.best:
        followed = plan(config_of(settings | layout.overrides), gpus).given
        assert followed.fits
        assert (followed.memory, followed.flops.model) == (layout.memory, planned.given.flops.model)


def test_a_model_that_does_not_fit_is_offered_offload_or_nothing():
    assert not plan(config_of(LARGE), 1).given.fits
    assert plan(config_of(LARGE), 1).best == []
    assert [it.overrides for it in plan(config_of(LARGE | {"engine": "automodel"}), 1).best] == [
        {"fsdp.cpu_offload": True}
    ]


def test_a_dataset_gives_the_pack_size_and_the_widths_that_training_takes(dataset):
    config = config_of({"dataset.path": dataset})
    share, setup = plan(config, 1).given.share, set_up(config, 1)
    assert (share.pack_tokens, share.architecture) == (setup.loader.pack_tokens, setup.record.architecture)


def test_a_run_to_start_from_gives_the_architecture(tmp_path):
    run = RunFolder(write_run(tmp_path))
    run.checkpoint_path(1).mkdir(parents=True)
    run.commit(CheckpointRecord(step=1, weights=Location(storage="dcp"), ema=None), keep=1)
    config = config_of({"checkpoint.load": tmp_path, "checkpoint.load_optim": False})
    assert plan(config, 1).given.share.architecture == TINY


@pytest.mark.parametrize(
    ("settings", "arguments", "named"),
    [
        ({}, (0,), "--gpus"),
        ({}, (1, "a100"), "--gpu a100"),
        ({}, (1, "h100", float("nan")), "--gpu-memory"),
        ({"model.context_parallel_size": 4}, (6,), "does not divide"),
        ({"model.tensor_model_parallel_size": 5}, (5,), "num_attention_heads"),
        ({"dataset.task_encoder_seq_length": 100}, (1,), "32760 tokens"),
        ({"dataset.mock": True, "dataset.mock_shapes": [[1, 1, 1]]}, (1,), "even"),
        ({"dataset.path": "nowhere"}, (1,), "not a prepared dataset"),
    ],
)
def test_bad_input_is_named(settings, arguments, named):
    with pytest.raises(UserError, match=named):
        plan(config_of(settings), *arguments)


def test_the_command_prints_every_part_and_calls_times_estimates(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["plan", "--gpus", "8", "--gpu", "H200", "model.preset=wan-14b", "model.recompute_granularity=null"])
    text = capsys.readouterr().out
    for expected in ("8 x H200", "activations", "does NOT fit", "model FLOPs", "sent by each GPU", "81 x 480 x 832"):
        assert expected in text
    assert text.count("s a step") == text.count("an estimated") + 1 > 1  # the other is "tokens a step"


def test_planning_imports_no_torch(dataset):
    script = "import sys; from dfm.cli.plan import command; command(8, sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, f"dataset.path={json.dumps(str(dataset))}"], check=True)


def test_the_small_model_generates_480p_on_a_24_gb_card():
    planned = plan(config_of({"lora.rank": 8, "dataset.mock": True}), 1, gpu_memory_gib=24e9 / GIB)
    assert planned.generation.size == (81, 480, 832)
    assert planned.generation.peak < usable_bytes(24e9, 1)
    assert planned.given.fits
    assert planned.given.recomputation != Recomputation()


def test_generations_constants_are_those_of_the_models():
    from transformers import UMT5Config, UMT5EncoderModel

    with torch.device("meta"):
        sizes = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
        assert UMT5EncoderModel(UMT5Config(**sizes)).num_parameters() == UMT5_PARAMETERS


@torch.no_grad()
def test_denoising_is_within_a_tenth_of_a_trace():
    architecture = PRESETS["wan-1.3b"].model_copy(update={"num_layers": 4})
    inputs = replace(random_inputs(architecture, [((21, 30, 52), 512)]), memo={})
    model = build_model(architecture, ops=gpu_ops(), dtype=torch.bfloat16).bfloat16()
    with Ledger() as ledger:
        model.to_empty(device="cpu")(inputs)
    assert generation_memory(architecture, (21, 60, 104)).stages["denoising"] == pytest.approx(ledger.peak, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "options", "shape"),
    [("wan-1.3b", {}, (21, 60, 104)), ("wan-1.3b", {}, (1, 60, 104)), ("wan-ti2v-5b", WAN_5B_VAE, (4, 44, 80))],
)
@torch.no_grad()
def test_decoding_is_within_a_tenth_of_a_trace(preset, options, shape):
    from diffusers import AutoencoderKLWan

    with torch.device("meta"):
        vae = AutoencoderKLWan(**options)
    with Ledger() as ledger:
        vae.to_empty(device="cpu").decode(torch.empty(1, vae.config.z_dim, *shape))
    assert generation_memory(PRESETS[preset], shape).stages["VAE"] == pytest.approx(ledger.peak, rel=0.1)
