from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfm.config.checks import data_parallel_size
from dfm.config.load import dump_config, load_config
from dfm.config.reference import reference
from dfm.errors import UserError


def test_overrides_win_over_a_file_and_a_file_over_its_base(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIPS", "/data/clips")
    (tmp_path / "base.yaml").write_text("optimizer: {lr: 1e-3, clip_grad: 2}\ndataset:\n  path: ${oc.env:CLIPS,null}\n")
    (tmp_path / "own.yaml").write_text("base: base.yaml\noptimizer: {lr: 5e-6}\ntrain: {train_iters: 5}\nlogger:\n")
    config = load_config(tmp_path / "own.yaml", ["train.train_iters=7"], {"precision": "fp32", "optimizer": {"lr": 1}})
    assert (config.optimizer.lr, config.optimizer.clip_grad, config.train.train_iters) == (5e-6, 2, 7)
    assert (config.dataset.path, config.precision, config.engine) == ("/data/clips", "fp32", "megatron")


def test_a_file_saved_by_notepad_reads_like_a_clean_one(tmp_path):
    text = "train:\n  eval_interval: 5\nsamples:\n  prompts: [café 猫]\n"
    (tmp_path / "clean.yaml").write_bytes(text.encode())
    (tmp_path / "notepad.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config(tmp_path / "notepad.yaml") == load_config(tmp_path / "clean.yaml")


@given(st.lists(st.text(st.sampled_from([*"${}\\:#'\" \n猫?a1"]), max_size=8), min_size=1, max_size=3))
def test_a_resolved_config_reads_back_the_same(tmp_path_factory, prompts):
    config = load_config(overrides=["train.eval_interval=5", "samples.prompts=[x]", "checkpoint.save=run"])
    prompts = [*prompts, "${oc.env:HOME}", "\\${x}", "1e3", "???"]
    config = config.model_copy(update={"samples": config.samples.model_copy(update={"prompts": prompts})})
    file = tmp_path_factory.mktemp("run") / "config.yaml"
    file.write_text(dump_config(config), encoding="utf-8")
    assert load_config(file) == config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.train_iter=5", "did you mean train.train_iters"),
        ("lr=1e-4", "did you mean optimizer.lr"),
        ("model.hidden_dropout=0.1", "unknown key model.hidden_dropout"),
        ("train_iters", "key=value"),
        ("train.train_iters=0", "train.train_iters=0 is not valid"),
        ("optimizer.lr=fast", "optimizer.lr='fast' is not valid"),
        ("dataset.mock=true dataset.mock_shapes=[[1,3,4]]", "height and width even"),
        ("model=3", "model=3 is not valid"),
        ("logger.wandb_project=007", "put quotes around text"),
        ("dataset.path=${oc.env:NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE"),
        ("train.micro_batch_size=2", "raise dataset.task_encoder_seq_length"),
        ("dataset.micro_batch_size=2", "raise dataset.task_encoder_seq_length"),
        ("dataset.global_batch_size=2 train.global_batch_size=4", "disagrees"),
        ("model.qkv_format=sbhd", "must be thd"),
        ("engine=automodel model.pipeline_model_parallel_size=2", "no effect with engine=automodel"),
        ("engine=automodel train.manual_gc=true", "no effect with engine=automodel"),
        ("fsdp.cpu_offload=true", "no effect with engine=megatron"),
        ("model.sequence_parallel=true", "no effect without model.tensor_model_parallel_size"),
        ("model.recompute_method=block", "model.recompute_granularity"),
        ("lora.alpha=8", "no effect without lora.rank"),
        ("lora.rank=8", "model.pretrained"),
        ("optimizer.min_lr=1e-6", "scheduler.lr_decay_style"),
        ("samples.prompts=[a]", "train.eval_interval"),
        ("model.preset=wan-14b model.pretrained=x", "remove one"),
    ],
)
def test_mistakes_get_one_line_that_names_them(overrides, message):
    with pytest.raises(UserError, match=message) as caught:
        load_config(overrides=overrides.split())
    assert "\n" not in str(caught.value)


_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train: [1\n", "not valid YAML"),
        (b"train:\n  train_iters: 1\ntrain:\n  eval_iters: 0\n", "duplicate key"),
        (b"- 1\n", "holds a list"),
        ("a: é".encode("cp1252"), "not UTF-8"),
        (b"base: config.yaml\n", "its own base"),
        (b"#" * (2 << 20), "1 MiB"),
        (_BOMB.encode(), "not valid YAML"),
        (b"a: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
    ],
    ids=range(8),
)
@pytest.mark.timeout(60)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "config.yaml").write_bytes(content)
    with pytest.raises(UserError, match=f"config.yaml.*{message}"):
        load_config(tmp_path / "config.yaml")


def test_the_layout_and_batch_must_fit_the_ranks():
    config = load_config(overrides=["model.context_parallel_size=2", "train.global_batch_size=6"])
    assert data_parallel_size(config, 6) == 3
    with pytest.raises(UserError, match="context_parallel_size"):
        data_parallel_size(config, 3)
    with pytest.raises(UserError, match="global_batch_size"):
        data_parallel_size(config, 8)


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs/config.md").read_text() == reference()


def test_a_full_fine_tune_has_a_gentle_rate_by_default():
    rates = {"": 5e-6, "lora.rank=4": 1e-4, "diffusion.mode=pretrain": 1e-4, "optimizer.lr=1e-3": 1e-3}
    assert {key: load_config(overrides=["model.pretrained=x", *key.split()]).optimizer.lr for key in rates} == rates


def test_a_tilde_is_the_home_folder():
    assert load_config(overrides=["checkpoint.save=~/runs/x"]).checkpoint.save == Path.home() / "runs/x"


def test_a_recipe_may_say_how_to_load_a_checkpoint_that_the_environment_leaves_out():
    keys = ["checkpoint.save=run", "checkpoint.load_optim=false"]
    assert load_config(overrides=[*keys, "checkpoint.load=${oc.env:NO_SUCH_VARIABLE,null}"]).checkpoint.load is None
    with pytest.raises(UserError, match=r"no effect without checkpoint\.load"):
        load_config(overrides=keys)
