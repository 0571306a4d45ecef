import json
import re
import threading
from unittest.mock import Mock

import pytest

import refit
from refit.pipeline.publishing import rollback
from refit.stages.engines.servers import offline
from tests.pipeline.cli import commands
from tests.pipeline.recovery.world import graph_named
from tests.weights import assert_same_bits


def history(world):
    return world.session("subscriber").history


def test_a_rollback_holds_old_and_new_followers_while_the_trainer_goes_on(any_world):
    world = any_world
    world.advance(publisher := world.publisher(), 4)
    subscriber, live = world.generator("v4")
    rollback.hold(history(world), "v2")
    assert subscriber.wait(0) and subscriber.sync().version == "v2"
    world.advance(publisher)
    assert not subscriber.wait(0) and subscriber.sync() is None
    world.assert_holds(subscriber, live, "v2")
    late, weights = world.generator()
    late.sync()
    world.assert_holds(late, weights, "v2")
    world.assert_rebuilds("v5")  # one that names its version is not held
    assert rollback.release(history(world)).version == "v2"
    subscriber.sync()
    world.assert_holds(subscriber, live, "v5")


def test_going_back_fetches_only_the_deltas_that_it_undoes(delta_world):
    world = delta_world
    world.advance(world.publisher(), 5)
    subscriber, live = world.generator("v5")
    world.data_read()
    subscriber.sync("v2")
    world.assert_holds(subscriber, live, "v2")
    assert 0 < world.data_read() <= sum(len(world.objects[key]) for n in (3, 4, 5) for key in world.data(n))


@pytest.mark.parametrize("obstacle", ["values", "lost", "drift", "compact"])
def test_deltas_that_cannot_be_undone_are_gone_round(world, obstacle):
    if obstacle == "compact":
        world.graph = graph_named("sparse_delta", "encode=compact")
    world.advance(publisher := world.publisher(), 2)
    if obstacle == "values":
        world.weights["router"].neg_()
    world.advance(publisher)
    subscriber, live = world.generator("v3")
    if obstacle == "lost":
        world.store.delete(world.data(3))
    if obstacle == "drift":
        live["embed"][0, 0] += 1
    subscriber.sync("v1")
    world.assert_holds(subscriber, live, "v1")


@pytest.mark.parametrize(("max_lag", "held"), [(0, "v1"), (3, "v1"), (0, "v2")])
def test_a_follower_never_installs_the_version_that_it_staged_before_a_rollback(world, max_lag, held, caplog):
    world.advance(publisher := world.publisher(), 2)
    subscriber, live = world.generator("v2")
    caplog.set_level("INFO", "refit")
    with subscriber.follow(max_lag) as follower:
        world.advance(publisher)
        while not follower.ready:
            threading.Event().wait(0.01)
        rollback.hold(history(world), held)
        follower.install()
        world.assert_holds(subscriber, live, held)
    assert re.findall(r"Installed (v[13])", caplog.text) == (["v1"] if held == "v1" else [])


def test_an_offline_llm_is_told_to_stage_the_held_version(tmp_path, monkeypatch):
    uri, updater = f"uri={tmp_path}", Mock()
    monkeypatch.setattr(offline, "ServerUpdater", lambda *_: updater)
    with refit.publisher(uri) as publisher:
        publisher.publish(commands.weights(1)), publisher.publish(commands.weights(2))
    refit.rollback(uri, version="v1")
    with offline.LlmSubscriber(Mock(), [uri]) as subscriber:
        updater.serving().version = "v2@2"
        assert subscriber.wait(0) and subscriber.stage().version == "v1"
        updater.serving().version = "v1@1"
        assert not subscriber.wait(0)


def test_a_hold_keeps_its_weights_and_not_its_name_when_that_is_published_again(world):
    world.advance(publisher := world.publisher(), version="step-2")
    rollback.hold(history(world), "step-2")
    held = world.truth["step-2"]
    world.advance(publisher, version="step-2")
    world.assert_rebuilds("step-2")
    subscriber, live = world.generator()
    subscriber.sync()
    assert_same_bits(live, held)


def test_a_hold_ends_with_its_history(world):
    world.advance(world.publisher(), 2)
    rollback.hold(history(world), "v1")
    subscriber, live = world.generator()
    assert subscriber.sync().version == "v1" and subscriber.sync() is None
    world.objects.clear()
    world.advance(world.publisher(), 2)
    subscriber.sync()
    world.assert_holds(subscriber, live, "v2")


def test_clean_up_keeps_what_is_held_or_pinned_until_it_no_longer_is(any_world):
    world = any_world
    world.advance(publisher := world.publisher(keep=2, every=2), 2)
    rollback.pin(history(world), "v2")
    world.advance(publisher, 3)
    rollback.hold(history(world), "v4")
    world.advance(publisher, 5)
    world.assert_rebuilds("v2", "v4")
    rollback.unpin(history(world), "v2")
    world.clean(2)
    assert 2 < world.numbers("log")[0] <= 4
    world.assert_rebuilds("v4")
    rollback.release(history(world))
    world.clean(2)
    assert world.numbers("log")[0] > 4
    with pytest.raises(refit.MissingError, match="no version 'v4'"):
        rollback.hold(history(world), "v4")


def test_of_a_pin_and_a_clean_up_that_race_one_gives_way(world):
    world.advance(world.publisher(every=2), 6)
    world.faults.on("put", "_refit/cleaning/*", lambda _: rollback.pin(history(world), "v1"))
    with pytest.raises(refit.ConflictError, match="pinned or held meanwhile"):
        world.clean(1)
    world.assert_rebuilds("v1")
    rollback.unpin(history(world), "v1")

    world.faults.on("put", "_refit/pins/*", lambda _: world.clean(1))
    with pytest.raises(refit.MissingError, match="being removed"):
        rollback.pin(history(world), "v1")
    assert history(world).marks.pins() == []


def test_of_two_rollbacks_at_once_the_one_that_ends_last_stands(world):
    world.advance(world.publisher(), 2)
    world.faults.on("put", "_refit/marks/*", lambda _: rollback.hold(history(world), "v2"))
    rollback.hold(history(world), "v1")
    assert history(world).marks.kept() == [1] and world.numbers("marks") == [1, 2]


def test_each_pin_costs_the_same_however_many_there_are(world):
    publisher, costs = world.publisher(), []
    for _ in range(20):
        version, before = world.advance(publisher).version, world.stored_bytes
        rollback.pin(history(world), version)
        costs.append(world.stored_bytes - before)
    assert 0 < max(costs) < 1.2 * min(costs) and history(world).marks.kept() == [*range(1, 21)]


def test_a_rollback_stops_an_update_that_was_already_being_fetched_unless_it_was_named(world):
    world.advance(world.publisher(), 2)
    subscriber, live = world.generator("v1")
    update = subscriber.stage()
    rollback.hold(history(world), "v1")
    with pytest.raises(refit.ConflictError, match="now holds generators at v1, so v2 was not installed"):
        update.install()
    world.assert_holds(subscriber, live, "v1")
    assert subscriber.stage("v2").install().version == "v2"

    rollback.release(history(world))
    subscriber, live = world.generator()
    world.faults.on("read_into", "*.bin", lambda _: rollback.hold(history(world), "v1"))
    subscriber.sync()
    world.assert_holds(subscriber, live, "v1")


@pytest.mark.parametrize("then", ["hold", "release"])
def test_a_hold_that_moves_on_during_a_sync_does_not_uncover_the_version_that_it_kept_away(world, then):
    world.advance(publisher := world.publisher(), 2)
    rollback.hold(history(world), "v1")
    subscriber, live = world.generator()
    subscriber.sync()

    def mend(_):
        world.advance(publisher)
        if then == "hold":
            rollback.hold(history(world), "v3")
        else:
            rollback.release(history(world))

    world.faults.on("get", "_refit/marks/*", mend)  # the log has been read by now, and ended at v2
    subscriber.sync()
    world.assert_holds(subscriber, live, "v3")


def test_a_hold_can_be_released_while_the_newest_entry_is_damaged(world):
    world.advance(world.publisher(), 2)
    rollback.hold(history(world), "v1")
    world.objects[world.keys("_refit/log/*")[-1]] = b"{"
    assert rollback.release(history(world)).version == "v1"
    report = world.advance(world.publisher())
    assert world.generator()[0].sync().version == report.version


def test_a_mark_that_cannot_be_read_moves_no_follower(world):
    world.advance(world.publisher(), 2)
    rollback.hold(history(world), "v1")
    [key] = world.keys("_refit/marks/*")
    world.objects[key] = json.dumps(json.loads(world.objects[key]) | {"format": 2}).encode()
    with pytest.raises(refit.FormatError, match="format 2"):
        world.generator()[0].sync()
    world.objects[key] = b"{"
    with pytest.raises(refit.IntegrityError, match="refit rollback"):
        world.generator()[0].sync()
    rollback.release(history(world))
    assert world.generator()[0].sync().version == "v2"


def test_the_commands_hold_pull_and_show_what_is_marked(tmp_path):
    uri = f"uri={tmp_path / 'run'}"
    with refit.publisher(uri) as publisher:
        for step in (1, 2):
            publisher.publish(commands.weights(step), metadata={"note": "a\x1b[2Jb", "step": step})
    assert "held at v1" in commands.ok("rollback", uri, "version=v1")
    refit.pin(uri, version="v2")
    commands.ok("pull", uri, f"out={tmp_path / 'model'}")
    assert commands.held(tmp_path / "model") == 1
    assert "v1: " in commands.ok("check", uri, f"checkpoint={tmp_path / 'model'}")
    status = commands.as_json("status", uri)
    assert (status["newest"], status["held"], status["pinned"]) == ("v2", "v1", ["v2"])
    shown = commands.ok("inspect", uri)
    assert re.search(r"v1 .* held note=.* step=1\nv2 .* pinned", shown) and "\x1b" not in shown
    assert "either version" in commands.fails("rollback", uri)
    assert "the pinned versions are v2" in commands.fails("pin", uri, "version=v1", "remove=true")
