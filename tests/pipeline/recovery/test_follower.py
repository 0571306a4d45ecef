import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

import refit
from refit.stages.announce import PollAnnounce
from tests.faults import Faults
from tests.pipeline.recovery.test_damage import spoil
from tests.pipeline.recovery.world import Engine
from tests.weights import assert_same_bits, blank


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found


def quick(world):
    return refit.Graph(**{**world.graph.stages, "announce": PollAnnounce(0.005)})


def holding(world, pattern="*"):
    """The next read of data waits until `go` is set."""
    reached, go = threading.Event(), threading.Event()
    world.faults.on("read_into", pattern, lambda _: (reached.set(), go.wait(60)))
    return reached, go


def test_it_stages_in_the_background_and_writes_only_when_the_host_says(any_world):
    world = any_world
    subscriber = world.subscriber(engine := Engine(blank(world.weights)), graph=quick(world), workers=2)
    with subscriber.follow() as follower:
        assert follower.install() is None
        publisher = world.publisher()
        for before in (None, "v1", "v2"):
            version = world.advance(publisher).version
            until(lambda: follower.ready)
            assert_same_bits(engine.weights, world.truth[before] if before else blank(world.weights))
            assert follower.install().version == version
            world.assert_holds(subscriber, engine.weights, version)
            assert follower.install() is None
    assert engine.calls == ["pause", "refresh", "resume"] * 3


def test_an_update_that_was_not_taken_is_replaced_by_a_newer_one(world):
    world.advance(publisher := world.publisher())
    subscriber, live = world.generator(graph=quick(world))
    with subscriber.follow() as follower:
        until(lambda: follower.ready)
        world.advance(publisher)
        until(lambda: world.data(2)[0] in world.faults.keys("read_into") and follower.ready)
        follower.install()
    world.assert_holds(subscriber, live, "v2")


def test_a_host_is_neither_blocked_nor_starved_by_a_publisher_that_outruns_staging(world):
    world.advance(publisher := world.publisher())
    subscriber, live = world.generator("v1", graph=quick(world))
    world.advance(publisher)
    reached, go = holding(world)
    with subscriber.follow() as follower:
        assert reached.wait(60) and follower.install() is None
        world.advance(publisher)
        go.set()
        until(lambda: follower.ready)
        time.sleep(0.05)
        follower.install()
        world.assert_holds(subscriber, live, "v2")


@pytest.mark.parametrize("max_lag", [0, 2])
def test_after_install_the_weights_are_never_more_than_max_lag_behind(any_world, max_lag):
    world, publisher = any_world, any_world.publisher()
    subscriber, live = world.generator(graph=quick(world))
    with subscriber.follow(max_lag=max_lag) as follower:
        assert follower.install() is None
        for count in (1, 1, 4, 1, 1, 1, 5):
            newest = int(world.advance(publisher, count).version[1:])
            follower.install()
            assert newest - int(subscriber.version[1:]) <= max_lag
            world.assert_holds(subscriber, live, subscriber.version)


def test_within_the_bound_the_host_does_not_wait_and_past_it_only_until_the_deadline(world):
    world.advance(publisher := world.publisher())
    subscriber, live = world.generator("v1", graph=quick(world), timeout_s=0.3)
    world.advance(publisher)
    reached, go = holding(world)
    with subscriber.follow(max_lag=1) as follower:
        assert reached.wait(60) and follower.install() is None
        world.advance(publisher)
        with pytest.raises(refit.DeadlineError, match="at v1, are still more than 1 behind"):
            follower.install()
        go.set()
        until(lambda: follower.ready)
        follower.install()
        world.assert_holds(subscriber, live, "v2")


@pytest.mark.parametrize("max_lag", [None, 0])
def test_a_failure_in_the_background_reaches_the_host_and_following_goes_on_after_repair(world, max_lag):
    world.advance(publisher := world.publisher())
    subscriber, live = world.generator("v1", graph=quick(world))
    world.advance(publisher)
    repair = spoil(world, world.data(2)[0], "flipped")
    with subscriber.follow(max_lag=max_lag) as follower:
        with pytest.raises(refit.IntegrityError, match="damaged record"):
            until(follower.install)
        world.assert_holds(subscriber, live, "v1")
        repair()
        until(lambda: follower.ready)
        follower.install()
        world.assert_holds(subscriber, live, "v2")


def test_a_bound_that_cannot_be_checked_is_an_error(world):
    world.advance(world.publisher())
    subscriber, _ = world.generator("v1", graph=quick(world))
    with subscriber.follow(max_lag=5) as follower:
        world.faults.fail(times=None)
        with pytest.raises(refit.StoreError):
            follower.install()


def test_an_install_that_fails_is_raised_undone_and_staged_again(world):
    world.advance(world.publisher())
    subscriber = world.subscriber(engine := Engine(blank(world.weights)), graph=quick(world))
    engine.failing = ["refresh"]
    with subscriber.follow(max_lag=0) as follower:
        with pytest.raises(refit.InstallError, match="refresh broke"):
            follower.install()
        follower.install()
    world.assert_holds(subscriber, engine.weights, "v1")


def test_an_update_whose_base_has_moved_is_staged_again_without_troubling_the_host(world):
    world.advance(publisher := world.publisher(), 2)
    subscriber, live = world.generator("v2", graph=quick(world))
    world.advance(publisher)
    with subscriber.follow(max_lag=0) as follower:
        until(lambda: follower.ready)
        subscriber.sync("v1")
        follower.install()
    world.assert_holds(subscriber, live, "v3")


def test_closing_ends_the_thread_and_leaves_the_subscriber_usable(world):
    world.advance(world.publisher())
    subscriber, live = world.generator(graph=quick(world))
    with pytest.raises(refit.ConfigError, match="max_lag is -1"):
        subscriber.follow(max_lag=-1)
    with subscriber.follow() as follower:
        with pytest.raises(refit.ConflictError, match="already following"):
            subscriber.follow()
        until(lambda: follower.ready)
    assert follower.closed and not follower.ready and subscriber.version is None
    with pytest.raises(refit.ConfigError, match="closed"):
        follower.install()
    subscriber.sync()
    world.assert_holds(subscriber, live, "v1")
    again = subscriber.follow()
    subscriber.close()
    assert again.closed and "refit-follow" not in [thread.name for thread in threading.enumerate()]


def on_ranks(world, size, work, faults=None, **settings):
    """Each rank holds its rows of `embed`, and a copy of the rest."""
    store = HashStore()

    def run(rank):
        live, rows = blank(world.weights), slice(rank * 300 // size, (rank + 1) * 300 // size)
        shards = [refit.Shard(name, tensor) for name, tensor in live.items() if name != "embed"]
        shards.append(refit.Shard("embed", live["embed"][rows], (300, 64), (rows.start, 0)))
        group, own = refit.Group(store, rank, size), faults and faults[rank]
        subscriber = world.subscriber(shards, graph=quick(world), group=group, faults=own, **settings)

        def held():
            return {**{name: tensor.clone() for name, tensor in live.items()}, "embed": live["embed"][rows].clone()}

        return work(rank, subscriber, held), rows

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("max_lag", [None, 1])
def test_ranks_that_run_at_their_own_pace_install_the_same_versions_at_the_same_calls(world, max_lag):
    def work(rank, subscriber, held):
        seen = []
        with subscriber.follow(max_lag=max_lag) as follower:
            deadline = time.monotonic() + 120
            while subscriber.version != "v25" and time.monotonic() < deadline:
                time.sleep(0.002 * ((len(seen) + rank) % 3))
                report = follower.install()
                seen.append(report and (report.version, held()))
        assert subscriber.sync("v3").version == "v3"
        return seen

    def train(publisher):
        for _ in range(25):
            world.advance(publisher)
            time.sleep(0.015)

    (trainer := threading.Thread(target=train, args=[world.publisher(every=5)])).start()
    ranks = on_ranks(world, 3, work)
    trainer.join()
    calls = [[own and own[0] for own in seen] for seen, _ in ranks]
    assert calls[0] == calls[1] == calls[2] and calls[0][-1] == "v25"
    for seen, rows in ranks:
        for version, weights in filter(None, seen):
            assert_same_bits(weights, {**world.truth[version], "embed": world.truth[version]["embed"][rows]})


def test_a_failure_on_one_rank_reaches_every_host_and_all_go_on(world):
    world.advance(world.publisher())
    faults, together = [Faults(), Faults()], threading.Barrier(2, lambda: faults[1].heal())
    faults[1].fail("read_into", times=None)

    def work(rank, subscriber, held):
        with subscriber.follow(max_lag=0) as follower:
            with pytest.raises(refit.StoreError, match="on rank 1"):
                follower.install()
            together.wait(60)
            until(lambda: follower.ready)
            return follower.install().version

    assert [version for version, _ in on_ranks(world, 2, work, faults)] == ["v1", "v1"]


def test_when_one_rank_stops_following_the_others_are_told_within_the_deadline(world):
    def work(rank, subscriber, held):
        follower = subscriber.follow()
        if rank:
            return follower.close()
        until(lambda: follower.closed)
        with pytest.raises(refit.RefitError):
            follower.install()
        return True

    assert on_ranks(world, 2, work, timeout_s=1)[0][0]
