"""Objects that are flipped, cut off or missing."""

import re

import pytest

import refit
from tests.pipeline.recovery.world import Engine, graph_named
from tests.weights import assert_same_bits, cloned

DAMAGE = {
    "flipped": lambda data: data[:-3] + bytes([data[-3] ^ 0x40]) + data[-2:],
    "cut off": lambda data: data[:-3],
    "missing": lambda data: None,
}
every_damage = pytest.mark.parametrize("damage", DAMAGE)


def spoil(world, key, damage):
    """Gives the function that repairs it."""
    sound = world.objects.pop(key)
    if (spoilt := DAMAGE[damage](sound)) is not None:
        world.objects[key] = spoilt
    return lambda: world.objects.update({key: sound})


def with_files(world, files):
    class Capture(refit.Stage):
        def __call__(self, weights) -> refit.Captured:
            return refit.Captured([[refit.Shard(name, tensor) for name, tensor in weights.items()]], files=files)

    return refit.Graph(**{**world.graph.stages, "capture": Capture()})


@every_damage
@pytest.mark.parametrize("kind", ["data", "manifest"])
def test_a_damaged_object_is_named_before_any_write_and_after_repair_the_same_subscriber_proceeds(
    any_world, kind, damage
):
    world, publisher = any_world, any_world.publisher()
    world.advance(publisher)
    subscriber = world.subscriber(engine := Engine(cloned(world.weights)))
    subscriber.sync()
    world.advance(publisher, share=0.5)
    key = world.data(2)[0] if kind == "data" else world.keys(f"*{world.folder(2)}/manifest*")[0]
    repair, engine.calls = spoil(world, key, damage), []
    with pytest.raises((refit.IntegrityError, refit.MissingError), match=re.escape(key)):
        subscriber.sync()
    assert engine.calls == []
    world.assert_holds(subscriber, engine.weights, "v1")
    repair()
    subscriber.sync()
    world.assert_holds(subscriber, engine.weights, "v2")


def test_no_flipped_byte_of_any_object_leads_to_wrong_weights(any_world):
    world = any_world
    world.weights = {name: world.weights[name] for name in ("norm", "router")}
    world.advance(world.publisher(), 2, share=0.1)
    refused = 0
    for key, sound in list(world.objects.items()):
        for place in range(0, len(sound), 17):
            world.objects[key] = sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :]
            subscriber, live = world.generator()
            try:
                subscriber.sync()
            except refit.RefitError:
                refused += 1
                assert subscriber.version is None and not any(tensor.any() for tensor in live.values())
            else:
                world.assert_holds(subscriber, live, "v2")
        world.objects[key] = sound
    assert refused > 20


def test_with_no_seal_the_digest_still_finds_damage_and_names_the_tensor(world):
    world.graph = graph_named("full", "checksum=digest")
    world.advance(world.publisher())
    spoil(world, world.data(1)[0], "flipped")
    subscriber, live = world.generator()
    with pytest.raises(refit.IntegrityError, match=r"does not match its digests in 'right'.*Nothing was written"):
        subscriber.sync()
    assert not any(tensor.any() for tensor in live.values())


@every_damage
def test_a_damaged_delta_is_gone_round_by_a_later_snapshot(world, damage):
    publisher = world.publisher(every=4)
    world.advance(publisher, 2)
    subscriber, live = world.generator("v2")
    world.advance(publisher, 4)
    spoil(world, world.data(3)[0], damage)
    subscriber.sync()
    world.assert_holds(subscriber, live, "v6")


@every_damage
@pytest.mark.parametrize("pattern", ["*.bin", "manifest*"])
def test_a_damaged_snapshot_is_gone_round_by_the_deltas(world, pattern, damage):
    world.advance(world.publisher(every=4), 6)
    spoil(world, world.keys(f"*{world.folder(5, 'snapshots')}/{pattern}")[0], damage)
    world.assert_rebuilds("v6")


@pytest.mark.parametrize("damage", ["cut off", "missing"])
def test_a_damaged_entry_hides_no_other_version(world, damage):
    world.advance(world.publisher(every=4), 6)
    spoil(world, "_refit/log/000000000003.json", damage)
    world.assert_rebuilds("v2", "v5", "v6")


def test_a_damaged_newest_entry_is_named_and_a_restarted_publisher_goes_past_it(any_world):
    world = any_world
    world.advance(world.publisher(), 2)
    subscriber, live = world.generator("v2")
    world.advance(world.publisher())
    spoil(world, "_refit/log/000000000003.json", "cut off")
    with pytest.raises(refit.IntegrityError, match=r"000000000003\.json is damaged"):
        subscriber.sync()
    report = world.advance(world.publisher())
    assert (report.version, report.base) == ("v4", None)
    subscriber.sync()
    world.assert_holds(subscriber, live, "v4")


def test_an_entry_that_was_read_while_damaged_is_read_again_after_repair(world):
    world.advance(world.publisher())
    key = "_refit/log/000000000001.json"
    sound, world.objects[key] = world.objects[key], world.objects[key].replace(b"manifest.json", b"manifest.jsom")
    subscriber, live = world.generator()
    with pytest.raises(refit.MissingError):
        subscriber.sync()
    world.objects[key] = sound
    subscriber.sync()
    world.assert_holds(subscriber, live, "v1")


@every_damage
def test_a_publisher_that_cannot_rebuild_its_base_publishes_a_whole_version(delta_world, damage):
    world = delta_world
    world.advance(world.publisher(), 2, share=0.5)
    spoil(world, world.data(2)[0], damage)
    assert world.advance(world.publisher(), share=1).base is None
    world.assert_rebuilds("v3")


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("pattern", ["*/layout*", "*/files/config.json"])
def test_a_lost_object_that_versions_share_does_not_spoil_them_all(world, pattern, restart):
    graph = with_files(world, {"config.json": b"{}"})
    world.advance(publisher := world.publisher(graph=graph), 2)
    spoil(world, world.keys(pattern)[0], "missing")
    report = world.advance(world.publisher(graph=graph)) if restart else world.advance(publisher, 62)
    world.assert_rebuilds(report.version)
    history = world.session("subscriber").history
    assert history.files(history.version(history.newest())) == {"config.json": b"{}"}


@pytest.mark.parametrize("length", [2, 12])
def test_a_subscriber_follows_a_history_that_was_deleted_and_begun_again(world, length):
    world.advance(world.publisher(keep=2, every=2), 8)
    subscriber, live = world.generator("v8")
    world.objects.clear()
    world.advance(world.publisher(), length)
    subscriber.sync()
    world.assert_holds(subscriber, live, f"v{length}")


def test_a_publisher_goes_on_above_the_floor_of_a_log_that_is_lost(world):
    world.advance(world.publisher(keep=2, every=2), 8)
    world.store.delete(world.keys("_refit/log/*"))
    report = world.advance(world.publisher())
    subscriber, live = world.generator()
    subscriber.sync()
    assert report.base is None
    assert_same_bits(live, world.weights)
