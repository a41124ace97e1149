"""FP8, which a CPU emulates."""

import pytest
import torch

from dfm import ranks
from dfm.automodel import fp8
from dfm.errors import UserError
from dfm.ops.parallel import Parallel
from tests.engines.support import SP, flat
from tests.support.oracle import relative_error
from tests.support.runs import MOCK, TINY, config_of, gradients, save_pretrained

ALIGNED = TINY.model_copy(update={"hidden_size": 64, "num_attention_heads": 4})


def rounded(tensor, dtype):
    """Scaled so that the largest value is the format's largest, rounded, and scaled back."""
    scale = torch.finfo(dtype).max / tensor.abs().max().double()
    return (tensor.float() * scale.float()).to(dtype).double() / scale


@pytest.mark.parametrize(("name", "gradient_type"), [("hybrid", torch.float8_e5m2), ("e4m3", torch.float8_e4m3fn)])
def test_a_linear_rounds_its_three_matmuls_operands(name, gradient_type):
    torch.manual_seed(0)
    device = ranks.device()
    linear = fp8.fp8_linears(name, Parallel(), device)("row", 48, 32).to(device)
    for tokens in (37, 50):  # neither is a multiple of 16
        x, upstream = torch.randn(tokens, 48, device=device, requires_grad=True), torch.randn(tokens, 32, device=device)
        output = linear(x)
        to_x, to_weight = torch.autograd.grad(output, (x, linear.weight), upstream)
        x8, weight8 = (rounded(tensor.detach(), torch.float8_e4m3fn) for tensor in (x, linear.weight))
        upstream8 = rounded(upstream, gradient_type)
        assert relative_error(output, x8 @ weight8.T + linear.bias) < 2e-3  # FP8's own error is 4e-2
        assert relative_error(to_x, upstream8 @ weight8) < 2e-3
        assert relative_error(to_weight, upstream8.T @ x8) < 2e-3


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    model = save_pretrained(tmp_path_factory.mktemp("model"), ALIGNED)
    return MOCK | {"engine": "automodel", "precision": "bf16", "model.pretrained": model}


@pytest.mark.parametrize(
    ("count", "layout", "adapters"),
    [pytest.param(1, {}, {"lora.rank": 4}, id="lora"), pytest.param(4, SP, {}, id="fsdp2-sp2")],
)
def test_gradients_stay_near_those_of_bf16(tmp_path, bf16, count, layout, adapters):
    _, expected = gradients(tmp_path / "bf16", bf16 | adapters | layout, count)
    _, actual = gradients(tmp_path / "fp8", bf16 | adapters | layout | {"model.fp8": "hybrid"}, count)
    assert 0.005 < relative_error(flat(actual), flat(expected)) < 0.15


def test_widths_that_fp8_cannot_take_are_refused():
    with pytest.raises(UserError, match="multiples of 16"):
        fp8.fp8_linears("hybrid", Parallel(), torch.device("cpu"))("column", 72, 96)


def test_fp8_and_fp32_are_refused_together(settings):
    with pytest.raises(UserError, match=r"model\.fp8 and precision=fp32"):
        config_of(settings | {"model.fp8": "hybrid"})
