"""The estimates, against traces of the real engines at real widths."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfm.models.families import PRESETS
from dfm.training.memory import GIB, Recomputation, estimate, least_recomputation, usable_bytes
from dfm.training.share import Share
from tests.support.runs import config_of, overrides_of
from tests.support.tracing import assert_as_planned, skip_on_gpu, traced_and_planned

H100 = 79 * GIB
AUTOMODEL, FSDP = {"engine": "automodel"}, {"ddp.use_megatron_fsdp": True}
LARGE = {"model.preset": "wan-14b", "model.num_layers": 8, "dataset.mock_shapes": [[24, 60, 104]]}
CP8 = LARGE | {"model.context_parallel_size": 8}
TP4 = LARGE | {"model.tensor_model_parallel_size": 4}
IMAGES = {"dataset.mock_shapes": [[1, 32, 32]] * 64, "dataset.task_encoder_seq_length": 16384}
FULL, SELECTIVE = ({"model.recompute_granularity": kind} for kind in ("full", "selective"))

QUICK = {
    "megatron": (1, {}),
    "automodel, sharded": (8, AUTOMODEL | CP8 | SELECTIVE),
}
SLOW = {
    "automodel": (1, AUTOMODEL),
    "full": (1, FULL),
    "some in full": (1, FULL | {"model.recompute_method": "block", "model.recompute_num_layers": 2}),
    "unfused": (1, {"model.compile": False}),
    "unfused fp32": (1, {"model.compile": False, "precision": "fp32"}),
    "Muon": (1, {"optimizer.optimizer": "muon", "dataset.mock_shapes": [[1, 60, 104]], "model.num_layers": 8}),
    "LoRA": (1, {"lora.rank": 32}),
    "images with long captions": (1, IMAGES | {"dataset.mock_text_tokens": 512}),
    "image to video": (1, {"model.preset": "wan-i2v-14b"}),
    "DiT": (1, IMAGES | {"model.preset": "dit-xl"}),
    "heads that CP does not divide": (8, {"model.context_parallel_size": 8}),
    "TP": (8, TP4 | SELECTIVE),
    "SP": (8, TP4 | AUTOMODEL | {"model.sequence_parallel": True}),
    "hybrid, with an EMA": (32, CP8 | AUTOMODEL | {"fsdp.replicas": 2, "ema.decay": 0.9, "train.global_batch_size": 8}),
    "sharded LoRA": (8, CP8 | AUTOMODEL | {"lora.rank": 32, "model.num_layers": 16}),
    "sharded gradients": (
        8,
        CP8 | FSDP | {"ddp.data_parallel_sharding_strategy": "optim_grads", "model.num_layers": 16},
    ),
}


@skip_on_gpu
@pytest.mark.parametrize(
    ("gpus", "settings"),
    [pytest.param(*case, id=name, marks=[pytest.mark.slow] * (name in SLOW)) for name, case in (QUICK | SLOW).items()],
)
def test_memory_and_traffic_are_within_a_tenth_of_a_trace(gpus, settings):
    assert_as_planned(*traced_and_planned(None, overrides_of({"model.num_layers": 4} | settings), gpus))


@skip_on_gpu
@pytest.mark.slow
def test_the_first_pipeline_stage_holds_a_pack_for_each_stage():
    settings = {"model.num_layers": 8, "model.pipeline_model_parallel_size": 2, "train.global_batch_size": 3}
    assert_as_planned(*traced_and_planned(None, overrides_of(settings), 2, real_ranks=True))


def share_of(settings, tokens=32760, ranks=1):
    config = config_of(settings)
    return Share.of(config, PRESETS[config.model.preset or "wan-1.3b"], ranks, np.array([tokens]), fused=True)


@pytest.mark.parametrize("engine", ["megatron", "automodel"])
def test_a_480p_clip_of_the_small_model_needs_no_recomputation_on_an_h100(engine):
    assert least_recomputation(share_of({"engine": engine}), H100) == Recomputation()
    assert least_recomputation(share_of({"engine": engine}, tokens=75600), H100).selective > 10


@given(st.sampled_from(["megatron", "automodel"]), st.integers(1000, 200_000), st.integers(24, 280))
def test_the_default_recomputation_is_the_least_that_fits(engine, tokens, gib):
    share, usable = share_of({"engine": engine}, tokens), usable_bytes(gib * GIB, 1)
    chosen = least_recomputation(share, gib * GIB)
    assert estimate(share, chosen).total <= usable or estimate(share, Recomputation(full=30)).total > usable
    if chosen != Recomputation():
        less = (
            Recomputation(chosen.full - 1, chosen.selective + 1)
            if chosen.full
            else Recomputation(0, chosen.selective - 1)
        )
        assert estimate(share, less).total > usable


def test_a_stated_recomputation_holds_whether_it_fits_or_not():
    some = FULL | {"model.recompute_method": "block", "model.recompute_num_layers": 8}
    assert least_recomputation(share_of(some), 1000 * GIB) == Recomputation(full=8)
    assert least_recomputation(share_of(SELECTIVE), GIB) == Recomputation(selective=30)
    assert least_recomputation(share_of({"model.recompute_granularity": None}), GIB) == Recomputation()
