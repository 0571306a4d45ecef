"""Stages of the user's own in the publisher's slots."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import refit
from refit.stages.diff import SparseDiff
from refit.stages.encode import PlanesEncode
from refit.stages.index import LogIndex
from tests.pipeline.recovery.memory_store import MemoryStore
from tests.pipeline.recovery.world import graph_named
from tests.weights import assert_same_bits, cloned


def test_the_seed_each_version_and_each_snapshot_go_through_the_index(world, tmp_path):
    seen = []

    class Watching(LogIndex):
        def __call__(self, receipts: list[refit.Receipt], sums: refit.Sums, draft: refit.Draft) -> refit.Entry:
            seen.append((draft.version, draft.snapshot))
            return super().__call__(receipts, sums, draft)

    save_file(world.weights, seed := tmp_path / "seed.safetensors")
    world.advance(world.publisher(every=2, graph=world.graph.replace(index=Watching()), seed=str(seed)), 2)
    assert seen == [("v0", False), ("v1", False), ("v2", False), ("v2", True)]
    world.assert_rebuilds("v2")


def test_an_index_chooses_where_both_sides_keep_the_log(world):
    catalog = MemoryStore()

    class Elsewhere(refit.Indexer):
        def catalog(self, run):
            return catalog

    world.graph = world.graph.replace(index=Elsewhere())
    world.advance(world.publisher(keep=2, every=2), 6)
    world.assert_rebuilds("v5", "v6")
    assert all(key.endswith(".bin") for key in world.objects)
    assert len(list(catalog.list("_refit/log/"))) == 2


def test_an_upload_stage_needs_only_public_names(world):
    class TwoObjects(refit.Uploader):
        uses_store = True

        def __call__(self, records: list[refit.Record], draft: refit.Draft) -> refit.Receipt:
            keys = [draft.key(f"{draft.rank}-{number % 2}.bin") for number in range(len(records))]
            for odd in (0, 1):
                draft.put(self.context.store, keys[odd], [record.data for record in records[odd::2]])
            return self.receipt(records, draft, keys)

    world.advance(world.publisher(keep=2, every=2, graph=world.graph.replace(upload=TwoObjects())), 5, share=0.0005)
    world.assert_rebuilds("v4", "v5")


def test_an_index_that_reads_a_branch_must_take_none_for_the_seed_and_snapshots(world, tmp_path):
    counts = []

    def count(records: list[refit.Record]) -> int:
        return 7

    class Strict(LogIndex):
        def __call__(self, receipts: list[refit.Receipt], sums: refit.Sums, draft, count: list[int]) -> refit.Entry: ...

    class Counting(LogIndex):
        def __call__(self, receipts: list[refit.Receipt], sums: refit.Sums, draft, count: list[int] | None):
            counts.append(count)
            return super().__call__(receipts, sums, draft)

    graph = world.graph.add("count", count)
    with pytest.raises(refit.GraphError, match=r"index\.count \(Strict\) must take None too"):
        graph.replace(index=Strict())
    save_file(world.weights, seed := tmp_path / "seed.safetensors")
    world.advance(world.publisher(graph=graph.replace(index=Counting()), seed=str(seed)))
    assert counts == [None, [7]]
    world.assert_rebuilds("v1", seed=str(seed))


def dropping_one(delta):
    if delta.positions is None:
        return delta
    return refit.Delta(delta.size, delta.values[1:], delta.positions[1:], delta.op)


class LossyDiff(SparseDiff):
    def __call__(self, chunk: refit.Chunk, base: refit.Chunk) -> refit.Delta:
        return dropping_one(super().__call__(chunk, base))


class LossyEncode(PlanesEncode):
    def __call__(self, delta: refit.Delta) -> refit.Record:
        return super().__call__(dropping_one(delta))


class WrongDecode(PlanesEncode):
    def decode(self, data, size, width, base):
        return dropping_one(super().decode(data, size, width, base))


@pytest.mark.parametrize(("slot", "stage"), [("diff", LossyDiff), ("encode", LossyEncode), ("encode", WrongDecode)])
def test_a_stage_that_loses_information_fails_before_anything_is_stored(world, slot, stage):
    world.advance(publisher := world.publisher(graph=world.graph.replace(**{slot: stage()})))
    stored = dict(world.objects)
    world.weights["norm"][3] += 1
    with pytest.raises(refit.IntegrityError, match=f"{slot} stage {stage.__name__} loses .* 1 elements of 'norm' "):
        publisher.publish(world.weights)
    assert world.objects == stored and publisher.version == "v1"


def test_built_in_stages_do_not_pay_for_that_check(world):
    assert "round-trip" not in world.advance(world.publisher(), 2).metrics["stage"].to_pylist()


def test_top_k_sends_the_largest_changes_first_and_the_rest_later(world):
    graph = graph_named("sparse_delta", "capture=topk", "capture.share=0.25")
    world.weights = weights = {"w": torch.zeros(8)}
    publisher, (subscriber, live) = world.publisher(graph=graph), world.generator()
    publisher.publish(weights)
    weights["w"] += torch.tensor([1.0, -8, 2, 7, 3, 6, 4, 5])
    before = cloned(weights)
    for arrived in ([1, 3], [1, 3, 5, 7], [1, 3, 4, 5, 6, 7], range(8)):
        publisher.publish(weights)
        subscriber.sync()
        assert np.flatnonzero(live["w"]).tolist() == list(arrived)
    assert_same_bits(live, before)
    assert_same_bits(weights, before)
