"""How dense self-attention is at each step of a run, and the work that this leaves."""

import math

from dfm.config.schema import Config
from dfm.models.architecture import Architecture
from dfm.ops.attention.segments import TILE
from dfm.ops.attention.sparse import Sparse


def attention_density(config: Config, step: int) -> float:
    """That of a step, counted from 1. The weights after the step are validated, sampled and exported at it too."""
    model = config.model
    if step > config.train.train_iters - model.attention_dense_iters:
        return 1.0
    eased = min(1.0, (step - 1) / model.attention_ease_iters) if model.attention_ease_iters else 1.0
    return model.attention_density**eased  # each halving takes equally long


def computed_flops(architecture: Architecture, tokens: int, density: float) -> float:
    """One sample's model FLOPs, less those of the tiles that attention skips."""
    sparse = Sparse.of((1, 1, tokens), density, triton=False)
    skipped = 1 - sparse.kept / math.ceil(tokens / TILE) if sparse else 0
    return architecture.flops(tokens) - skipped * architecture.num_layers * 12 * tokens**2 * architecture.hidden_size
