from importlib.util import find_spec

import pytest
import torch

from dfm import ranks
from dfm.models.plan import SplitLinear
from dfm.ops.parallel import Parallel
from tests.megatron.layouts import SP
from tests.support.ranks import run_ranks
from tests.support.runs import train_run

needs_te = pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine")


def plain_and_padded(length):
    from dfm.megatron.transformer_engine import with_padding

    with ranks.process_group():
        torch.manual_seed(ranks.rank())
        linear = SplitLinear(Parallel(tp=torch.distributed.group.WORLD, sequence_parallel=True), "row", 8, 6)
        x, results = torch.randn(10, 4, requires_grad=True), []
        for y in (linear(x), with_padding(linear, x, 2, length)):
            results.append([y.detach(), *torch.autograd.grad(y.square().sum(), [x, linear.weight, linear.bias])])
        return results


def test_padding_changes_no_ranks_rows_or_gradients():
    for plain, padded in run_ranks(2, plain_and_padded, None):
        torch.testing.assert_close(padded, plain)


@needs_te
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("keys", "layout", "gpus"),
    [({"model.fp8": "hybrid"}, {}, 1), ({"model.fp8": "hybrid"}, SP, 2), ({"model.tp_comm_overlap": True}, SP, 2)],
)
def test_losses_follow_those_of_plain_linears(settings, tmp_path, keys, layout, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    sizes = {"num_layers": 2, "hidden_size": 256, "ffn_hidden_size": 512, "num_attention_heads": 2, "pretrained": None}
    command = settings | layout | {f"model.{key}": value for key, value in sizes.items()}
    command |= {"precision": "bf16", "train.train_iters": 10}
    plain, tuned = train_run(tmp_path / "plain", command, gpus), train_run(tmp_path / "tuned", command | keys, gpus)
    assert [line["loss"] for line in tuned.lines()] == pytest.approx([line["loss"] for line in plain.lines()], rel=3e-2)
