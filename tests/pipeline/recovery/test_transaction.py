"""The install transaction, step by step: what is proven when, what the engine is told, and what is claimed after."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributed import HashStore

import refit
from refit.pipeline.errors import InstallMemoryError
from refit.pipeline.history.history import History
from refit.pipeline.memory import memory
from refit.pipeline.memory import memory as rank_memory
from refit.pipeline.subscribing.transaction import LiveWeights
from refit.stages.install import InPlaceInstall
from tests.pipeline.recovery.test_damage import with_files
from tests.weights import assert_same_bits, blank, cloned, step

CHANGED, FILES = ("dense", "sparse"), {"notes.json": b"{}"}


class Rig(refit.Engine):
    """A generator that holds v1 of two versions. It notes each step, and runs what `faults` has for it, in turn."""

    def __init__(self, world, start="v1", bits=None, edit=None, group=None, seed=None, reroute=None, **settings):
        self.world, self.steps, self.changes, self.faults, self.served = world, [], [], {}, []
        self.live = cloned(bits or world.truth["v1"])
        self.own = [refit.Shard(name, tensor) for name, tensor in self.live.items()]
        rig, self.closed = self, 0

        class Install(InPlaceInstall):
            def memory(self, schema, shards):
                (made := super().memory(schema, shards)).settle = lambda: rig.note("settle")
                return made

            def __call__(self, legs, request):
                patch = replace(super().__call__(legs, request), close=rig.count_close)
                return edit(patch) if edit else patch

            def write_patch(self, patch, request):
                super().write_patch(patch, request)
                rig.note("write")

            def undo_patch(self, patch, request):
                rig.note("undo")
                super().undo_patch(patch, request)

        class Transfer(refit.Transferer):
            def __call__(self, request):
                routes = super().__call__(request)
                return iter([reroute(next(routes), request)]) if reroute else routes

            def serving(self, entry, rank_memory):
                rig.served.append(entry.version)

        graph = world.graph.replace(install=Install(**settings), transfer=Transfer())
        self.subscriber = world.subscriber(self, graph=graph, group=group, seed=seed, timeout_s=20)
        if start:
            self.subscriber.sync(start)
        self.forget()

    def forget(self):
        self.steps, self.changes, self.served, self.closed = [], [], [], 0

    def count_close(self):
        self.closed += 1

    def note(self, name):
        self.steps.append((name, self.subscriber.version))
        if self.faults.get(name) and (fault := self.faults[name].pop(0)):
            if isinstance(fault, BaseException):
                raise fault
            fault()

    def shards(self, schema):
        return self.own

    def pause(self):
        self.note("pause")

    def refresh(self, change):
        self.changes.append((change.version, change.names, change.files()))
        self.note("refresh")

    def resume(self):
        self.note("resume")

    def assert_holds(self, version):
        self.world.assert_holds(self.subscriber, self.live, version)

    @contextmanager
    def failing(self, phrase=None, kind=refit.InstallError, **faults):
        self.faults = faults
        with pytest.raises(kind, match=phrase) as caught:
            yield
        assert caught.type is kind


@pytest.fixture
def history(world):
    noise = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(16, 16, generator=noise).bfloat16() for name in (*CHANGED, "still")}
    publisher = world.publisher(chunk_bytes=512, graph=with_files(world, FILES))
    for version in ("v1", "v2"):
        publisher.publish(weights)
        world.truth[version] = cloned(weights)
        weights["dense"] += 1
        step({"sparse": weights["sparse"]})
    return world


def unforetold(patch):
    return replace(patch, changes=None)


def test_no_version_is_claimed_from_the_pause_to_the_refresh_and_devices_are_idle_around_the_write(history):
    report = (rig := Rig(history)).subscriber.sync()
    between = [(name, None) for name in ("settle", "write", "settle", "refresh")]
    assert rig.steps == [("pause", "v1"), *between, ("resume", "v2")]
    assert (rig.changes, rig.served, rig.closed) == ([("v2", CHANGED, FILES)], ["v2"], 1)
    assert 0 < report.pause_seconds < report.seconds < 60
    assert 0 < report.changed_bytes < 1024 and 0 < report.wire_bytes != report.changed_bytes
    assert rig.subscriber.sync() is None
    rig.assert_holds("v2")


def test_the_newest_version_does_not_count_as_served_while_the_engine_may_be_paused(history):
    rig, waiting = Rig(history), []
    for hook, version in (("resume", "v2"), ("pause", "v1")):
        rig.faults = {hook: [lambda: waiting.append((rig.subscriber.version, rig.subscriber.wait(0)))]}
        rig.subscriber.sync(version)
    assert waiting == [("v2", True)] * 2


def test_memory_counts_as_moved_for_a_stage_that_close_overtakes(history):
    live = (rig := Rig(history)).subscriber._live
    _, known = live.fit(lambda: live.verified.last)
    assert not live.moved(known, rig.own)
    rig.subscriber.close()
    assert live.moved(known, rig.own)


def test_an_install_that_close_overtakes_does_not_begin(history, monkeypatch):
    update = (rig := Rig(history)).subscriber.stage()
    monkeypatch.setattr(History, "held_elsewhere", lambda *_: rig.subscriber.close())  # the last look before a pause
    with rig.failing("This subscriber is closed", refit.ConfigError):
        update.install()
    assert (rig.steps, rig.closed) == ([], 1)
    assert_same_bits(rig.live, history.truth["v1"])


def test_a_patch_that_leads_elsewhere_is_refused_before_the_pause_and_freed(history):
    rig = Rig(history, edit=lambda patch: replace(patch, changes=patch.changes + np.uint64([0, 1, 0])))
    with rig.failing(r"from memory://run does not match its digests in 'sparse'\.", refit.IntegrityError):
        rig.subscriber.sync()
    assert rig.steps == [] and rig.closed
    rig.assert_holds("v1")


def test_a_route_that_could_not_be_planned_gives_its_own_error(history):
    rig = Rig(history, reroute=lambda route, request: refit.Route(failure=refit.StoreError("No peer answers.")))
    with rig.failing("^No peer answers. Nothing was written.$", refit.StoreError):
        rig.subscriber.sync()
    rig.assert_holds("v1")


def test_a_route_may_bring_its_own_patch(history):
    rig = Rig(history, reroute=lambda route, request: refit.Route(patch=InPlaceInstall()(route.legs, request)))
    rig.subscriber.sync()
    rig.assert_holds("v2")


def test_a_routes_feeds_are_closed_before_the_pause(history):
    def watched(route, request):
        for feed in route.legs[0].feeds:
            feed.close = lambda: rig.note("close")
        return route

    (rig := Rig(history, reroute=watched)).subscriber.sync()
    assert rig.steps[:2] == [("close", "v1"), ("pause", "v1")]


def test_a_failed_proof_names_the_seed(history, tmp_path):
    rig = Rig(history, seed=tmp_path, edit=lambda patch: replace(patch, changes=patch.changes + np.uint64(1)))
    with rig.failing(f"with seed={tmp_path}, does not match", refit.IntegrityError):
        rig.subscriber.sync()


@pytest.mark.parametrize("settings", [{"edit": unforetold}, {"check_result": True}], ids=["unforetold", "asked"])
def test_a_proof_after_the_write_reads_all_of_memory(history, settings, monkeypatch):
    monkeypatch.setattr(memory, "_GROUP_BYTES", 128)  # so that each tensor is read in parts
    rig = Rig(history, **settings)
    with rig.failing("live memory does not match its digests in 'still'", write=[rig.live["still"].neg_]):
        rig.subscriber.sync()
    assert rig.subscriber.version is None and rig.subscriber.sync().repaired == ("still",)
    rig.assert_holds("v2")


def test_a_foretold_patch_keeps_the_pause_from_reading_the_other_tensors(history):
    rig = Rig(history, check_base=False)
    rig.faults = {"write": [rig.live["still"].neg_]}
    assert rig.subscriber.sync().version == "v2"
    assert rig.subscriber.sync("v1").repaired == ()  # its digests come from the patches
    assert rig.subscriber.sync("v1").repaired == ("still",)
    rig.assert_holds("v1")


@pytest.mark.parametrize("where", ["pause", "write", "refresh"])
def test_an_undo_claims_nothing_until_it_is_proven_and_leaves_all_as_it_was(history, where):
    rig = Rig(history)
    first, second = rig.subscriber.stage(), rig.subscriber.stage()
    with rig.failing("v2 failed: OSError: no. The engine is wholly at v1, and serving", **{where: [OSError("no")]}):
        first.install()
    assert rig.steps[-3:] == [("undo", None), ("refresh", None), ("resume", None)]
    assert (rig.changes[-1], rig.served) == (("v1", CHANGED, FILES), ["v1"])
    rig.assert_holds("v1")
    assert rig.subscriber.sync("v1") is None
    second.install()
    rig.assert_holds("v2")


def test_an_undone_first_install_has_no_version(history):
    rig = Rig(history, None, zeros := blank(history.truth["v1"]))
    with rig.failing("wholly at the weights that it had", write=[OSError()]):
        rig.subscriber.sync()
    assert (rig.changes, rig.served, rig.subscriber.version) == ([(None, (*CHANGED, "still"), {})], [], None)
    assert_same_bits(rig.live, zeros)


def test_an_undone_repair_does_not_give_drifted_weights_their_old_name(history):
    (rig := Rig(history)).live["still"].neg_()
    with rig.failing("wholly at the weights that it had", write=[OSError()]):
        rig.subscriber.sync()
    assert rig.changes[0][0] is None and rig.subscriber.version is None


@pytest.mark.parametrize("kind", [refit.InstallError, refit.ConflictError])
def test_an_undo_that_is_not_proven_claims_no_version_and_the_next_sync_repairs(history, kind):
    rig = Rig(history, check_base=False)
    stale = rig.subscriber.stage()
    with rig.failing("something else has changed", kind, write=[kind("no")], undo=[rig.live["still"].neg_]):
        rig.subscriber.sync()
    assert (rig.changes[0][0], rig.steps[-1], rig.served) == (None, ("resume", None), [])
    with rig.failing("another update", refit.ConflictError):
        stale.install()
    assert rig.subscriber.sync().repaired == ("still",)
    rig.assert_holds("v2")


@pytest.mark.parametrize(
    ("faults", "phrase", "kind"),
    [
        ({"write": [refit.ConflictError()], "undo": [OSError()]}, "Going back failed too", refit.InstallError),
        ({"pause": [OSError()], "resume": [OSError()]}, "Going back failed too", refit.InstallError),
        ({"resume": [refit.ConflictError()]}, "did not resume", refit.InstallError),
        ({"resume": [KeyboardInterrupt()]}, None, KeyboardInterrupt),
    ],
)
def test_an_engine_out_of_service_stays_so_until_a_sync_has_refreshed_every_tensor(history, faults, phrase, kind):
    rig = Rig(history)
    with rig.failing(phrase, kind, **{name: list(own) for name, own in faults.items()}):
        rig.subscriber.sync()
    assert rig.subscriber.version is None and rig.served == []
    rig.forget()
    with rig.failing("still out of service", write=[OSError()]):
        rig.subscriber.sync()
    assert rig.steps[-1] == ("undo", None) and rig.subscriber.version is None
    rig.subscriber.sync()
    assert rig.changes == [("v2", (*CHANGED, "still"), FILES)]
    rig.assert_holds("v2")


@pytest.mark.parametrize(("error", "kind"), [(KeyboardInterrupt, KeyboardInterrupt), (MemoryError, InstallMemoryError)])
def test_an_interrupt_and_a_lack_of_memory_are_undone_and_keep_their_kind(history, error, kind):
    with (rig := Rig(history)).failing(kind=kind, write=[error()]):
        rig.subscriber.sync()
    rig.assert_holds("v1")


@pytest.mark.parametrize("how", ["shards", "storage", "installed", "drifted", "found again"])
def test_an_update_is_refused_before_the_pause_if_its_base_is_not_as_it_was(history, how):
    update = (rig := Rig(history)).subscriber.stage()
    if how == "storage":
        rig.live["still"].data = rig.live["still"].clone()
    elif how == "installed":
        rig.subscriber.sync()
    elif how == "drifted":
        rig.live["still"].neg_()
        rig.subscriber.check()
    else:
        rig.own = list(rig.own)
    if how == "found again":
        rig.subscriber.check()
    rig.forget()
    with rig.failing("another update" if how in ("installed", "drifted") else "moved or replaced", refit.ConflictError):
        update.install()
    assert rig.steps == []


def test_an_update_stays_stale_whatever_follows(history):
    update = (rig := Rig(history)).subscriber.stage()
    rig.subscriber.sync()
    rig.live["still"].neg_()
    rig.subscriber.check()
    with rig.failing("another update", refit.ConflictError):
        update.install()


@pytest.mark.parametrize("when", ["before the pause", "after the new version is recorded"])
def test_an_undo_that_fails_after_an_interrupt_at_either_end_leaves_the_engine_out_of_service(
    history, monkeypatch, when
):
    rig, record = Rig(history), LiveWeights.record

    def interrupted(live, **changes):
        if when != "before the pause":
            record(live, **changes)
        if when == "before the pause" or changes.get("entry"):
            monkeypatch.undo()
            raise KeyboardInterrupt

    update = rig.subscriber.stage()
    monkeypatch.setattr(LiveWeights, "record", interrupted)
    with rig.failing(kind=KeyboardInterrupt, resume=[OSError()]):
        update.install()
    assert rig.subscriber.version is None and rig.subscriber.sync().repaired == ()
    assert rig.changes[-1] == ("v2", (*CHANGED, "still"), FILES)


def test_drift_is_told_once_and_is_measured_even_without_check_base(history, caplog):
    (rig := Rig(history, check_base=False)).live["still"].neg_()
    for _ in range(2):
        assert rig.subscriber.check("v1").differing == ("still",) and rig.subscriber.version is None
    assert caplog.messages == ["The weights have drifted from v1 in 'still'."]
    assert rig.subscriber.sync().repaired == ("still",)
    rig.assert_holds("v2")


def test_tensors_that_share_memory_here_and_differ_there_are_refused_in_the_order_of_their_names(world):
    world.publisher().publish({name: torch.full((4,), n) for n, name in enumerate("abcdefghij")})
    with pytest.raises(
        refit.WeightsError, match=r"'a' and 'b' are tied here but differ there; 'a' and 'c' .*; 'a' and 'd'"
    ):
        world.subscriber(dict.fromkeys("abcdefghij", torch.full((4,), 0))).sync()


def on_ranks(rigs, call):
    with ThreadPoolExecutor(len(rigs)) as pool:
        return [future.exception() or future.result() for future in [pool.submit(call, rig) for rig in rigs]]


def replicas(history, *settings):
    store = HashStore()
    return on_ranks(
        range(len(settings)), lambda n: Rig(history, group=refit.Group(store, n, len(settings)), **settings[n])
    )


@pytest.mark.parametrize("count", [2, 3])
def test_replicas_count_once_and_the_same_fault_in_some_or_all_of_them_shows(history, count):
    rigs = replicas(history, *[{}] * count)
    for damaged in (*([rig] for rig in rigs), rigs):
        for rig in damaged:
            rig.live["still"].neg_()
        reports = on_ranks(rigs, lambda rig: rig.subscriber.sync("v1"))
        assert [(report.repaired, report.changed_bytes) for report in reports] == [
            (("still",), 512 * len(damaged))
        ] * count
        for rig in rigs:
            rig.assert_holds("v1")


def test_all_ranks_install_again_if_an_interrupt_left_one_of_them_out_of_service(history):
    rigs = replicas(history, {}, {})
    on_ranks(rigs, lambda rig: rig.subscriber.sync())
    assert on_ranks(rigs, lambda rig: (rig.subscriber.wait(0), rig.subscriber.sync("v2"))) == [(False, None)] * 2
    rigs[1].subscriber._live.record(in_service=False)
    assert on_ranks(rigs, lambda rig: rig.subscriber.sync("v2").version) == ["v2"] * 2


def test_a_box_counts_once_though_one_rank_holds_it_twice_and_another_once(history):
    store, copies = HashStore(), [blank(history.truth["v1"]) for _ in range(3)]

    def sync(rank):
        shards = [refit.Shard(name, own) for copy in copies[rank::2] for name, own in copy.items()]
        return history.subscriber(shards, group=refit.Group(store, rank, 2)).sync().version

    assert on_ranks(range(2), sync) == ["v2"] * 2
    for copy in copies:
        assert_same_bits(copy, history.truth["v2"])


def test_the_factors_of_replicas_add_up_to_one_differ_and_lose_at_most_one_bit():
    for count in range(2, 65):
        factors = rank_memory._adding_to_one(count).tolist()
        assert sum(factors) % 2**64 == 1 and len(set(factors)) == count
        assert factors[0] % 4 and all(factor % 2 for factor in factors[1:])


def test_ranks_are_proven_together_when_only_one_can_foretell_its_patch(history):
    rigs = replicas(history, {}, {"edit": unforetold})
    assert on_ranks(rigs, lambda rig: rig.subscriber.sync().version) == ["v2"] * 2
    for rig in rigs:
        rig.assert_holds("v2")
