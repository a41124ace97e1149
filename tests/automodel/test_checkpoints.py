import pytest
from diffusers import WanTransformer3DModel

from dfm.errors import UserError
from tests.engines.support import TP, assert_equal_weights, assert_identical, interrupted_copy
from tests.support.runs import config_of, train_run, trained

CONSOLIDATED = {"checkpoint.save_consolidated": True}


def test_stock_diffusers_loads_a_consolidated_checkpoint(tmp_path, settings):
    command = settings | TP | {"train.train_iters": 2, "checkpoint.save_interval": 1}
    run = train_run(tmp_path / "consolidated", command | CONSOLIDATED, ranks=4)
    stock = WanTransformer3DModel.from_pretrained(run.checkpoint().path / "model" / "consolidated")
    assert_equal_weights(stock.state_dict(), trained(run))

    # The other format, written by a resume from this one, holds the same.
    assert_identical(train_run(interrupted_copy(run, 1, tmp_path / "sharded").path, command, ranks=4), run)

    min((run.checkpoint().path / "model").glob("*.safetensors")).unlink()
    with pytest.raises(UserError, match="use another checkpoint"):
        trained(run)


def test_adapters_cannot_be_consolidated(settings):
    with pytest.raises(UserError, match="LoRA saves only adapters"):
        config_of(settings | CONSOLIDATED | {"lora.rank": 4})
