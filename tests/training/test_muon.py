"""However its matrices are sharded, Muon takes the steps of torch.optim.Muon."""

import math

import pytest
import torch
import torch.distributed as dist

from dfm import ranks
from dfm.config.schema import OptimizerConfig
from dfm.training.muon import Muon, Place, Tensors
from tests.support.ranks import run_ranks

SHAPES = {"tall": (12, 5), "wide": (4, 18), "square": (6, 6), "late": (6, 4)}
CONFIG = OptimizerConfig(optimizer="muon", weight_decay=0.1, clip_grad=2, muon_momentum=0.9)
STEPS = [(0.1, 1.0), (0.2, math.nan), (0.3, 8.0), (0.1, math.inf), (0.2, 3.0)]  # the rate, and the model's norm

# Each rank's boxes, as (first row, end, first column, end).
LAYOUTS = {
    "whole": [{name: [(0, rows, 0, columns)] for name, (rows, columns) in SHAPES.items()}],
    "scattered": [
        {"tall": [(0, 4, 0, 5), (4, 5, 0, 2)], "wide": [(0, 4, 0, 9)], "square": [(0, 6, 0, 6)]},
        {"tall": [(4, 5, 2, 5), (5, 12, 0, 5)], "wide": [(0, 4, 9, 18)], "square": [(0, 6, 0, 6)]},
        {"wide": [(0, 4, 9, 18)], "late": [(0, 6, 0, 4)]},
    ],
    "one holds nothing": [{}, {"tall": [(0, 12, 0, 5)]}],
}


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def places_of(boxes):
    return {
        name: Place(SHAPES[name], tuple((slice(*box[:2]), slice(*box[2:])) for box in own))
        for name, own in boxes.items()
    }


def shard(whole, places):
    return {name: torch.cat([whole[name][box].flatten() for box in place.boxes]) for name, place in places.items()}


def sharded_steps(layout):
    with ranks.process_group():
        places = places_of(layout[dist.get_rank()])
        muon, weights = Muon(CONFIG, places), shard(drawn(0), places)
        momenta = {name: torch.zeros_like(values) for name, values in weights.items()}
        for seed, (lr, norm) in enumerate(STEPS, 1):
            gradients = shard(drawn(seed), places)
            tensors = {name: Tensors(weights[name], gradients[name], momenta[name]) for name in places}
            muon.step(tensors, torch.tensor(norm), lr)
        return weights


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_steps_equal_those_of_torch_and_non_finite_ones_are_skipped(layout):
    expected = drawn(0)
    optimizer = torch.optim.Muon(expected.values(), weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for seed, (lr, norm) in enumerate(STEPS, 1):
        if math.isfinite(norm):
            for name, gradient in drawn(seed).items():
                expected[name].grad = gradient * min(1, 2 / (norm + 1e-6))
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
    for boxes, actual in zip(layout, run_ranks(len(layout), sharded_steps, layout), strict=True):
        torch.testing.assert_close(actual, shard(expected, places_of(boxes)), rtol=0, atol=1e-6)
