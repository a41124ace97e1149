"""Small real training runs, and the same step done by stock Diffusers."""

import json
from pathlib import Path

import torch

from dfm.config.load import load_config
from dfm.models.wan.architecture import WanArchitecture
from dfm.train import train
from dfm.training.loss import build_objective, noise_batch
from dfm.training.run_folder import RunFolder
from dfm.training.setup import set_up
from dfm.training.weights import InitialWeights, trained_weights
from tests.support.oracle import randomise, stock_prediction
from tests.support.ranks import run_ranks

TINY = WanArchitecture(
    num_layers=2, hidden_size=72, ffn_hidden_size=96, num_attention_heads=6, latent_channels=4, text_width=16
)

# Images and clips with odd token counts, in packs that no layout divides evenly.
MOCK = {
    "precision": "fp32",
    "dataset.mock": True,
    "dataset.mock_shapes": [[3, 6, 10], [1, 6, 6], [2, 4, 6], [1, 2, 14], [5, 2, 6], [1, 10, 10], [3, 6, 6], [1, 4, 4]],
    "dataset.mock_text_tokens": 7,
    "dataset.task_encoder_seq_length": 53,
    "train.global_batch_size": 4,
    "optimizer.lr": 1e-3,
}

# With this epsilon Adam is plain gradient descent, by a step so long that the old weights don't blur it.
_EPSILON, _STRIDE = 2.0**30, 2.0**20
_DESCENT = {
    "optimizer.adam_eps": _EPSILON,
    "optimizer.lr": _EPSILON * _STRIDE,
    "optimizer.weight_decay": 0,
    "optimizer.clip_grad": 0,
    "train.train_iters": 1,
}


def save_pretrained(folder, architecture=TINY):
    """A pipeline folder with only a random transformer, which is all that mock data needs."""
    torch.manual_seed(0)
    randomise(architecture.stock_model()).save_pretrained(folder / "transformer")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "WanPipeline"}))
    return folder


def overrides_of(settings):
    return [f"{key}={json.dumps(value, default=str)}" for key, value in settings.items()]


def config_of(settings):
    return load_config(overrides=overrides_of(settings))


def train_with(settings):
    return train(config_of(settings))


def train_run(folder, settings, ranks=1):
    run_ranks(ranks, train_with, settings | {"checkpoint.save": folder})
    return RunFolder(Path(folder))


def trained(run, step=None, ema=False):
    """Every trained parameter in a checkpoint."""
    from dfm.models.build import build_model

    record, weights = run.record(), trained_weights(run, step, ema)
    model = build_model(record.architecture, lora=record.lora)
    return {name: weights.read(name) for name, parameter in model.named_parameters() if parameter.requires_grad}


def gradients(folder, settings, ranks=1):
    """The first step's metrics and every parameter's gradient, read from the checkpoint of a real one-step run."""
    run = train_run(folder, settings | _DESCENT, ranks)
    before = InitialWeights(run.record())
    return run.lines()[0], {name: (before.read(name) - after) / _STRIDE for name, after in trained(run).items()}


def stock_gradients(settings):
    """The first step's loss, gradient norm and gradients from the stock model. `settings` has no layout keys."""
    setup = set_up(config_of(settings), world_size=1)
    stock, weights = setup.record.architecture.stock_model().double(), InitialWeights(setup.record)
    stock.load_state_dict({name: weights.read(name) for name in stock.state_dict()})
    key = setup.config.rng.seed, "train"
    step = noise_batch(next(setup.loader.batches(1, 0, 1)), build_objective(setup.config.diffusion), key)
    prediction = torch.cat([stock_prediction(stock, part.inputs) for part in step.microbatches])
    loss = torch.nn.functional.mse_loss(prediction, torch.cat([part.target for part in step.microbatches]).double())
    loss.backward()
    grads = {name: parameter.grad.float() for name, parameter in stock.named_parameters()}
    return {"loss": loss.item(), "grad_norm": torch.nn.utils.get_total_norm(grads.values()).item()}, grads
