"""Engines whose loaders fuse, rearrange and dequantise, on gloo processes."""

import pytest
import torch
import torch.distributed as dist

import refit
from refit.stages.engines.loader.mirror import MirrorEngine, same_layer
from tests.stages.weights.ranks import on_ranks
from tests.stages.weights.samples import GRAPHS, bits


def checkpoint(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {f"layers.{i}.{part}.weight": torch.randn(4, 4, generator=generator) for i in range(3) for part in "ab"}


def publish(uri, *versions, graph="sparse_delta"):
    with refit.publisher(f"uri={uri}", f"graph={graph}") as publisher:
        for tensors in versions:
            publisher.publish(tensors)


class Fusing:
    """Takes its rank's rows, fuses a and b only when both come in one call, and then shuffles and doubles them."""

    def __init__(self, rank=0, ranks=1):
        self.rows = slice(4 * rank // ranks, 4 * (rank + 1) // ranks)
        self.weights, self.calls, self.failures = {}, [], 0

    def load(self, pairs):
        given = dict(pairs)
        self.calls.append(sorted(given))
        for layer in sorted({same_layer(name) for name in given}):
            if f"{layer}.a.weight" in given and f"{layer}.b.weight" in given:
                self.weights[layer] = 2 * torch.cat([given[f"{layer}.{x}.weight"][self.rows] for x in "ab"]).roll(1, 0)
            if self.failures:
                self.failures -= 1
                raise RuntimeError("out of memory")


def cold_load(tensors, *place):
    engine = Fusing(*place)
    engine.load(tensors.items())
    return bits(engine.weights)


A = checkpoint()
B = A | {name: A[name] + 1 for name in ("layers.0.b.weight", "layers.2.a.weight")}


def go_there_and_back(uri):
    for bucket_bytes in (1, 64, 128, 200, 256, None):
        engine = Fusing(dist.get_rank(), 2)
        mirror = MirrorEngine(engine.load, needs=lambda *_, rows=engine.rows: (rows,), bucket_bytes=bucket_bytes)
        with refit.subscriber(mirror, f"uri={uri}") as subscriber:
            for version, tensors in (("v1", A), ("v2", B), ("v1", A), ("v3", A)):
                engine.calls.clear()
                subscriber.sync(version)
                assert bits(engine.weights) == cold_load(tensors, dist.get_rank(), 2)
                if version == "v2":
                    layers = [[f"layers.{i}.a.weight", f"layers.{i}.b.weight"] for i in (0, 2)]
                    assert engine.calls == ([layers[0] + layers[1]] if bucket_bytes in (256, None) else layers)
    return bits(engine.weights)


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_then_b_then_a_each_equal_a_cold_load_at_every_bucket_size(graph, tmp_path):
    publish(tmp_path, A, B, A, graph=graph)
    assert on_ranks(2, go_there_and_back, tmp_path) == [cold_load(A, rank, 2) for rank in range(2)]


def fail_on_one_rank(uri):
    engine = Fusing(dist.get_rank(), 2)
    with refit.subscriber(MirrorEngine(engine.load), f"uri={uri}") as subscriber:
        subscriber.sync("v1")
        engine.failures = dist.get_rank()
        with pytest.raises(refit.RefitError, match="out of memory"):
            subscriber.sync("v2")
        undone = subscriber.version, bits(engine.weights)
        subscriber.sync()
        return undone, (subscriber.version, bits(engine.weights))


def test_when_one_ranks_loader_fails_every_rank_goes_back(tmp_path):
    publish(tmp_path, A, B)
    expected = [(("v1", cold_load(A, rank, 2)), ("v2", cold_load(B, rank, 2))) for rank in range(2)]
    assert on_ranks(2, fail_on_one_rank, tmp_path) == expected


@pytest.mark.parametrize("initial", [None, checkpoint(1)])
def test_a_failed_first_install_is_undone_only_from_the_initial_checkpoint(initial, tmp_path):
    publish(tmp_path, A)
    engine = Fusing()
    engine.load(checkpoint(1).items())
    engine.failures = 1
    with refit.subscriber(MirrorEngine(engine.load, initial=initial), f"uri={tmp_path}") as subscriber:
        with pytest.raises(refit.RefitError) as caught:
            subscriber.sync()
        assert ("out of service" in str(caught.value)) == (initial is None)
        assert (bits(engine.weights) == cold_load(checkpoint(1))) == (initial is not None)
        assert all(weight.any() for weight in engine.weights.values())  # the mirror's zeros were not loaded
        subscriber.sync()
    assert bits(engine.weights) == cold_load(A)


def test_the_first_install_loads_all_that_the_rank_needs_even_zeros(tmp_path):
    zeros = {name: torch.zeros(4, 4) for name in A} | {"layers.0.a.weight": torch.ones(4, 4)}
    publish(tmp_path, zeros)
    engine = Fusing()
    with refit.subscriber(
        MirrorEngine(engine.load, needs=lambda name, _: ".2." not in name), f"uri={tmp_path}"
    ) as subscriber:
        subscriber.sync()
    assert engine.calls == [[name for name in sorted(A) if ".2." not in name]]


VALUES = torch.arange(16.0).view(4, 4).to(torch.float8_e4m3fn)


def dequantise(uri):
    served = []

    def load(pairs):
        given = dict(pairs)
        served.append((given["up_proj.weight"].float() * given["up_proj.weight_scale_inv"]).sum().item())

    with (
        refit.subscriber(MirrorEngine(load), f"uri={uri}/bare") as subscriber,
        pytest.raises(refit.RefitError, match=r"without their scales: 'up_proj\.weight'"),
    ):
        subscriber.sync()
    plain = {"up_proj.weight": torch.zeros_like(VALUES), "up_proj.weight_scale_inv": torch.ones(1, 1)}
    with (
        refit.subscriber(plain, f"uri={uri}/bare") as subscriber,
        pytest.raises(refit.RefitError, match="weight_scale_inv"),
    ):
        subscriber.sync()
    assert not plain["up_proj.weight"].float().any()
    with refit.subscriber(MirrorEngine(load), f"uri={uri}/scaled") as subscriber:
        subscriber.sync("v1")
        subscriber.sync("v2")
    return served


@pytest.mark.parametrize("graph", GRAPHS)
def test_fp8_without_scales_is_refused_and_a_new_scale_alone_is_installed(graph, tmp_path):
    publish(tmp_path / "bare", {"up_proj.weight": VALUES}, graph=graph)
    scaled = [{"up_proj.weight": VALUES, "up_proj.weight_scale_inv": torch.full((1, 1), x)} for x in (1.0, 0.5)]
    publish(tmp_path / "scaled", *scaled, graph=graph)
    assert on_ranks(2, dequantise, tmp_path) == [[120, 60]] * 2


def test_the_scale_of_the_activations_does_not_pass_for_the_weights_own(tmp_path):
    publish(tmp_path, {"up_proj.weight": VALUES, "up_proj.input_scale": torch.ones(1)})
    with (
        refit.subscriber(MirrorEngine(pytest.fail), f"uri={tmp_path}") as subscriber,
        pytest.raises(refit.WeightsError, match="without their scales"),
    ):
        subscriber.sync()


def test_only_lost_weights_are_all_loaded_again_and_a_loader_may_write_to_its_input(tmp_path):
    publish(tmp_path, A, B)
    served = {}

    def load(pairs):
        served.update((name, tensor.clone()) for name, tensor in pairs)
        pairs[0][1].zero_()

    with refit.subscriber(mirror := MirrorEngine(load), f"uri={tmp_path}") as subscriber:
        subscriber.sync("v1")
        served.clear()  # as in sleep
        assert subscriber.sync("v2").repaired == () and subscriber.sync("v2") is None and len(served) < len(B)
        mirror.mark_weights_lost()
        assert set(subscriber.sync("v2").repaired) == set(B) and subscriber.sync("v2") is None
    assert bits(served) == bits(B)
