import pytest

import refit
from tests.faults import Faults
from tests.weights import GRAPHS, assert_same_bits, blank, model, step


def replicating(first, second, *overrides):
    branch = ("+branches.copy._target_=refit.stages.replicate.Replicate", f"+branches.copy.uri={second}")
    return refit.publisher(f"uri={first}", *branch, *Faults.overrides, "workers=0", *overrides)


def assert_holds(uri, weights):
    with refit.subscriber(target := blank(weights), f"uri={uri}") as receiver:
        receiver.sync()
    assert_same_bits(target, weights)


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_second_store_follows_the_first_and_catches_up_after_an_outage_and_clean_up(tmp_path, graph, caplog):
    first, second, weights = tmp_path / "first", tmp_path / "second", model()
    chosen = (f"graph={graph}", "snapshot.every=3", "retention.keep=2")
    with Faults(second) as faults, replicating(first, second, *chosen) as sender:
        for seed in range(2):
            sender.publish(step(weights, seed=seed))
        assert_holds(second, weights)
        faults.fail(times=None, method="put")
        for seed in range(8):
            sender.publish(step(weights, seed=seed))
        assert "v10 was published, but not copied" in caplog.text
        faults.heal()
        sender.publish(step(weights))
    assert not (first / "_refit/log/000000000003.json").exists()
    assert_holds(second, weights)


def test_a_store_with_another_history_is_left_alone(tmp_path, caplog):
    with refit.publisher(f"uri={tmp_path / 'second'}") as other:
        other.publish(model(1))
    with replicating(tmp_path / "first", tmp_path / "second") as sender:
        for seed in range(2):
            sender.publish(model(2 + seed))
    assert "holds another history" in caplog.text
    assert_holds(tmp_path / "second", model(1))
    with pytest.raises(refit.ConfigError, match="another directory"):
        replicating(tmp_path, tmp_path)
