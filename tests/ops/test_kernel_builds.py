"""Every kernel compiles for Hopper and Blackwell at the real widths. That needs no GPU."""

import os
import subprocess
import sys

import pytest
import torch


def build_all(capability):
    """Run the ops with each launch turned into a compilation, so that what is built is what they would launch."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    from dfm.ops.attention import Segments
    from dfm.ops.kernels import adaln, attention, norm_rope

    def build(kernel, *arguments, grid, warmup, **keywords):
        options = {key: keywords.pop(key) for key in ("num_warps", "num_stages") if key in keywords}
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
        types = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
        aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(types.values()) if kind[0] == "*"}
        source = ASTSource(kernel, types, constants, aligned)
        built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        assert built.asm["cubin"]
        assert built.metadata.shared <= 227 * 1024
        print(kernel.fn.__module__, kernel.fn.__name__)

    JITFunction.run = build
    for heads in (12, 40):
        x = torch.zeros(4, heads, 128, dtype=torch.bfloat16, requires_grad=True)
        flat, table, owners = x.flatten(1), torch.zeros(2, heads * 128), torch.zeros(4, dtype=torch.int64)
        adaln.gated_add(flat, adaln.modulate(flat, table, table, owners, 1e-6), table, owners).sum().backward()
        for variance in (None, torch.ones(4, 1, 1)):
            norm_rope.norm_rope(x, x[0], torch.zeros(4, 64, 2), variance, False, 1e-6).sum().backward()
    for bias, meets in ((torch.zeros(4), None), (None, torch.ones(1, 40, 1, 1, dtype=torch.bool))):
        arguments = x, x, x, bias, Segments((4,), (4,))
        attention.attention_backward(x, *arguments, *attention.attention_forward(*arguments, meets), meets)


@pytest.mark.parametrize(
    "capability", [90, pytest.param(100, marks=pytest.mark.slow), pytest.param(103, marks=pytest.mark.slow)]
)
def test_kernels_compile(capability):
    script = f"from tests.ops.test_kernel_builds import build_all; build_all({capability})"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(set(result.stdout.splitlines())) == 10
