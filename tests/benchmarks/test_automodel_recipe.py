from unittest.mock import patch

import pytest
import torch.nn.functional as F

from benchmarks.automodel_recipe import step_times
from tests.support.ranks import run_ranks
from tests.support.runs import TINY


def _steps_and_attentions(recompute):
    with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
        return len(step_times(TINY, (2, 4, 4), 2, 3, recompute)), attention.call_count


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_the_recipe_takes_the_steps_and_recomputes_only_when_asked(recompute):
    in_a_pass = 2 * TINY.num_layers
    assert run_ranks(1, _steps_and_attentions, recompute) == [(3, 3 * in_a_pass * (1 + recompute))]
