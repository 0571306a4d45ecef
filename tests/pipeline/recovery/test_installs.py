"""Drift, failed installs, late joiners and rollbacks."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file

import refit
from refit.stages.install import InPlaceInstall
from tests.pipeline.recovery.world import Engine, World, graph_named
from tests.weights import GRAPHS, assert_same_bits, blank, cloned, step


def nbytes(weights):
    return sum(tensor.nbytes for tensor in weights.values())


def test_drift_in_a_tensor_that_the_delta_does_not_touch_is_repaired_by_fetching_only_that(any_world):
    world, publisher = any_world, any_world.publisher()
    world.advance(publisher, 3)
    subscriber, live = world.generator("v3")
    step({"right": world.weights["right"]})
    publisher.publish(world.weights)
    live["left"][5, 5] += 1
    world.data_read()
    assert subscriber.sync().repaired == ("left",)
    assert_same_bits(live, world.weights)
    assert 0 < world.data_read() <= live["left"].nbytes + live["right"].nbytes < nbytes(live) / 3


@pytest.mark.parametrize("graph", GRAPHS)
def test_plus_one_and_minus_one_that_adler32_cannot_see_are_noticed_and_repaired(graph):
    weights = {"wide": torch.full((140_000,), 7, dtype=torch.uint8), "other": torch.ones(8, dtype=torch.uint8)}
    with closing(World(graph, weights)) as world:
        world.advance(publisher := world.publisher(chunk_bytes=1 << 20), share=0)
        subscriber, live = world.generator("v1")
        live["wide"][100] += 1
        live["wide"][100 + 131_042] -= 1
        world.advance(publisher, share=0)
        assert subscriber.sync().repaired == ("wide",)
        world.assert_holds(subscriber, live, "v2")


def test_a_generator_that_has_drifted_and_cannot_be_repaired_claims_no_version(any_world):
    world = any_world
    world.advance(world.publisher())
    subscriber, live = world.generator("v1")
    live["norm"][0] += 1
    world.faults.fail("read_into", times=None)
    with pytest.raises(refit.StoreError):
        subscriber.sync("v1")
    assert subscriber.version is None
    world.faults.heal()
    subscriber.sync()
    world.assert_holds(subscriber, live, "v1")


class Breaking(InPlaceInstall):
    """Once armed, its next patch fails at the third write."""

    armed, written = False, None

    def __call__(self, legs, request):
        patch = super().__call__(legs, request)
        if self.armed:
            self.armed, self.written = False, len(patch.writes)
            patch.writes.insert(2, self)
        return patch

    def apply(self):
        raise RuntimeError("out of memory")

    def undo(self):
        pass


@pytest.mark.parametrize("share", [0.02, 1])
def test_an_install_that_fails_at_the_third_of_five_tensors_leaves_the_engine_wholly_old(any_world, share):
    world = any_world
    world.weights = {f"layer{n}": torch.randn(64, 64).bfloat16() for n in range(5)}
    world.advance(publisher := world.publisher())
    graph = refit.Graph(**{**world.graph.stages, "install": (install := Breaking())})
    subscriber = world.subscriber(engine := Engine(blank(world.weights)), graph=graph)
    subscriber.sync()
    world.advance(publisher, share=share)
    install.armed = True
    with pytest.raises(refit.InstallError, match=r"v2 failed.*out of memory.*wholly at v1, and serving"):
        subscriber.sync()
    assert install.written == 5 and not engine.paused
    world.assert_holds(subscriber, engine.weights, "v1")
    subscriber.sync()
    world.assert_holds(subscriber, engine.weights, "v2")


@pytest.mark.parametrize(
    ("failing", "serving"),
    [(["pause"], True), (["refresh"], True), (["refresh"] * 2, False), (["resume"], False)],
)
def test_after_an_engines_hook_fails_it_is_old_or_out_of_service_and_the_next_sync_is_exact(
    any_world, failing, serving
):
    world = any_world
    world.advance(publisher := world.publisher())
    subscriber = world.subscriber(engine := Engine(blank(world.weights)))
    subscriber.sync()
    world.advance(publisher)
    engine.failing = list(failing)
    with pytest.raises(refit.InstallError, match="wholly at v1" if serving else "out of service"):
        subscriber.sync()
    assert (subscriber.version, engine.paused) == (("v1", False) if serving else (None, True))
    if serving:
        world.assert_holds(subscriber, engine.weights, "v1")
    subscriber.sync()
    assert not engine.paused
    world.assert_holds(subscriber, engine.weights, "v2")


def test_a_version_delivered_twice_never_undoes_itself(any_world):
    world = any_world
    world.advance(publisher := world.publisher())
    subscriber, live = world.generator("v1")
    world.advance(publisher)
    first, second = subscriber.stage(), subscriber.stage()
    first.install()
    for again in (first, second):
        with pytest.raises(refit.ConflictError):
            again.install()
    assert subscriber.sync() is None and subscriber.sync("v2") is None
    assert world.subscriber(live).sync().changed_bytes == 0
    world.assert_holds(subscriber, live, "v2")


@pytest.mark.parametrize(("graph", "mode"), [*((graph, None) for graph in GRAPHS), ("sparse_delta", "never")])
def test_a_generator_that_joins_at_v500_is_not_ready_until_that_is_proven_and_installs_once(graph, mode):
    with closing(World(graph, {"w": torch.randn(256).bfloat16()})) as world:
        world.advance(world.publisher(mode=mode), 500)
        subscriber = world.subscriber(engine := Engine(blank(world.weights)))
        world.faults.calls.clear()
        update = subscriber.stage()
        assert (update.version, subscriber.version, engine.calls) == ("v500", None, [])
        update.install()
        assert engine.calls == ["pause", "refresh", "resume"]
        world.assert_holds(subscriber, engine.weights, "v500")
        objects = len(set(world.faults.keys("read_into")))
        assert objects > 450 if mode else objects <= 65


def test_a_generator_that_holds_some_versions_weights_downloads_only_the_rest(delta_world):
    world = delta_world
    world.advance(world.publisher(), 6)
    subscriber = world.subscriber(live := cloned(world.truth["v4"]))
    world.faults.calls.clear()
    subscriber.sync()
    world.assert_holds(subscriber, live, "v6")
    assert set(world.faults.keys("read_into")) == {*world.data(5), *world.data(6)}


def test_a_generator_that_holds_the_newest_weights_downloads_none(any_world):
    any_world.advance(any_world.publisher(), 3)
    any_world.faults.calls.clear()  # the publisher reads some of its own objects back
    subscriber = any_world.subscriber(cloned(any_world.weights))
    assert subscriber.sync().version == "v3"
    assert any_world.data_read() == 0


def test_the_base_model_is_recognised_as_the_seed_without_being_told(delta_world, tmp_path):
    world = delta_world
    save_file(base := cloned(world.weights), tmp_path / "model.safetensors")
    world.advance(world.publisher(seed=tmp_path), 2)
    with pytest.raises(refit.MissingError, match="seed=DIR"):
        world.generator()[0].sync()
    subscriber = world.subscriber(base)
    subscriber.sync()
    world.assert_holds(subscriber, base, "v2")


def test_any_version_can_be_gone_back_to_and_then_forward_again(any_world):
    world = any_world
    world.advance(world.publisher(every=3), 8)
    subscriber, live = world.generator()
    for version in ("v8", "v7", "v1", "v5", "v4", "v6", "v2", "v3", None):
        subscriber.sync(version)
        world.assert_holds(subscriber, live, version or "v8")


@pytest.mark.parametrize("start", [None, "v1", "v3"])
def test_a_chain_is_one_install_across_changes_of_layout_and_format(world, start):
    for graph, chunk_bytes in [("sparse_delta", 8192), ("xor_delta", 1024), ("sparse_delta", 1 << 20)]:
        publisher = world.publisher(graph=graph_named(graph), chunk_bytes=chunk_bytes)
        world.advance(publisher)
        assert world.advance(publisher, share=0.6).base is not None
    engine = Engine(blank(world.weights) if start is None else cloned(world.truth[start]))
    subscriber = world.subscriber(engine)
    report = subscriber.sync()
    assert engine.calls == ["pause", "refresh", "resume"]
    assert start is None or report.changed_bytes < report.total_bytes
    world.assert_holds(subscriber, engine.weights, "v6")


def test_changes_that_cancel_within_a_chain_are_not_written(delta_world):
    world = delta_world
    world.advance(publisher := world.publisher())
    subscriber, live = world.generator("v1")
    world.advance(publisher)
    world.weights = cloned(world.truth["v1"])
    world.weights["left"][0, 0] += 1
    publisher.publish(world.weights)
    assert subscriber.sync().changed_bytes == 2
    assert_same_bits(live, world.weights)


def test_a_dense_step_and_a_whole_version_cost_less_than_the_model(world):
    publisher = world.publisher(chunk_bytes=1 << 20)
    whole = world.advance(publisher)
    nudged = world.advance(publisher, share=1)
    unrelated = publisher.publish({name: torch.randn(t.shape).div(50).to(t.dtype) for name, t in world.weights.items()})
    assert whole.wire_bytes < 0.75 * whole.total_bytes
    assert nudged.wire_bytes < 0.1 * whole.total_bytes
    assert unrelated.wire_bytes < 1.05 * whole.wire_bytes
