import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dfm.ops.attention import Segments, attend, backends, matmul, packed
from tests.support.oracle import relative_error


def masked_attention(q, k, v, segments, bias):
    """One dense attention in fp64, under a block-diagonal mask."""
    rows, columns = (torch.repeat_interleave(torch.tensor(x)).to(q.device) for x in (segments.queries, segments.keys))
    mask = torch.where(rows[:, None] == columns, 0.0 if bias is None else bias, -torch.inf).double()
    return F.scaled_dot_product_attention(*(x.double().transpose(0, 1) for x in (q, k, v)), mask).transpose(0, 1)


def check(segments, biased, tolerance, size=8, device="cpu", dtype=torch.float32, fused=False, spread=1):
    torch.manual_seed(0)
    counts = sum(segments.queries), sum(segments.keys), sum(segments.keys)
    inputs = [torch.randn(count, 3, size, device=device, dtype=dtype, requires_grad=True) for count in counts]
    inputs[:2] = (spread * x for x in inputs[:2])
    bias = torch.randn(counts[1], device=device) if biased else None
    actual, expected = attend(*inputs, segments, bias, fused), masked_attention(*inputs, segments, bias)
    direction = torch.randn_like(actual)
    assert relative_error(actual, expected) < tolerance
    grads = (torch.autograd.grad(out, inputs, direction.to(out.dtype)) for out in (actual, expected))
    for ours, theirs in zip(*grads, strict=True):
        assert relative_error(ours, theirs) < tolerance


pairs = st.lists(st.tuples(st.sampled_from([0, 1, 4, 9]), st.sampled_from([2, 5])), min_size=1, max_size=5)


@given(pairs.filter(lambda pairs: any(queries for queries, _ in pairs)), st.booleans())
def test_equals_masked_dense_attention(pairs, biased):
    check(Segments(*zip(*pairs, strict=True)), biased, 1e-5)


@pytest.mark.compiler
def test_attention_by_matmuls_keeps_large_logits_precise(monkeypatch):
    monkeypatch.setattr(matmul, "_BLOCK", 1000)  # so that both heads and queries are cut into blocks
    monkeypatch.setattr(packed, "choose", lambda *_: matmul.CPU_MATMUL)
    check(Segments((70, 12, 33), (41, 35, 9)), True, 2e-2, size=64, dtype=torch.bfloat16, fused=True, spread=4)


def test_the_bias_stays_in_fp32_beside_bf16():
    q, k = torch.zeros(1, 1, 8, dtype=torch.bfloat16), torch.zeros(2, 1, 8, dtype=torch.bfloat16)
    v = torch.tensor([1.0, -1.0], dtype=torch.bfloat16)[:, None, None].expand(2, 1, 8)
    out = attend(q, k, v, Segments((1,), (2,)), torch.tensor([64.2, 64.0]))  # bf16 cannot tell these apart
    assert out[0, 0, 0].item() == pytest.approx(torch.tanh(torch.tensor(0.1)).item(), rel=0.03)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 7))
def test_ranks_share_out_every_query(lengths, span):
    whole = Segments(tuple(lengths), tuple(lengths))
    parts = [whole.within(range(start, start + span)).queries for start in range(0, sum(lengths), span)]
    assert [sum(counts) for counts in zip(*parts, strict=True)] == lengths


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float32, 1e-5)])
def test_every_gpu_backend(fused, dtype, tolerance):
    lengths = (1560, 1560, 77, 3, 2049, 300)
    options = {"size": 128, "device": "cuda", "dtype": dtype, "fused": fused}
    check(Segments(lengths, lengths), False, tolerance, **options)
    check(Segments((5000, 0, 1560, 1), (129, 7, 512, 2)), True, tolerance, **options)


@pytest.mark.gpu
def test_long_segments_go_to_a_library_kernel_in_equal_groups():
    lengths = (1560, 1560, 77, 3, 2049)
    runs = packed._runs(Segments(lengths, lengths), (), torch.device("cuda"), torch.bfloat16, 128, False, True)
    if runs[0].backend is not backends.FLASH:
        assert [run.segments.queries for run in runs] == [(1560, 1560), (77, 3), (2049,)]
        assert [run.backend for run in runs] == [backends.CUDNN, backends.TILED, backends.CUDNN]


@pytest.mark.compiler
def test_the_matmul_attention_does_not_compile_again_for_each_length():
    def run(queries, keys):
        q, (k, v) = torch.randn(queries, 2, 16).bfloat16(), torch.randn(2, keys, 2, 16).bfloat16()
        arguments = q, k, v, None, Segments((queries,), (keys,))
        matmul.CPU_MATMUL.backward(q, *arguments, matmul.CPU_MATMUL.forward(*arguments))
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert run(130, 101) == run(170, 233) == run(128, 384)
