"""What TRL's calls must get when something fails. tests/peers/trainers runs the real trainer."""

from types import SimpleNamespace

import pytest
import torch

import refit
from refit.pipeline.errors import ConfigError, StoreError, WeightsError
from refit.stages.trainers.trl import RefitWeightTransfer, with_refit
from tests.faults import Faults


class TrainBegin:
    """TRL's callback that starts the weight transfer."""

    _trainer = SimpleNamespace(log=print)

    def on_train_begin(self, transfer):
        transfer.init_weight_transfer()


def sync(transfer, pairs):
    transfer.pause()
    transfer.send_weights(pairs)
    transfer.resume()


def test_the_iterator_is_drained_even_when_a_tensor_is_refused(tmp_path):
    transfer = RefitWeightTransfer(f"uri={tmp_path}")
    TrainBegin().on_train_begin(transfer)
    pairs = iter([("bad", torch.zeros(2, dtype=torch.complex128)), *((f"w{n}", torch.ones(2)) for n in range(3))])
    with pytest.raises(WeightsError, match="bad"):
        sync(transfer, pairs)
    transfer.destroy()
    assert next(pairs, None) is None


def test_after_a_failed_sync_the_next_sends_its_own_weights(tmp_path):
    with Faults(str(tmp_path)) as faults:
        transfer = RefitWeightTransfer(f"uri={tmp_path}", *faults.overrides)
        TrainBegin().on_train_begin(transfer)
        faults.fail("put", "*", times=1000)
        with pytest.raises(StoreError):
            sync(transfer, iter([("w", torch.ones(2))]))
        faults.heal()
        sync(transfer, iter([("w", torch.full([2], 2.0))]))
        transfer.destroy()
    held = {"w": torch.zeros(2)}
    with refit.subscriber(held, f"uri={tmp_path}") as subscriber:
        assert subscriber.sync().version == "v1"
    assert held["w"].tolist() == [2.0, 2.0]


def test_with_refit_refuses_a_trainer_that_is_already_made_and_an_unknown_audit():
    with pytest.raises(ConfigError, match="takes a trainer's class"):
        with_refit(torch.nn.Identity(), "uri=unused")
    with pytest.raises(ConfigError, match="warn, raise"):
        with_refit(torch.nn.Identity, "uri=unused", audit=True)


def test_a_weight_transfer_that_no_trainer_calls_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="not called by a transformers or TRL trainer"):
        RefitWeightTransfer(f"uri={tmp_path}").init_weight_transfer()
