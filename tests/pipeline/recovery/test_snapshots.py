import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.distributed import HashStore

import refit
from refit.stages.encode import PlanesEncode
from tests.pipeline.recovery.world import graph_named
from tests.weights import cloned, model


def test_a_snapshot_is_written_once_replay_would_cost_more_and_not_before(world):
    world.weights = {"w": torch.randn(1 << 19).bfloat16()}
    publisher = world.publisher(chunk_bytes=1 << 20)
    whole = world.advance(publisher).wire_bytes
    assert 8 * world.advance(publisher, 8).wire_bytes < whole and world.numbers("snapshots") == []
    for _ in range(2):
        publisher.publish({"w": torch.randn(1 << 19).bfloat16()})
    assert world.numbers("snapshots") == [11]


@pytest.mark.parametrize("density", [0.001, 0.01])
def test_snapshots_at_most_double_what_is_written_and_every_total_counts_them(tmp_path, density):
    def on_disk():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    weights, random = {"w": (torch.randn(200_000) / 50).bfloat16()}, np.random.default_rng(0)
    bits, reports = weights["w"].view(torch.int16).numpy(), []
    with refit.publisher({"uri": tmp_path, "workers": 0, "store.fsync": False}) as publisher:
        first, first_on_disk = publisher.publish(weights), on_disk()
        for _ in range(499):
            bits[random.integers(len(bits), size=int(density * len(bits)))] += 1
            reports.append(publisher.publish(weights))
    deltas, snapshots = (sum(getattr(report, key) for report in reports) for key in ("wire_bytes", "snapshot_bytes"))
    assert snapshots and on_disk() - first_on_disk <= 2.1 * deltas
    assert first.wire_bytes + deltas + snapshots == pytest.approx(on_disk(), rel=0.01)
    with refit.history({"uri": tmp_path}) as history:
        assert sum(history.versions()["stored_bytes"].to_pylist()) == pytest.approx(on_disk(), rel=0.01)


@pytest.mark.parametrize("restarts", [False, True])
def test_snapshots_go_by_the_size_of_the_last_one_though_the_first_version_was_tiny(world, restarts):
    world.weights = {"w": torch.zeros(1 << 15).bfloat16()}
    world.advance(publisher := world.publisher(chunk_bytes=1 << 20), share=0)
    world.weights["w"].normal_()
    world.advance(publisher, 16, share=0)
    assert world.numbers("snapshots") == [17]
    world.advance(world.publisher(chunk_bytes=1 << 20) if restarts else publisher, 20, share=0)
    assert world.numbers("snapshots") == [17]


def test_a_late_joiner_starts_from_the_latest_snapshot(world):
    world.advance(world.publisher(every=4), 11)
    assert world.numbers("snapshots") == [5, 9]
    world.faults.calls.clear()
    world.assert_rebuilds("v11")
    assert set(world.faults.keys("read_into")) == {*world.data(9, "snapshots"), *world.data(10), *world.data(11)}


@pytest.mark.parametrize("lag", [1, 3])
def test_a_generator_that_is_up_to_date_never_downloads_a_snapshot(world, lag):
    world.advance(publisher := world.publisher(every=2, keep=lag))
    subscriber, live = world.generator("v1")
    for _ in range(6):
        version = world.advance(publisher, lag).version
        world.faults.calls.clear()
        subscriber.sync()
        world.assert_holds(subscriber, live, version)
        deltas = {key for number in world.numbers("log")[-lag:] for key in world.data(number)}
        assert set(world.faults.keys("read_into")) == deltas
    assert world.numbers("snapshots")


class Gate(PlanesEncode):
    """Holds a snapshot up after its first chunk."""

    def __init__(self):
        super().__init__()
        self.reached, self.go = threading.Event(), threading.Event()

    def __call__(self, delta: refit.Delta) -> refit.Record:
        if threading.current_thread().name.startswith("refit-maintenance"):
            self.reached.set()
            self.go.wait(60)
        return super().__call__(delta)


def test_a_snapshot_is_of_its_own_version_though_the_base_moves_on_while_it_is_written(world):
    graph = refit.Graph(**{**world.graph.stages, "encode": (gate := Gate())})
    world.advance(publisher := world.publisher(every=2, graph=graph, workers=2), 3)
    assert gate.reached.wait(60)
    for share in (0.02, 1, 0.02):
        world.advance(publisher, share=share)
    assert world.numbers("snapshots") == []
    gate.go.set()
    publisher.close()
    assert world.numbers("snapshots") == [3]
    world.store.delete([*world.data(1), *world.data(2), *world.data(3)])
    world.assert_rebuilds("v3", "v6")


def test_a_snapshot_that_does_not_have_its_versions_digests_is_dropped(world, caplog):
    class Wrong(PlanesEncode):
        def __call__(self, delta: refit.Delta) -> refit.Record:
            return super().__call__(refit.Whole(delta.size, ~delta.values) if isinstance(delta, refit.Whole) else delta)

    world.advance(world.publisher())
    graph = refit.Graph(**{**world.graph.stages, "encode": Wrong()})
    world.advance(world.publisher(keep=1, every=2, graph=graph), 4)
    assert world.numbers("snapshots") == [] and "does not have that version's digests" in caplog.text
    world.assert_rebuilds("v5")


def test_a_snapshot_that_fails_fails_no_publish_and_is_tried_ever_more_rarely(world):
    publisher = world.publisher(every=50)
    world.advance(publisher, share=0)
    rule = world.faults.fail("put", "_refit/snapshots/*", times=None)
    world.advance(publisher, 90, share=0)
    assert 3 <= rule.fired <= 10
    world.faults.heal()
    world.advance(publisher, 50, share=0)
    assert world.numbers("snapshots")


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_write_snapshots_together_and_go_on_after_one_of_them_fails_in_one(world, workers):
    store, steps = HashStore(), [cloned(world.step()) for _ in range(12)]
    rule = world.faults.fail("put", "_refit/data/000000000003-[89a-f]*/00001-*")

    def train(rank):
        for some in (steps[:6], steps[6:9], steps[9:]):  # closing waits for a snapshot
            with world.publisher(keep=2, every=2, workers=workers, group=group[rank]) as publisher:
                for weights in some:
                    publisher.publish(weights)

    group = [refit.Group(store, rank, 3) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, range(3)))
    world.truth.update(v11=steps[-2], v12=steps[-1])
    assert rule.fired and world.numbers("log")[0] > 3
    world.assert_rebuilds("v11", "v12")


def test_publishers_that_each_live_for_one_version_still_write_snapshots(world):
    for _ in range(9):
        with world.publisher(every=4, workers=2) as publisher:
            world.advance(publisher)
    assert world.numbers("snapshots") == [5, 9]


def test_xor_delta_puts_whole_versions_in_the_chain_before_its_readers_limit_of_64_hops(world):
    world.weights = {"norm": model()["norm"]}
    publisher = world.publisher(graph=graph_named("xor_delta"))
    reports = [world.advance(publisher) for _ in range(130)]
    assert [report.version for report in reports if report.base is None] == ["v1", "v65", "v129"]
    assert world.numbers("snapshots") == []
