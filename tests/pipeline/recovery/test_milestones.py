"""Versions that stay without those after them: `retention.keep_every` and `pin only=true`."""

import itertools

import pytest

import refit
from refit.pipeline.publishing import rollback
from tests.faults import Faults
from tests.pipeline.cli.commands import GRAPHS, as_json, bits, fails, flip, held, ok, publish, tree, weights


def pin(world, version):
    return rollback.pin(world.session("subscriber").history, version, only=True)


@pytest.mark.parametrize("graph", GRAPHS)
def test_every_nth_version_stays_for_every_command_and_the_rest_goes(tmp_path, graph):
    uri, settings = f"uri={tmp_path / 'run'}", [f"graph={graph}", "snapshot.every=3", "workers=0", "store.fsync=false"]
    publish(tmp_path / "run", range(1, 27), *settings, "retention.keep=1", "retention.keep_every=8")
    assert "3 older milestones" in ok("gc", uri, "retention.keep=1")
    rows = as_json("inspect", uri)
    assert [(row["version"], row["milestone"]) for row in rows[:3]] == [("v8", True), ("v16", True), ("v24", True)]
    assert [row["version"] for row in rows[3:]] == (["v26"] if graph == "full" else ["v25", "v26"])
    assert sum(row["stored_bytes"] for row in rows) == pytest.approx(sum(map(len, tree(tmp_path).values())), rel=0.01)
    assert "v8: ok" in ok("verify", uri) and "v16: ok" not in ok("verify", uri, "version=v8")
    for step in (16, 8, 24, 26):
        ok("pull", uri, f"out={tmp_path / 'model'}", f"version=v{step}")
        assert held(tmp_path / "model") == step
    assert "no longer in" in fails("pull", uri, f"out={tmp_path / 'model'}", "version=v12")
    with refit.history(uri) as history:
        live = weights(0)
        assert history.bisect(live, lambda: live["step"] > 10) == "v16"
        assert bits(history.load("v8")) == bits(weights(8))
    flip(next(path for path in (tmp_path / "run").rglob("manifest*") if "000000000008-" in str(path)))
    assert "1 failed" in fails("verify", uri)


def test_pinning_one_version_does_not_keep_those_after_it_and_unpinning_frees_it(tmp_path):
    uri = f"uri={tmp_path}"
    publish(tmp_path, range(1, 14), "snapshot.every=4", "workers=0", "store.fsync=false")
    refit.pin(uri, version="v3")
    assert "milestone" in ok("pin", uri, "version=v3", "only=true")
    before = tree(tmp_path)
    planned = ok("gc", uri, "retention.keep=1", "retention.keep_every=6", "dry_run=true")
    assert tree(tmp_path) == before
    assert ok("gc", uri, "retention.keep=1", "retention.keep_every=6") == planned.replace("Would remove", "Removed")
    assert [row["version"] for row in as_json("inspect", uri)] == ["v3", "v6", "v12", "v13"]
    for version in ("v3", "v6", "v12"):
        refit.pin(uri, version=version, remove=True)
    ok("gc", uri, "retention.keep=1")
    assert "Verified 1 version and 1 snapshot" in ok("verify", uri)
    assert len(list(tmp_path.glob("_refit/log/*"))) == len(list(tmp_path.glob("_refit/snapshots/*"))) == 1


def test_a_clean_up_that_was_not_told_of_keep_every_leaves_the_publisher_s_milestones(world):
    world.advance(world.publisher(every=4, keep_every=7), 17)
    world.clean(keep=1)
    assert world.numbers("log") == [5, 6, 7, 13, 14, 17] and world.numbers("snapshots") == [5, 13, 17]
    world.assert_rebuilds("v7", "v14", "v17")


def test_a_milestone_does_not_rest_on_a_damaged_snapshot(world):
    world.advance(world.publisher(every=4), 13)
    pin(world, "v10")
    world.store.delete(world.data(9, "snapshots"))
    world.clean(keep=1)
    assert world.numbers("log") == [5, 6, 7, 8, 9, 10, 13]
    world.assert_rebuilds("v10")


def test_a_hold_at_a_milestone_keeps_it_even_once_it_is_unpinned(world):
    world.advance(world.publisher(keep=1, every=4, keep_every=3), 9)
    subscriber, live = world.generator("v9")
    history = world.session("subscriber").history
    rollback.hold(history, "v3")
    rollback.unpin(history, "v3")
    world.clean(keep=1)
    subscriber.sync()
    world.assert_holds(subscriber, live, "v3")


def test_a_pin_at_any_moment_of_a_clean_up_either_fails_or_holds(world):
    world.advance(world.publisher(every=4), 9)
    stored, outcomes = dict(world.objects), set()
    for moment in itertools.count():
        world.objects.clear()
        world.objects.update(stored)
        calls, pinned = itertools.count(), []

        def meanwhile(_, calls=calls, pinned=pinned, moment=moment):
            if next(calls) == moment:
                try:
                    pinned.append(pin(world, "v3"))
                except refit.MissingError:
                    pinned.append(None)

        faults = Faults()
        for method in ("get", "list", "put", "delete"):
            faults.on(method, "*", meanwhile, times=None)
        world.clean(keep=1, faults=faults)
        if not pinned:
            break
        outcomes.add(bool(pinned[0]))
        if pinned[0]:
            assert world.numbers("log") == [1, 2, 3, 9]
            assert all(world.data(number) for number in (1, 2, 3))
    assert outcomes == {True, False}


def test_a_later_run_s_retention_leaves_the_last_version_of_a_finished_run(world):
    with world.publisher(every=2) as publisher:
        world.advance(publisher, 4)
    world.advance(world.publisher(keep=1, every=2), 6)
    assert world.numbers("log")[:3] == [3, 4, 9]
    world.assert_rebuilds("v4")
