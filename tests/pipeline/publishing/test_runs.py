"""Histories with several starts of a trainer: resumes, second experiments, and what each leaves behind."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

import refit
from refit.pipeline.history import log as history_log
from refit.pipeline.publishing import rollback
from refit.pipeline.publishing.quorum import await_generators
from refit.pipeline.stage import GeneratorState
from tests.pipeline.recovery.world import runs_in
from tests.weights import assert_same_bits, model


@pytest.fixture(autouse=True)
def small(world):
    world.weights = {"left": model()["left"]}


def history(world):
    return world.session("subscriber").history


def publish(world, publisher, *names):
    for name in names:
        world.advance(publisher, version=f"step-{name}" if isinstance(name, int) else name)


def numbers_found(world, *names):
    reader = history(world)
    return [entry and entry.number for entry in map(reader.find, names)]


@pytest.mark.parametrize("restarted", [True, False], ids=["in a new process", "in the same one"])
def test_after_a_resume_a_later_step_is_waited_for_and_the_old_one_keeps_a_name_of_its_own(world, restarted):
    publish(world, publisher := world.publisher(), 9, 10, 11, 12)
    abandoned = world.truth["step-11"]
    publish(world, publisher := world.publisher() if restarted else publisher, 10)
    subscriber, live = world.generator(timeout_s=0.05)
    with pytest.raises(refit.DeadlineError, match="ask for that as step-11@3"):
        subscriber.sync("step-11")
    with pytest.raises(refit.MissingError, match="ask for that as step-12@4"):
        rollback.hold(history(world), "step-12")
    publish(world, publisher, 11)
    subscriber.sync("step-11")
    world.assert_holds(subscriber, live, "step-11")
    subscriber.sync("step-11@3")
    assert_same_bits(live, abandoned)
    assert numbers_found(world, "step-9", "step-10", "step-12", "step-12@4", "step-12@3") == [1, 5, None, 4, None]


def test_a_resume_at_a_step_that_was_never_published_supersedes_those_after_it_for_good(world):
    publish(world, world.publisher(), 10, 20, "best", 30)
    publish(world, world.publisher(), 15, 25, 35)
    assert numbers_found(world, "step-10", "step-20", "step-30", "step-25", "best") == [1, None, None, 6, 3]


def test_new_names_in_any_order_within_a_run_all_stay(world):
    publish(world, world.publisher(), "seed-7", "seed-3", "seed-5", "seed-8")
    assert numbers_found(world, "seed-7", "seed-3", "seed-5", "seed-8") == [1, 2, 3, 4]


def test_a_name_that_clean_up_removed_is_waited_for_only_by_a_run_that_has_yet_to_reach_it(world):
    publish(world, world.publisher(keep=2, every=2), *range(1, 9))
    subscriber, _ = world.generator(timeout_s=0.05)
    for name in ("step-1", "step-1@1"):
        with pytest.raises(refit.MissingError, match="no longer in"):
            subscriber.sync(name)
    publish(world, world.publisher(keep=2, every=2), 0)
    with pytest.raises(refit.DeadlineError):
        subscriber.sync("step-1")


@pytest.mark.parametrize("remembered", [1024, 2])
def test_no_two_versions_have_one_label_even_after_clean_up(world, monkeypatch, remembered):
    monkeypatch.setattr(history_log, "REMOVED_NAMES", remembered)
    monkeypatch.setattr("refit.pipeline.publishing.chain.REMOVED_NAMES", remembered)
    labels = []
    for names in ([None, 1, 2, 3, "best", 4, 5, "best", 6, None], [1, "v1", 2, None]):
        publisher = world.publisher(keep=2, every=2)
        for name in names:
            publish(world, publisher, name)
            labels.append(history(world).newest().label)
    assert labels[4:10] == ["best", "step-4", "step-5", "best@8", "step-6", "v10"]
    assert labels[10:] == ["step-1@11", "v1@12", "step-2@13", "v13"]
    with pytest.raises(refit.ConfigError, match="place in the log"):
        publish(world, publisher, "best@8")


def test_a_publisher_says_whose_history_it_takes_over_and_the_log_tells_the_runs_apart(world, caplog):
    with world.publisher(name="finishes") as publisher:
        world.advance(publisher, 2)
    with pytest.raises(ZeroDivisionError), world.publisher(name="crashes") as publisher:
        world.advance(publisher, 2)
        raise ZeroDivisionError
    assert not caplog.text
    world.advance(live := world.publisher(name="lives"))
    world.advance(world.publisher(name="intrudes"))
    assert "from the run of 'crashes', which published v4 0:00:0" in caplog.text and "'lives'" in caplog.text
    with pytest.raises(refit.ConflictError):
        world.advance(live)
    live.close()
    runs = [(run.trainer, run.first, last.number, finished) for run, last, finished in runs_in(history(world))]
    assert runs == [
        ("finishes", 1, 2, True),
        ("crashes", 3, 4, False),
        ("lives", 5, 5, False),
        ("intrudes", 6, 6, False),
    ]


def test_a_commit_whose_answer_was_lost_does_not_begin_a_run(world, caplog):
    world.advance(publisher := world.publisher())
    world.faults.fail("put", "_refit/log/*", after=True)
    world.faults.fail("get", "_refit/log/*2.json")
    with pytest.raises(refit.StoreError):
        world.advance(publisher)
    assert world.advance(publisher).version == "v3"
    assert len(runs_in(history(world))) == 1 and not caplog.text


def test_only_a_finished_run_of_several_versions_has_its_last_one_pinned(world):
    for count in (3, 1, 2):
        with world.publisher() as publisher:
            world.advance(publisher, count)
    assert [(pin.entry.version, pin.only) for pin in history(world).marks.pins()] == [("v3", True)]


def test_a_milestone_keeps_its_plain_name_only_until_that_is_superseded_even_by_what_clean_up_removes(world):
    publish(world, publisher := world.publisher(keep=1, every=1), 1, 2)
    for name in ("step-5", "best", "first"):
        publish(world, publisher, name)
        rollback.pin(history(world), name, only=True)
    publish(world, publisher, 6, 7)
    assert numbers_found(world, "step-5", "best", "first") == [3, 4, 5]
    publish(world, publisher, "best", 1, 8, 9)
    assert numbers_found(world, "step-5", "best", "first", "step-5@3", "best@4") == [None, None, 5, 3, 4]


def test_an_on_policy_follower_refuses_a_hold_that_an_earlier_run_left(world, caplog):
    world.advance(publisher := world.publisher(), 3)
    rollback.hold(history(world), "v2")
    subscriber, live = world.generator()
    with subscriber.follow(max_lag=0) as follower:
        world.advance(publisher)
        assert follower.install().version == "v2"
        assert "holds this generator at v2" in caplog.text and "holds generators at v2, so v4" in caplog.text
        world.advance(world.publisher())
        with pytest.raises(refit.ConflictError, match="rollback holds generators at v2, and was set before"):
            follower.install()
        rollback.hold(history(world), "v2")  # now it is meant for this run
        assert follower.install() is None
        rollback.release(history(world))
        follower.install()
    world.assert_holds(subscriber, live, "v5")


def waiting(world, states, quorum=None):
    """What `publisher.wait` gives, if generators report these: a name, an entry's number, and whether it is alive."""
    session = world.session("subscriber")
    entries = {entry.number: entry for entry in session.history.entries()}

    class Reporting(refit.Announcer):
        def standings(self):
            return [GeneratorState(name, f"v{n}", n, None, None, on, entries[n].fingerprint) for name, n, on in states]

    session.announcer = Reporting()
    return await_generators(session, None, None, quorum, 0, 0, lambda: False)


def test_wait_refuses_a_hold_that_an_earlier_run_left(world):
    world.advance(world.publisher(), 2)
    rollback.hold(history(world), "v1")
    assert waiting(world, [("held", 1, True)]) == ["held"]
    world.advance(world.publisher())
    with pytest.raises(refit.ConflictError, match="wait: a rollback holds generators at v1"):
        waiting(world, [("held", 1, True)])


def test_a_quorum_counts_only_live_generators(world):
    world.advance(world.publisher(), 2)
    states = [("before its restart", 2, False), ("restarted", 2, True), ("slow", 1, True)]
    assert waiting(world, states, quorum=1) == waiting(world, states[:2]) == ["restarted"]
    with pytest.raises(refit.DeadlineError, match="1 of 3 known generators got there"):
        waiting(world, states, quorum=2)
    assert waiting(world, states[:1]) == ["before its restart"]  # nobody is left to wait for


@pytest.mark.parametrize("then", ["publish", "wait", "close"])
def test_an_error_of_publish_async_that_nobody_took_is_raised_once(world, then):
    world.advance(publisher := world.publisher())
    world.faults.fail("put", "*.bin")
    publisher.publish_async(world.step())
    with pytest.raises(refit.StoreError, match="injected"):
        publisher.publish(world.weights) if then == "publish" else getattr(publisher, then)()
    if then != "close":
        assert world.advance(publisher).version == "v2"
    publisher.close()


@pytest.mark.parametrize("collects", [0, 1, None])
def test_ranks_agree_on_whether_such_an_error_was_taken(world, collects):
    store = HashStore()

    def work(rank):
        with world.publisher(group=refit.Group(store, rank, 2)) as publisher:
            future = publisher.publish_async(world.weights)
            if rank == collects:
                assert isinstance(future.exception(), refit.StoreError)
            if collects is None:
                with pytest.raises(refit.StoreError):
                    publisher.publish(world.weights)
            return publisher.publish(world.weights).version

    world.faults.fail("put", "*manifest*")
    with ThreadPoolExecutor(2) as ranks:
        assert list(ranks.map(work, range(2))) == ["v1", "v1"]


def test_ranks_that_restart_after_clean_up_warn_of_nothing(world, caplog):
    with world.publisher(keep=1, every=2) as publisher:
        world.advance(publisher, 5)
    store, weights = HashStore(), world.step(0.5)

    def work(rank):
        with world.publisher(group=refit.Group(store, rank, 2)) as publisher:
            return publisher.publish(weights).base

    with ThreadPoolExecutor(2) as ranks, caplog.at_level(logging.WARNING):
        assert list(ranks.map(work, range(2))) == ["v5", "v5"]
    assert not caplog.text
