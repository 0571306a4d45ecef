"""Publishers that crash, restart, race, or publish in the background."""

import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import torch

import refit
from tests.faults import Crash, Faults
from tests.pipeline.recovery.world import World
from tests.weights import GRAPHS, assert_same_bits, cloned, model, step


def crashing_at(call, after):
    """From that call on, nothing reaches the store."""
    faults = Faults()

    def crash(_):
        faults.fail(times=None, error=Crash)
        raise Crash

    return faults, faults.on("*", "*", crash, after=after, skip=call)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("after", [False, True])
def test_a_publisher_that_dies_at_any_store_call_loses_nothing_and_blocks_nobody(graph, after):
    for call in itertools.count():
        with closing(World(graph, {"norm": model()["norm"]})) as world:
            world.advance(world.publisher(every=2), 2, share=0.3)
            subscriber, live = world.generator("v2")
            faults, rule = crashing_at(call, after)
            with suppress(Crash):
                world.publisher(keep=1, every=2, faults=faults).publish(world.step(0.3))
            faults.heal()
            world.truth["v3"], committed = cloned(world.weights), 3 in world.numbers("log")
            subscriber.sync()
            world.assert_holds(subscriber, live, "v3" if committed else "v2")
            report = world.advance(world.publisher(keep=1, every=2), share=0.3)
            assert report.version == ("v4" if committed else "v3")
            world.assert_rebuilds(report.version)
        if not rule.fired:
            assert call > 20
            break


def test_a_trainer_that_restarts_from_an_older_step_publishes_at_once_and_overwrites_nothing(any_world):
    world = any_world
    whole = world.advance(world.publisher(), 9).base is None
    subscriber, live = world.generator("v9")
    before, world.weights = dict(world.objects), cloned(world.truth["v6"])
    report = world.advance(world.publisher())
    assert (report.version, report.base) == ("v10", None if whole else "v9")
    assert before.items() <= world.objects.items()
    subscriber.sync()
    world.assert_holds(subscriber, live, "v10")
    world.assert_rebuilds("v7", "v9")


def test_a_name_used_again_after_a_restart_means_its_latest_entry(world):
    world.advance(world.publisher(), 9)
    subscriber, live = world.generator("v7")
    world.weights = cloned(world.truth["v6"])
    world.advance(publisher := world.publisher(), version="v7")
    assert subscriber.sync("v7").changed_bytes
    world.assert_holds(subscriber, live, "v7")
    assert world.advance(publisher).version == "v10"


def test_after_v0_comes_v1(world):
    world.advance(publisher := world.publisher(), version="v0")
    assert world.advance(publisher).version == "v1"


@pytest.mark.parametrize("graph", ["xor_delta", "full"])
def test_the_next_publisher_finishes_the_folder_of_one_that_died_just_after_its_commit(graph):
    with closing(World(graph)) as world:
        (faults := Faults()).fail("put", "best/model.safetensors.index.json", error=Crash)
        with pytest.raises(Crash):
            world.publisher(faults=faults).publish(world.weights, "best")
        with pytest.raises(refit.ConflictError, match="already exists"):
            world.advance(publisher := world.publisher(), version="best")
        assert world.numbers("log") == [1] and "best/model.safetensors.index.json" in world.objects
        assert world.advance(publisher).version == "v2"


def test_a_commit_whose_answer_is_lost_is_read_back_and_does_not_fork_the_history(any_world):
    world = any_world
    world.advance(publisher := world.publisher())
    world.faults.fail("put", "_refit/log/*", after=True)
    assert world.advance(publisher).version == "v2"
    world.faults.fail("put", "_refit/log/*", after=True)
    world.faults.fail("get", "_refit/log/*3.json")
    with pytest.raises(refit.StoreError):
        publisher.publish(world.step())
    world.truth["v3"] = cloned(world.weights)
    assert world.advance(publisher).version == "v4"
    world.assert_rebuilds("v2", "v3", "v4")


def test_of_two_publishers_one_wins_each_entry_and_the_other_is_told(any_world):
    world, weights = any_world, [model(1), model(2)]
    publishers = [world.publisher(), world.publisher()]
    staged = [publisher.stage(own, name) for publisher, own, name in zip(publishers, weights, "ab", strict=True)]
    staged[0].publish()
    with pytest.raises(refit.ConflictError, match="another publisher has already added entry 1"):
        staged[1].publish()
    publishers[1].publish(weights[1], "b")
    world.truth.update(a=weights[0], b=weights[1])
    world.assert_rebuilds("a", "b")


def test_publishers_that_race_make_one_history_of_just_the_versions_that_they_report(any_world):
    world, start = any_world, threading.Barrier(2)

    def train(who):
        publisher, weights = world.publisher(workers=2, every=4), model(who)
        for n in range(10):
            step(weights, seed=n)
            start.wait(60)
            with suppress(refit.ConflictError):
                world.truth[publisher.publish(weights, f"{'ab'[who]}-{n}").version] = cloned(weights)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, range(2)))
    assert 10 <= len(world.truth) == len(world.numbers("log")) < 20
    world.assert_rebuilds(*world.truth)


def test_a_stale_publisher_cannot_recreate_an_entry_that_clean_up_removed(any_world):
    world = any_world
    world.advance(stale := world.publisher())
    behind, live = world.generator("v1")
    world.advance(world.publisher(keep=2, every=2), 8)
    assert 2 not in world.numbers("log")
    world.faults.fail("delete")  # so its entry stays for a while
    with pytest.raises(refit.ConflictError):
        stale.publish(model(5))
    assert 2 in world.numbers("log")
    behind.sync()
    world.assert_holds(behind, live, "v9")
    assert world.advance(stale).version == "v10"
    world.assert_rebuilds("v10")


def test_publish_async_returns_before_the_upload_and_sends_the_weights_of_that_moment(any_world):
    world, go = any_world, threading.Event()
    publisher = world.publisher(workers=2)
    world.faults.on("put", "*", lambda _: go.wait(60))
    future = publisher.publish_async(world.weights)
    world.truth["v1"] = cloned(world.weights)
    world.step(1)
    assert not future.done()
    go.set()
    second = publisher.publish_async(world.weights)
    assert future.result(0).version == "v1"
    publisher.close()
    assert second.result(0).version == "v2"
    world.truth["v2"] = world.weights
    world.assert_rebuilds("v1", "v2")


def test_a_failed_publish_async_is_in_its_future_and_the_next_step_is_published(any_world):
    world = any_world
    world.advance(publisher := world.publisher(workers=2))
    world.faults.fail("put")
    assert isinstance(publisher.publish_async(world.step()).exception(60), refit.StoreError)
    assert publisher.publish_async(world.step()).result(60).version == "v2"
    subscriber, live = world.generator()
    subscriber.sync()
    assert_same_bits(live, world.weights)


def test_a_step_waits_for_a_stuck_publish_async_only_until_the_deadline(world):
    publisher, go = world.publisher(timeout_s=0.2), threading.Event()
    world.faults.on("put", "*", lambda _: go.wait(60))
    future = publisher.publish_async(world.weights)
    with pytest.raises(refit.DeadlineError, match="still being published"):
        publisher.publish(world.weights)
    go.set()
    future.result(60)
    assert publisher.publish(world.weights).version == "v2"


def test_a_history_that_is_moved_away_is_noticed_and_begun_again(tmp_path):
    uri, weights = f"uri={tmp_path / 'run'}", model()
    with refit.publisher(uri) as publisher:
        publisher.publish(weights)
        (tmp_path / "run").rename(tmp_path / "archived")
        with pytest.raises(refit.ConflictError, match="v1 is no longer in"):
            publisher.publish(step(weights))
        assert publisher.publish(weights).base is None
    with refit.subscriber(target := model(1), uri) as subscriber:
        subscriber.sync()
    assert_same_bits(target, weights)


def test_a_program_that_ends_without_close_finishes_its_last_version(moto_uri):
    program = f"""if True:
        import refit, threading, torch
        class Late(refit.Stage):
            def __call__(self, records: list[refit.Record]) -> None:
                threading.main_thread().join(60)
        graph = refit.graph()
        graph = refit.Graph(late=Late(), **graph.stages)
        publisher = refit.publisher("uri={moto_uri}", "store.part_bytes=5242880", "retention.keep=2", graph=graph)
        publisher.publish_async({{"w": torch.randn(4 << 20)}})
    """
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert (ended.returncode, ended.stderr) == (0, "")
    with refit.subscriber({"w": torch.zeros(4 << 20)}, f"uri={moto_uri}") as subscriber:
        assert subscriber.sync().version == "v1"
