import errno
import itertools
from contextlib import closing

import pytest
import torch

import refit
from refit.pipeline.history.retention import Retention
from refit.pipeline.publishing import rollback
from refit.pipeline.stage import Reserved
from refit.stages.announce import PollAnnounce
from tests.faults import Crash, Faults
from tests.pipeline.recovery.test_damage import every_damage, spoil, with_files
from tests.pipeline.recovery.test_publishers import crashing_at
from tests.pipeline.recovery.world import World
from tests.weights import GRAPHS, model

THEIRS = [
    "notes.txt",
    "v1/eval.json",
    "v1/model.safetensors",
    "_refit/log/mine.json",
    "other/_refit/log/000000000001.json",
]


def leave_debris(world):
    (faults := Faults()).fail("put", "_refit/log/*", error=Crash)
    before = set(world.objects)
    with pytest.raises(Crash):
        world.publisher(faults=faults).publish(model(9))
    return set(world.objects) - before


def test_over_200_versions_bytes_level_off_every_kept_one_rebuilds_and_a_slow_reader_finishes(any_world):
    world, sizes = any_world, []
    world.weights = {"w": torch.randn(64, 64).bfloat16()}
    world.objects.update(dict.fromkeys(THEIRS, b"theirs"))
    world.advance(publisher := world.publisher(keep=10))
    slow, live = world.generator("v1", faults=(stalling := Faults()))
    world.advance(publisher, 4)

    def overtake(_):
        for _ in range(195):
            world.advance(publisher)
            sizes.append(world.stored_bytes)

    stalling.on("read_into", "*", overtake)
    slow.sync()
    world.assert_holds(slow, live, "v200")
    assert max(sizes[130:]) <= 1.05 * max(sizes[:130]) and len(world.keys("_refit/log/0*")) <= 10 + 64
    world.assert_rebuilds(*(f"v{number}" for number in range(191, 201)))
    assert all(world.objects[key] == b"theirs" for key in THEIRS)
    with pytest.raises(refit.MissingError, match="v3 is no longer in"):
        slow.sync("v3")


def test_nothing_is_deleted_unless_retention_is_set(any_world):
    world = any_world
    leave_debris(world)
    world.advance(world.publisher(every=2), 8)
    assert world.clean(keep=None).debris > 0
    assert world.faults.keys("delete") == []


def test_a_dry_run_counts_just_what_a_real_one_removes(any_world):
    world = any_world
    world.advance(world.publisher(every=2), 8)
    leave_debris(world)
    before = dict(world.objects)
    planned = world.clean(2, dry_run=True)
    assert world.objects == before
    assert world.clean(2) == planned and planned.versions == 6 and planned.debris
    gone = before.keys() - world.objects.keys()
    assert (len(gone), sum(len(before[key]) for key in gone)) == (planned.objects, planned.nbytes)
    assert world.clean(2).objects == 0
    world.assert_rebuilds("v7", "v8")


def test_the_versions_that_kept_ones_are_rebuilt_from_stay(delta_world):
    delta_world.advance(delta_world.publisher(), 6)
    assert delta_world.clean(1).objects == 0
    delta_world.assert_rebuilds("v6")


def test_debris_goes_only_after_its_grace(any_world):
    world = any_world
    world.advance(world.publisher())
    debris = leave_debris(world)
    world.advance(world.publisher())
    assert world.clean(5, grace_s=3600).objects == 0
    assert world.clean(5).debris == len(debris) and not debris & world.objects.keys()
    world.assert_rebuilds("v1", "v2")


def test_a_retry_uploads_again_what_clean_up_took_for_debris(any_world):
    world = any_world
    staged = world.publisher().stage(world.weights)
    world.faults.fail("put", "_refit/log/*")
    with pytest.raises(refit.StoreError):
        staged.publish()
    assert world.clean(1).debris
    world.truth[staged.publish().version] = world.weights
    world.assert_rebuilds("v1")


def test_the_objects_of_an_entry_that_is_lost_are_no_debris(any_world):
    world = any_world
    world.advance(world.publisher(), 3)
    repair = spoil(world, "_refit/log/000000000002.json", "missing")
    assert world.clean(5).objects == 0
    repair()
    world.assert_rebuilds("v2", "v3")


def test_clean_up_spares_a_copy_of_a_checkpoint_and_a_file_that_the_user_replaced():
    with closing(World("full")) as world:
        world.advance(publisher := world.publisher(keep=1, graph=with_files(world, {"config.json": b"{}"})))
        theirs = {key.replace("v1/", "best/"): world.objects[key] for key in world.keys("v1/*")}
        world.objects.update(theirs := theirs | {"v1/config.json": b"[]"})
        world.advance(publisher, 2)
        world.clean(1)
        assert theirs.items() <= world.objects.items()
        assert world.keys("v[12]/*") == ["v1/config.json"] and len(world.keys("v3/*")) == 3


def test_clean_up_finds_versions_whose_folders_an_orchestrator_named():
    class Orchestrated(PollAnnounce):
        def reserved(self, draft):
            return Reserved(f"step-{draft.number}", True)

    with closing(World("full")) as world:
        graph = refit.Graph(**{**world.graph.stages, "announce": Orchestrated()})
        world.advance(world.publisher(keep=1, graph=graph), 3)
        assert {key.partition("/")[0] for key in world.objects} == {"_refit", "step-3"}


@every_damage
def test_clean_up_does_not_rely_on_a_damaged_snapshot(world, damage):
    world.advance(world.publisher(every=3), 8)
    spoil(world, world.data(7, "snapshots")[0], damage)
    assert world.clean(2).floor == 4 and world.numbers("snapshots") == [4]
    world.assert_rebuilds("v7", "v8")


def test_clean_up_deletes_nothing_while_it_cannot_tell_what_a_kept_version_uses(world):
    world.advance(world.publisher(every=3), 8)
    spoil(world, world.keys(f"*{world.folder(8)}/manifest*")[0], "flipped")
    with pytest.raises(refit.IntegrityError, match="manifest"):
        world.clean(2)
    assert world.faults.keys("delete") == []


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_clean_up_that_dies_at_any_call_leaves_the_history_sound_and_the_next_finishes_it(graph):
    with closing(World(graph, {"norm": model()["norm"]})) as world:
        world.advance(world.publisher(every=2), 4, share=0.3)
        full = dict(world.objects)
        world.clean(2)
        cleaned = dict(world.objects)
        for call in itertools.count():
            world.objects.clear()
            world.objects.update(full)
            faults, _ = crashing_at(call, after=True)
            try:
                world.clean(2, faults=faults)
            except Crash:
                world.assert_rebuilds("v3", "v4")
                world.clean(2)
                assert world.objects == cleaned
            else:
                break
        assert call > 15 and len(cleaned) < len(full)


def test_a_lease_keeps_a_version_and_its_chain_and_an_unknown_lease_keeps_everything(delta_world):
    class Leases(PollAnnounce):
        held = None

        def leased(self):
            if Leases.held is None:
                raise refit.StoreError("the control plane is away")
            return Leases.held

    world = delta_world
    publisher = world.publisher(keep=1, every=3, graph=refit.Graph(**{**world.graph.stages, "announce": Leases()}))
    world.advance(publisher, 9)
    assert world.numbers("log")[0] == 1
    Leases.held = [5]
    world.advance(publisher)
    assert world.numbers("log")[0] == 4
    world.assert_rebuilds("v5")
    Leases.held = []
    world.advance(publisher)
    assert world.numbers("log") == [10, 11]


def test_a_clean_up_that_fails_fails_no_publish(any_world):
    world = any_world
    world.faults.fail("delete", times=None)
    world.advance(publisher := world.publisher(keep=1, every=2, workers=2), 6)
    publisher.close()
    world.faults.heal()
    world.assert_rebuilds("v6")
    assert world.numbers("log")[0] == 1 and world.numbers("floor")


@pytest.mark.parametrize("settings", [{"keep": 0}, {"keep": 1.5}, {"keep": True}, {"grace_s": -1}, {"grace_s": "1d"}])
def test_a_retention_that_makes_no_sense_is_refused(settings):
    with pytest.raises(refit.ConfigError, match=f"retention.{next(iter(settings))}"):
        Retention(**settings)


def test_clean_up_frees_a_disk_that_is_too_full_for_its_own_records(any_world):
    world = any_world
    world.advance(world.publisher(every=3), 9)
    rollback.pin(world.session("subscriber").history, "v2", only=True)
    capacity = world.stored_bytes

    def refuse_if_full(_):
        if world.stored_bytes >= capacity:
            raise refit.StoreError("full") from OSError(errno.ENOSPC, "No space left on device")

    world.faults.on("put", "*", refuse_if_full, times=None)
    assert world.clean(2).versions and world.stored_bytes < capacity
    world.assert_rebuilds("v2", "v8", "v9")
