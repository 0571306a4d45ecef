import pytest
import torch

import refit
from refit.pipeline.history.history import History
from refit.pipeline.runtime.threads import ThreadPools
from refit.stages.backends.stores.directory import DirectoryStore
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


def test_a_copy_follows_the_sources_marks_and_keeps_its_own(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    marks = History(DirectoryStore(second), ThreadPools(0, 60)).marks

    def marked_after_a_step():
        sender.publish(step(weights))
        return (hold := marks.read().hold) and hold.version, [pin.entry.version for pin in marks.pins()]

    with replicating(first, second) as sender:
        for _ in range(3):
            sender.publish(weights := model())
        refit.pin(f"uri={first}", version="v1"), refit.rollback(f"uri={first}", version="v1")
        assert marked_after_a_step() == ("v1", ["v1"])
        refit.pin(f"uri={first}", version="v1", remove=True), refit.rollback(f"uri={first}", release=True)
        assert marked_after_a_step() == (None, [])

        refit.pin(f"uri={second}", version="v2"), refit.rollback(f"uri={second}", version="v2")
        refit.pin(f"uri={first}", version="v2"), refit.rollback(f"uri={first}", version="v3")
        assert marked_after_a_step() == ("v2", ["v2", "v2"])
        refit.pin(f"uri={first}", version="v2", remove=True), refit.rollback(f"uri={first}", release=True)
        assert marked_after_a_step() == ("v2", ["v2"])


def test_a_copy_that_missed_a_resume_keeps_its_milestones_and_does_not_give_them_for_new_names(tmp_path):
    near, far = f"uri={tmp_path / 'near'}", f"uri={tmp_path / 'far'}"
    branch = {"branches": {"copy": {"_target_": "refit.stages.replicate.Replicate", "uri": tmp_path / "far"}}}
    for run, (steps, branches) in enumerate([(range(1, 5), branch), (range(2, 12), {}), ([12], branch)]):
        with refit.publisher(near, branches, "snapshot.mode=inline", "snapshot.every=2", "retention.keep=1") as trainer:
            for number in steps:
                trainer.publish({"at": torch.tensor([run, number])}, f"step-{number}")
    with refit.history(far) as copy:
        assert copy.load("step-4@4")["at"].tolist() == [0, 4]
        with pytest.raises(refit.MissingError, match="superseded"):
            copy.find("step-4")
