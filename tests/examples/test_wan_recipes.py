import re
import runpy
import sys
from pathlib import Path

import pytest

from dfm.config.load import load_config
from dfm.reports.plan import plan
from dfm.training.memory import Recomputation
from dfm.training.run_folder import RunFolder
from tests.support.ranks import run_ranks
from tests.support.runs import MOCK, overrides_of
from tests.support.tracing import assert_as_planned, skip_on_gpu, traced_and_planned

FOLDER = Path(__file__).parents[2] / "examples/megatron/recipes/wan"
NVIDIA_KEYS = Path(__file__).with_name("nvidia_keys.yaml")
# Each config's GPUs, as the README gives them.
GPUS = {
    name: (int(count), kind.lower())
    for name, count, kind in re.findall(r"\| `(\S+\.yaml)` \| (\d+) (\w+) \|", (FOLDER / "README.md").read_text())
}
TINY = MOCK | {
    "model.pretrained": None,
    "model.num_layers": 2,
    "model.hidden_size": 64,
    "model.ffn_hidden_size": 96,
    "model.num_attention_heads": 4,
    "train.train_iters": 2,
}


def test_the_readme_lists_every_config():
    assert set(GPUS) == {file.name for file in (FOLDER / "conf").glob("*.yaml")} - {"perf_base.yaml"}


@pytest.mark.parametrize("name", GPUS)
def test_each_config_fits_its_gpus(name):
    preset = "wan-14b" if "14b" in name else "wan-1.3b"  # in place of the hub's model
    config = load_config(
        FOLDER / "conf" / name, ["model.pretrained=null", f"model.preset={preset}", "dataset.mock=true"]
    )
    planned = plan(config, *GPUS[name])
    assert planned.given.fits
    if name.startswith("perf"):
        assert planned.given.recomputation == Recomputation()
        assert planned.given.estimated_step_s < 1.03 * planned.best[0].estimated_step_s


@skip_on_gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in GPUS if name.startswith("perf")])
def test_each_perf_config_takes_a_step_at_its_real_size_and_layout(name):
    """Only the batch is cut, to one micro-batch: on Megatron, more take no more memory."""
    share = plan(load_config(FOLDER / "conf" / name), *GPUS[name]).given.share
    batch = f"train.global_batch_size={share.dp}"
    traced, layout = traced_and_planned(FOLDER / "conf" / name, [batch], *GPUS[name])
    print(f"{name}: traced {traced.peak / 2**30:.1f} GiB, planned {layout.memory.total / 2**30:.1f} GiB")
    assert_as_planned(traced, layout)
    assert traced.peak < layout.usable


def test_nvidias_keys_load_and_mean_the_same():
    layout = plan(load_config(NVIDIA_KEYS, ["dataset.mock=true", "dataset.mock_shapes=[[24,60,104]]"]), 128).given
    assert (layout.share.tp, layout.share.cp, layout.share.dp, layout.share.microbatches) == (2, 4, 16, 4)
    assert layout.share.config.optimizer.lr == 5e-6
    assert layout.recomputation == Recomputation(full=8)
    assert layout.flops.model == pytest.approx(64 * 6184e12, rel=1e-4)


def _run_script(arguments):
    sys.argv = ["pretrain_wan.py", *map(str, arguments)]
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(FOLDER / "pretrain_wan.py"), run_name="__main__")


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("lora_1.3b.yaml", 1),
        pytest.param("perf_14b_h100.yaml", 4, marks=pytest.mark.slow),
    ],
)
def test_the_script_trains_a_reduced_model_on_real_ranks(tmp_path, name, ranks):
    settings = overrides_of(TINY | {"checkpoint.save": tmp_path})
    run_ranks(ranks, _run_script, ["--config-file", FOLDER / "conf" / name, "--training-mode", "pretrain", *settings])
    run = RunFolder(tmp_path)
    assert (run.record().engine, run.checkpoint().step) == ("megatron", 2)
    assert all(0 < line["loss"] < 10 for line in run.lines())
