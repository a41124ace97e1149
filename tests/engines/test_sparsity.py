"""Sparse attention and token routing in real runs: every layout gives what the bare model gives in one process."""

import pytest
import torch

from dfm.models.build import build_model, load_weights
from dfm.ops.parallel import Parallel
from dfm.training.loss import build_objective, noise_batch
from dfm.training.setup import set_up
from dfm.training.sparsity import Sparsity
from dfm.training.weights import InitialWeights, trained_weights
from tests.engines.support import CP, SP, TP, numbers
from tests.support.oracle import assert_same_gradients
from tests.support.runs import MOCK, TINY, config_of, gradients, save_pretrained, train_run

slow = pytest.mark.slow
# Samples of five, three and one tiles, in packs that no layout divides evenly.
LONG = {
    "dataset.mock_shapes": [[5, 22, 22], [1, 34, 38], [1, 6, 10], [3, 6, 6]],
    "dataset.task_encoder_seq_length": 625,
    "train.global_batch_size": 2,
    "model.attention_density": 0.5,
}
ROUTED = {"model.routing_share": 0.3, "model.routing_outer_layers": 1}
PP = {"model.pipeline_model_parallel_size": 2}


@pytest.fixture(scope="module")
def sparse(engine, tmp_path_factory):
    deeper = TINY.model_copy(update={"num_layers": 4, "hidden_size": 48, "num_attention_heads": 4})
    return (
        MOCK | LONG | {"engine": engine, "model.pretrained": save_pretrained(tmp_path_factory.mktemp("deep"), deeper)}
    )


def bare_loss(setup, weights, batch, purpose, sparsity):
    model = load_weights(build_model(setup.record.architecture), weights, torch.device("cpu"))
    key = setup.config.rng.seed, purpose
    parts = enumerate(noise_batch(batch, build_objective(setup.config.diffusion), key).microbatches)
    return model, sum(it.loss(model(sparsity.apply(it.inputs, (*key, 1, place))), Parallel()) for place, it in parts)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(4, SP | CP | ROUTED, id="sp2-cp2-routed"),
        pytest.param(2, TP, id="tp2", marks=slow),
        pytest.param(2, CP, id="cp2", marks=slow),
        pytest.param(4, TP | ROUTED | {"model.recompute_granularity": "selective"}, id="dp2-tp2-routed", marks=slow),
        pytest.param(2, PP | ROUTED, id="pp2-routed", marks=slow),
    ],
)
def test_gradients_are_those_of_one_process(tmp_path, sparse, ranks, layout):
    if PP.keys() <= layout.keys() and sparse["engine"] != "megatron":
        pytest.skip("only Megatron has pipelines")
    setup = set_up(config_of(sparse), world_size=1)
    sparsity = Sparsity(0.5, 0.3, range(1, 3)) if ROUTED.keys() <= layout.keys() else Sparsity(0.5)
    model, loss = bare_loss(setup, InitialWeights(setup.record), next(setup.loader.batches(1, 0, 1)), "train", sparsity)
    loss.backward()
    metrics, actual = gradients(tmp_path, sparse | layout, ranks)
    assert_same_gradients(actual, {name: parameter.grad for name, parameter in model.named_parameters()}, 1e-4)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_validation_and_checkpoints_follow_the_density_and_route_nothing(tmp_path, sparse):
    schedule = {"model.attention_density": 0.25, "model.attention_ease_iters": 2, "model.attention_dense_iters": 1}
    often = {"train.eval_interval": 1, "checkpoint.save_interval": 1, "checkpoint.most_recent_k": -1}
    settings = sparse | ROUTED | schedule | often | {"train.train_iters": 4, "train.eval_iters": 1}
    run, setup = train_run(tmp_path, settings), set_up(config_of(settings), world_size=1)
    densities = [checkpoint.record.attention_density for checkpoint in run.checkpoints()]
    assert densities == [1, 0.5, 0.25, 1]
    batch = next(setup.loader.validation_batches(1, 0, 1))
    for line, density in zip(run.lines("validation.jsonl"), densities, strict=True):
        with torch.no_grad():
            _, loss = bare_loss(setup, trained_weights(run, line["step"]), batch, "validation", Sparsity(density))
        assert line["loss"] == pytest.approx(loss.item(), rel=2e-6)

    third, lengths = (
        run.lines()[2],
        [*map(torch.Size.numel, map(torch.Size, next(setup.loader.batches(3, 0, 1)).grids))],
    )
    computed = sum(Sparsity(0.25, 0.3, range(1, 3)).flops(setup.record.architecture, tokens) for tokens in lengths)
    assert third["model_tflops"] * third["step_time_s"] * 1e12 == pytest.approx(computed)


@slow
def test_dit_trains_alike_on_one_rank_and_on_four_with_all_three_methods(tmp_path, from_scratch):
    dit = {"model.preset": "dit-s", "model.num_layers": 3, "optimizer.optimizer": "muon", "train.train_iters": 5}
    settings = MOCK | from_scratch | LONG | ROUTED | dit
    sharded = CP | {"ddp.use_megatron_fsdp": settings["engine"] == "megatron"}
    one, four = train_run(tmp_path / "one", settings), train_run(tmp_path / "four", settings | sharded, ranks=4)
    assert numbers(four) == [pytest.approx(line, rel=1e-3) for line in numbers(one)]
