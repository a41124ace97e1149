"""The fused path, through a whole model: compiled ops on a CPU, and kernels on a GPU."""

import pytest
import torch
from torch._dynamo.utils import counters

from dfm import ranks
from dfm.errors import UserError
from dfm.models.wan.architecture import PRESETS
from dfm.ops.fusion import select_ops, should_fuse
from tests.support.models import packed_twin, random_inputs, retained_bytes, run_backward, stock_twin
from tests.support.oracle import assert_same_gradients, relative_error, stock_prediction
from tests.support.runs import TINY

DEVICE = ranks.device()
PACKS = [
    [((3, 3, 5), 7), ((1, 3, 3), 2), ((2, 1, 4), 30)],
    [((2, 4, 4), 1)],
    [((1, 2, 3), 5)] * 6,
    [((6, 4, 3), 9), ((9, 22, 23), 12)],
]


@pytest.mark.compiler
def test_fused_ops_match_stock_and_compile_once_for_all_packs():
    stock = stock_twin(TINY).double()
    model = packed_twin(TINY, stock, DEVICE, ops=select_ops(DEVICE, fused=True))
    graphs = set()
    for samples in PACKS:
        inputs = random_inputs(TINY, samples)
        stock.zero_grad()
        model.zero_grad()
        expected, expected_gradients = run_backward(stock, stock_prediction(stock, inputs))
        actual, gradients = run_backward(model, model(inputs.to(DEVICE)))
        assert relative_error(actual, expected) < 1e-5
        assert_same_gradients(gradients, expected_gradients)
        graphs.add(counters["stats"]["unique_graphs"])
    assert len(graphs) == 1


@pytest.mark.compiler
def test_without_a_compiler_nothing_is_fused(monkeypatch):
    assert should_fuse(None, DEVICE, True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not should_fuse(None, DEVICE, True)
    with pytest.raises(UserError, match=r"model\.compile"):
        should_fuse(True, DEVICE, True)


@pytest.mark.slow
@pytest.mark.compiler
def test_a_block_keeps_at_most_70_kib_a_token():
    architecture = PRESETS["wan-1.3b"].model_copy(update={"num_layers": 1})
    model = packed_twin(
        architecture, stock_twin(architecture), DEVICE, ops=select_ops(DEVICE, True), dtype=torch.bfloat16
    )
    small, large = (retained_bytes(model, random_inputs(architecture, [((t, 8, 8), 9)]).to(DEVICE)) for t in (2, 4))
    assert 45 * 1024 < (large - small) / 128 < 70 * 1024  # with the embedding's and the head's


@pytest.mark.gpu
def test_a_bf16_step_is_as_accurate_as_stock_and_never_waits_for_the_gpu():
    architecture = PRESETS["wan-1.3b"].model_copy(update={"num_layers": 2})
    stock = stock_twin(architecture).to(DEVICE)
    inputs = random_inputs(architecture, [((2, 30, 26), 90), ((1, 30, 52), 20), ((1, 9, 7), 512)])
    model = packed_twin(architecture, stock, DEVICE, ops=select_ops(DEVICE, True), dtype=torch.bfloat16)
    on_device = inputs.to(DEVICE)
    exact = run_backward(stock, stock_prediction(stock, on_device))
    stock.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        theirs = run_backward(stock.bfloat16(), stock_prediction(stock, on_device))
    ours = run_backward(model, model(on_device))

    def errors(result):
        flat = (torch.cat([grads[name].flatten() for name in exact[1]]) for grads in (result[1], exact[1]))
        return torch.tensor([relative_error(result[0], exact[0]), relative_error(*flat)])

    assert (errors(ours) < 1.2 * errors(theirs)).all(), (errors(ours), errors(theirs))
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(inputs.to(DEVICE)).float().square().mean().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
