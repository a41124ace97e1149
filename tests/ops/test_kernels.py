"""The Triton kernels against the plain definitions: on a GPU if there is one, and otherwise in Triton's interpreter."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime import interpreter

from dfm import ranks
from dfm.ops import pointwise
from dfm.ops.attention import Segments, Sparse
from dfm.ops.attention.backends import PLAIN, TILED
from dfm.ops.kernels import adaln, attention, norm_rope
from tests.support.oracle import relative_error

DEVICE = ranks.device()
lengths = st.lists(st.sampled_from([0, 1, 5, 31, 32, 40]), min_size=1, max_size=4).filter(sum)


@pytest.fixture(autouse=True, scope="module")
def interpreter_loops():
    """Triton 3.6's interpreter turns a loop bound into an int in a way that NumPy no longer allows."""
    original = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang_tensor", patched)
        yield


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_()


def results(function, *arguments):
    out = function(*arguments)
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    inputs = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    return out, *torch.autograd.grad(out, inputs, direction)


def assert_agree(kernel, definition, *arguments, tolerance=1e-5):
    for actual, expected in zip(results(kernel, *arguments), results(definition, *arguments), strict=True):
        assert actual.dtype == expected.dtype
        assert relative_error(actual, expected) < tolerance


def adaln_cases(counts, width, dtype=torch.float32):
    torch.manual_seed(0)
    owners = torch.repeat_interleave(torch.tensor(counts)).to(DEVICE)
    x, y = (randn(len(owners), width, dtype=dtype) for _ in range(2))
    shift, gain = (randn(len(counts), width) for _ in range(2))
    yield adaln.modulate, pointwise.modulate, x, shift, gain, owners, 1e-6
    yield adaln.gated_add, pointwise.gated_add, x, y, gain, owners


def norm_rope_case(tokens, heads, size, rope, mode, dtype=torch.float32):
    torch.manual_seed(0)
    rotation = pointwise.rope_rotation(torch.randint(50, (tokens, 3), device=DEVICE), size) if rope else None
    variance = (0.5 + torch.rand(tokens, 1, 1, device=DEVICE)).requires_grad_() if mode == "split" else None
    x, gain = randn(tokens, heads, size, dtype=dtype), randn(heads, size, dtype=dtype)
    return norm_rope.norm_rope, pointwise.norm_rope, x, gain, rotation, variance, mode == "per head", 1e-6


@given(lengths, st.sampled_from([8, 72]))
@settings(max_examples=8)
def test_adaln(counts, width):
    for case in adaln_cases(counts, width):
        assert_agree(*case)


@pytest.mark.parametrize("mode", ["all heads", "per head", "split"])
@pytest.mark.parametrize("rope", [False, True])
def test_norm_rope(mode, rope):
    assert_agree(*norm_rope_case(35, 3, 12, rope, mode))


@pytest.mark.parametrize(
    ("queries", "keys", "biased"),
    [((40, 0, 3), (5, 2, 33), True), ((33, 1), (33, 1), False), ((150, 7), (3, 4), True)],
)
def test_tiled_attention(queries, keys, biased, monkeypatch):
    monkeypatch.setattr(attention, "_MIN_CHUNK", 32)  # so that a small case is summed in chunks
    torch.manual_seed(0)
    q, grad = torch.randn(2, sum(queries), 2, 12, device=DEVICE)
    k, v = torch.randn(2, sum(keys), 2, 12, device=DEVICE)
    bias, segments = 2 * torch.randn(len(k), device=DEVICE) if biased else None, Segments(queries, keys)
    forward = TILED.forward(q, k, v, bias, segments)
    actual = forward[0], *TILED.backward(grad, q, k, v, bias, segments, forward)
    biases = bias.split(keys) if biased else [None] * len(keys)
    expected = []
    for own_grad, *own in zip(grad.split(queries), q.split(queries), k.split(keys), v.split(keys), biases, strict=True):
        one = Segments((len(own[0]),), (len(own[1]),))
        expected.append((*PLAIN.forward(*own, one), *PLAIN.backward(own_grad, *own, one, ())))
    for ours, parts in zip(actual, zip(*expected, strict=True), strict=True):
        assert relative_error(ours, torch.cat(parts)) < 1e-5


def test_sparse_attention_kernel():
    torch.manual_seed(0)
    q, k, v, grad = torch.randn(4, 2 * 260, 1, 8, device=DEVICE)
    segments, outcomes = Segments((260, 260), (260, 260)), []
    for on_kernel in (True, False):
        sparse = Sparse((2, 10, 13), kept=2, fused=False, triton=on_kernel)
        forward = sparse.forward(q, k, v, None, segments)
        outcomes.append((forward[0], *sparse.backward(grad, q, k, v, None, segments, forward)))
    for actual, expected in zip(*outcomes, strict=True):
        assert relative_error(actual, expected) < 1e-5


def test_the_ops_compose_with_torch_compile():
    for op, definition, *arguments in (*adaln_cases([3, 0, 2], 8), norm_rope_case(3, 2, 6, True, "split")):
        compiled = torch.compile(lambda op, *x: 2 * op(*x), backend="aot_eager", fullgraph=True, dynamic=True)
        assert_agree(partial(compiled, op), lambda *x, plain=definition: 2 * plain(*x), *arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "size"), [(12, 128), (40, 128), (16, 72)])
def test_real_widths_in_bf16(heads, size):
    cases = [
        norm_rope_case(3001, heads, size, True, mode, torch.bfloat16) for mode in ("all heads", "per head", "split")
    ]
    for case in (*adaln_cases([0, 2500, 0, 1, 7, 493], heads * size, torch.bfloat16), *cases):
        assert_agree(*case, tolerance=4e-3)
        kernel, _, *arguments = case
        torch.testing.assert_close(results(kernel, *arguments), results(kernel, *arguments), rtol=0, atol=0)
