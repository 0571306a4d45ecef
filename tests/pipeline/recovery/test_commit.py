"""What a commit stores, and each way in which it can be refused."""

import json
from dataclasses import replace

import pytest

import refit
from refit.stages import index
from refit.stages.index import commit
from tests.pipeline.recovery.test_damage import with_files
from tests.pipeline.recovery.world import graph_named
from tests.weights import model

FIRST, SECOND = (f"_refit/log/{number:012d}.json" for number in (1, 2))


@pytest.fixture
def publisher(world):
    """It has published v1."""
    world.weights = {"norm": model()["norm"]}
    world.advance(publisher := world.publisher())
    return publisher


@pytest.mark.parametrize("graph", ["sparse_delta", "full"])
def test_equal_bytes_are_stored_once_and_an_entry_counts_what_its_version_added(world, graph):
    world.graph, files = graph_named(graph), {"b.json": b"same", "a.json": b"same", "c.json": b"other"}
    publisher = world.publisher(graph=with_files(world, files), mode="never")
    for added in (["a.json", "c.json"], []):
        before = set(world.objects)
        report = world.advance(publisher)
        new = sorted(set(world.objects) - before)
        assert [key.rpartition("/")[2] for key in new if "/files/" in key] == added
        assert sum(key.endswith("layout.json.zst") for key in new) == bool(added)
        copies = [key.partition("/copies/")[2] for key in new if "/copies/" in key]
        assert copies == ["model.safetensors.index.json"] * (graph == "full")
        assert report.wire_bytes == sum(len(world.objects[key]) for key in new)
    world.assert_rebuilds("v1", "v2")


def test_a_document_that_no_reader_would_take_is_not_published(world, monkeypatch):
    monkeypatch.setattr(index, "MAX_DOCUMENT_BYTES", 5000)
    world.advance(world.publisher(graph=with_files(world, {"a.json": bytes(5000)})))
    with pytest.raises(refit.WeightsError, match=r"a\.json has 5,001 bytes; the limit is 5,000"):
        world.advance(world.publisher(graph=with_files(world, {"a.json": bytes(5001)})))
    assert world.numbers("log") == [1]


def test_a_layout_is_packed_once(world, publisher, monkeypatch):
    monkeypatch.setattr(index, "pack_layout", None)
    assert world.advance(publisher).version == "v2"


@pytest.mark.parametrize("fate", ["lost", "replaced"])
def test_a_version_is_refused_if_the_one_before_is_not_in_the_log(world, publisher, fate):
    entry = json.loads(world.objects.pop(FIRST))
    world.objects["_refit/floor/000000000001.json"] = b'{"format":1}'  # which does not explain the loss
    if fate == "replaced":
        entry["manifest"]["hash"] = "0" * 32
        world.objects[FIRST] = json.dumps(entry).encode()
    with pytest.raises(refit.ConflictError, match="v1 is no longer in"):
        world.advance(publisher)
    assert SECOND not in world.objects


def test_damage_to_the_entry_before_does_not_stop_a_commit(world, publisher):
    world.objects[FIRST] = b"{"
    assert world.advance(publisher).version == "v2"


@pytest.mark.parametrize("deletes", [True, False])
def test_an_entry_below_the_floor_is_refused_and_removed_if_it_can_be(world, publisher, deletes):
    del world.objects[FIRST]
    world.objects["_refit/floor/000000000003.json"] = b'{"format":1}'
    if not deletes:
        world.faults.fail("delete")
    with pytest.raises(refit.ConflictError, match="another publisher has already added entry 2"):
        world.advance(publisher)
    assert (SECOND not in world.objects) == deletes


def test_an_entry_at_the_floor_counts(world, publisher):
    world.faults.on("put", SECOND, lambda _: world.store.put("_refit/floor/000000000002.json", [b'{"format":1}']))
    assert world.advance(publisher).version == "v2"


def test_a_put_that_is_not_answered_counts_only_if_the_entry_that_is_there_is_its_own(world, publisher):
    world.faults.fail("put", SECOND)
    with pytest.raises(refit.StoreError, match="injected fault before put"):
        world.advance(publisher)
    world.faults.on("put", SECOND, lambda _: world.store.put(SECOND, [b"another's"]))
    world.faults.fail("put", SECOND)
    with pytest.raises(refit.ConflictError, match="another publisher has already added entry 2"):
        world.advance(publisher)
    del world.objects[SECOND]
    world.faults.fail("put", SECOND, after=True)
    assert world.advance(publisher).version == "v2"


def test_a_full_log_takes_no_entry(world, publisher):
    entry = json.loads(world.objects.pop(FIRST)) | {"number": (last := 10**12 - 1)}
    world.objects[f"_refit/log/{last}.json"] = json.dumps(entry).encode()
    with pytest.raises(refit.IntegrityError, match="no number left"):
        world.advance(world.publisher())


def test_a_retry_shares_only_what_it_is_told_is_still_stored(world, publisher, monkeypatch):
    def twice(history, draft, *rest):
        world.faults.fail("put", "*manifest*")
        with pytest.raises(refit.StoreError):
            commit(history, draft, *rest)
        world.store.delete(world.keys("*layout*"))
        return commit(history, replace(draft, stored={}), *rest)

    monkeypatch.setattr(index, "commit", twice)
    world.advance(publisher)
    assert [world.folder(2) in key for key in world.keys("*layout*")] == [True]


def test_a_commit_lists_its_copies_in_one_order_and_need_not_read_its_own_entry(world, publisher, monkeypatch):
    def with_copies(history, draft, receipts, digests, copies):
        copies |= {"v2/b.json": b"b", "v2/a.json": b"a"}
        entry, manifest = commit(history, draft, receipts, digests, copies)
        assert list(manifest.copies) == ["v2/a.json", "v2/b.json"] and history.log.head == entry
        return entry, manifest

    monkeypatch.setattr(index, "commit", with_copies)
    assert world.advance(publisher).version == "v2"
