"""What a rank holds, measured on a model large enough to stand out from the libraries."""

import ctypes
import resource

import pytest
import torch

from dfm import ranks
from dfm.automodel.mesh import Mesh
from dfm.automodel.parameters import Parameters
from dfm.models.lora import is_adapter
from dfm.training.job import Job
from dfm.training.setup import set_up
from tests.support.ranks import run_ranks
from tests.support.runs import MOCK, config_of, train_with

LARGE = MOCK | {
    "engine": "automodel",
    "model.num_layers": 16,
    "model.hidden_size": 320,
    "model.ffn_hidden_size": 1280,
    "model.num_attention_heads": 4,
    "model.compile": False,
    "dataset.mock_shapes": [[1, 4, 4]],
    "dataset.task_encoder_seq_length": 4,
}
_M_MMAP_THRESHOLD = -3


def peak_growth(settings):
    """How far building, training, saving and resuming raise this process's peak resident memory, in MiB."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # or malloc keeps freed tensors, by chance
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    train_with(settings)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="measures host memory")
def test_peak_memory_per_rank_falls_with_the_number_of_ranks(tmp_path):
    """Each run resumes the one before, on twice the ranks."""
    command = LARGE | {"checkpoint.save": tmp_path, "checkpoint.most_recent_k": 1}
    one, two, four = (
        max(run_ranks(count, peak_growth, command | {"train.train_iters": steps}))
        for steps, count in enumerate((1, 2, 4), start=1)
    )
    print(f"peak MiB a rank: {one:.0f}, {two:.0f}, {four:.0f}")
    assert two < 0.75 * one
    assert four < 0.8 * two


def _stored_types(settings):
    with ranks.process_group():
        job = Job(set_up(config_of(settings), ranks.world_size()))
        mesh = Mesh.build(job)
        parameters = Parameters.place(job.build_model(mesh.parallel), mesh)
        held = parameters.masters | parameters.frozen
        return {(is_adapter(name), tensor.dtype) for name, tensor in held.items()}


@pytest.mark.parametrize("count", [1, 2])
def test_lora_keeps_the_frozen_model_in_bf16_and_the_adapters_in_fp32(settings, count):
    lora = settings | {"precision": "bf16", "lora.rank": 4, "checkpoint.save": None}
    assert run_ranks(count, _stored_types, lora)[0] == {(False, torch.bfloat16), (True, torch.float32)}
