"""A store that loses things, runs out of room, or comes to hold another history, under a running publisher."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import refit
from refit.stages.backends.control.server import Server
from tests.weights import assert_same_bits, blank, model, step


@pytest.mark.parametrize("other_steps", [0, 1, 2, 3])
def test_a_history_that_is_gone_or_begun_again_is_noticed_at_the_next_step(any_world, other_steps):
    world = any_world
    world.advance(publisher := world.publisher(), 2)
    world.store.delete(list(world.objects))
    other, weights = world.publisher(), model(seed=5)
    for _ in range(other_steps):
        other.publish(step(weights))
    with pytest.raises(refit.ConflictError):
        world.advance(publisher)
    assert world.advance(publisher).version == f"v{other_steps + 1}"
    world.assert_rebuilds(f"v{other_steps + 1}")


def test_a_snapshot_that_runs_out_of_room_gives_the_room_back(world):
    graph = world.graph.replace(upload=type(world.graph["upload"])(object_bytes=4096))
    world.advance(publisher := world.publisher(every=2, graph=graph), 2)
    room = world.stored_bytes + 20_000  # for all the deltas, and half a snapshot

    def fill(call):
        if world.stored_bytes + call.size > room:
            raise refit.StoreError("No space left on device")

    world.faults.on("put", "*", fill, times=None)
    world.advance(publisher, 8, share=0.002)
    assert world.numbers("snapshots") == [] and len(world.faults.keys("delete")) > 4
    world.assert_rebuilds("v10")


def test_a_snapshot_whose_commit_is_not_answered_keeps_its_objects(world):
    world.faults.fail("put", "_refit/snapshots/*", after=True)
    world.advance(world.publisher(every=2), 3)
    world.store.delete(world.data(1))
    world.assert_rebuilds("v3")


def lose(world, number, what):
    key = {
        "entry": f"_refit/log/{number:012d}.json",
        "manifest": f"_refit/data/{world.folder(number)}/manifest.json.zst",
        "layout": world.keys("*/layout.json.zst")[0],
    }.get(what.removeprefix("flipped ")) or world.data(number)[0]
    if what in ("flipped", "entry", "flipped layout"):
        world.objects[key] = world.objects[key][:-1] + bytes([world.objects[key][-1] ^ 1])
    else:
        world.store.delete([key])


@pytest.mark.parametrize("what", ["data", "flipped", "manifest", "entry", "layout", "flipped layout"])
def test_generators_move_again_within_three_versions_of_a_loss(delta_world, caplog, what):
    world = delta_world
    world.advance(publisher := world.publisher(), 3)
    subscriber, live = world.generator("v3")
    world.advance(publisher)
    lose(world, 4, what)
    world.advance(publisher, 3)
    subscriber.sync()
    world.assert_holds(subscriber, live, "v7")
    world.assert_rebuilds("v7")
    world.advance(publisher, 4)
    assert caplog.text.count("Generators cannot get past") == 1


def test_an_old_loss_that_only_a_late_joiner_would_meet_is_found_in_turn(world):
    world.advance(publisher := world.publisher(), 7)
    lose(world, 1, "data")
    world.advance(publisher, 7)
    assert len(world.numbers("snapshots")) == 1
    world.assert_rebuilds("v14")


def test_a_trainer_that_waits_gets_its_generators_past_a_loss_and_goes_on_through_a_rollback(tmp_path):
    with Server() as server:
        options = f"uri={tmp_path}", "announce=grpc", f"control.address={server.address}", "timeout_s=60", "name=g"
        weights, live = model(), blank(model())
        with refit.publisher(*options) as publisher, refit.subscriber(live, *options) as subscriber:
            publisher.publish(weights)
            subscriber.sync()
            publisher.publish(step(weights))
            max(tmp_path.glob("_refit/data/*/*.bin")).unlink()
            with pytest.raises(refit.MissingError):
                subscriber.sync()
            with subscriber.follow() as follower, ThreadPoolExecutor(1) as pool:
                waiting = pool.submit(publisher.wait)
                while not wait([waiting], 0.02).done:
                    try:
                        follower.install()
                    except refit.MissingError:
                        continue
            assert waiting.result() == ["g"]
            assert_same_bits(live, weights)

            refit.rollback(*options, version="v1")
            subscriber.sync()
            publisher.publish(step(weights))
            assert publisher.wait() == ["g"] and subscriber.version == "v1"
