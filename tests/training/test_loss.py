import pytest
import torch

from dfm.data.loader import Batch
from dfm.diffusion.flow import PRESETS, FlowMatching
from dfm.ops.parallel import Parallel
from dfm.pack import Pack, Sample
from dfm.training.loss import noise_batch


def batch_of(shapes_by_pack, places=None, step=1):
    packs = [
        Pack.of([Sample(str(s), torch.ones(2, *s), torch.ones(1, 4)) for s in shapes]) for shapes in shapes_by_pack
    ]
    own = {place: packs[place] for place in places or range(len(packs))}
    return Batch(step, own, [grid for pack in packs for grid in pack.grids], [n for pack in packs for n in pack.names])


SHAPES = [[(3, 4, 4), (3, 4, 4), (1, 2, 6)], [(3, 4, 4)]]


def test_every_sample_of_every_pack_and_step_has_its_own_level_and_noise():
    steps = [noise_batch(batch_of(SHAPES, step=step), PRESETS["pretrain"], (0,)) for step in (1, 2)]
    parts = [part for step in steps for part in step.microbatches]
    assert torch.cat([part.inputs.timesteps for part in parts]).unique().numel() == 8
    assert len({own[0, 0].item() for part in parts for own in part.target.split(part.inputs.pack.lengths)}) == 8
    assert all(part.inputs.timesteps.dtype == torch.float32 for part in parts)


def test_a_pack_gets_the_same_noise_on_whichever_rank():
    together = noise_batch(batch_of(SHAPES), PRESETS["pretrain"], (0,)).microbatches[1]
    (alone,) = noise_batch(batch_of(SHAPES, places=[1]), PRESETS["pretrain"], (0,)).microbatches
    assert torch.equal(alone.inputs.pack.tokens, together.inputs.pack.tokens)
    assert torch.equal(alone.weights, together.weights)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_loss_is_the_mean_over_all_elements_of_the_global_batch(weighted):
    objective = FlowMatching(shift=3.0, uniform_share=1.0, weight_by_noise=weighted)
    parts = noise_batch(batch_of(SHAPES), objective, (0,)).microbatches
    loss = sum(part.loss(torch.zeros_like(part.target), Parallel()) for part in parts)
    levels = torch.cat([part.inputs.timesteps[part.inputs.pack.owners] for part in parts])[:, None] / 1000
    squares = torch.cat([part.target for part in parts]).square()
    torch.testing.assert_close(loss, (squares * (1 + 3 * levels * weighted)).mean())


def test_a_given_first_frame_is_clean_and_not_scored():
    (part,) = noise_batch(batch_of([[(3, 2, 2)] * 20 + [(1, 2, 2)] * 20]), PRESETS["finetune"], (0,), True).microbatches
    pack, given = part.inputs.pack, part.inputs.given
    assert 0 < given.sum() < 20
    assert (pack.owners[given] < 20).all()
    assert (pack.positions[given, 0] == 0).all()
    assert torch.equal((pack.tokens == 1).all(1), given)
    assert torch.equal(part.weights == 0, given)
