import pytest
import torch

import refit
from refit.pipeline.geometry.tensors import DTYPES
from refit.pipeline.memory.fused import trial
from refit.pipeline.memory.fused.formats import FORMS
from refit.pipeline.memory.streams import Lane
from tests.pipeline.memory.comparison import assert_gaps_are_stored_as_by_numba, assert_same_as_numba
from tests.weights import GRAPHS, assert_same_bits, blank, cloned, model, noise, step

pytestmark = pytest.mark.gpu
BASES = [(graph, [f"diff.base={base}"]) for graph in GRAPHS[:2] for base in ("host", "device")] + [("full", [])]


@pytest.fixture(autouse=True)
def triton_never_gives_way():
    """Otherwise these tests would pass on the torch back end, and say nothing of the kernels."""
    yield
    assert not trial._failed


@pytest.mark.parametrize("form", range(len(FORMS)), ids=lambda form: "-".join(map(str, FORMS[form])))
def test_every_width_and_cast_passes_its_trial_against_torch(form):
    for own in [trial.publishing] + [trial.installing] * (FORMS[form].stored == FORMS[form].published):
        (lane := Lane(torch.device("cuda", 0), 0)).run(own, lane, form)


@pytest.mark.parametrize(("backend", "seed"), [("triton" if seed % 4 else "torch", seed) for seed in range(48)])
def test_a_random_run_gives_the_bits_digests_and_records_of_numba(tmp_path, backend, seed):
    assert_same_as_numba(seed, tmp_path, backend, "cuda", tensors=8)


@pytest.mark.parametrize("device_bytes", [1 << 17, 1 << 28])
def test_gaps_are_stored_as_by_numba(tmp_path, device_bytes):
    assert_gaps_are_stored_as_by_numba(tmp_path, "cuda", device_bytes)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_large_patch_keeps_within_device_bytes(tmp_path, backend):
    """Thousands of programs run at once here, which shows races that the interpreter cannot."""
    weights = {f"w{n}": torch.randn(4096, 2048, device="cuda").bfloat16() for n in range(8)}
    target, shared = cloned(weights), (f"uri={tmp_path}", f"device_bytes={16 << 20}")
    with (
        refit.publisher(*shared) as sender,
        refit.subscriber(target, *shared, f"install.backend={backend}") as receiver,
    ):
        for seed, share in enumerate([0, 0.01, 0.11, 0.5]):
            step(weights, share, seed)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            sender.publish(weights)
            receiver.sync()
            assert torch.cuda.max_memory_allocated() - before <= 20 << 20  # torch rounds each block up
            assert_same_bits(target, weights)


def test_staging_does_not_wait_for_an_engines_stream(tmp_path):
    weights, serving = model(device="cuda"), torch.cuda.Stream(priority=-1)  # from another pool than ours
    with refit.publisher(f"uri={tmp_path}") as sender, refit.subscriber(blank(weights), f"uri={tmp_path}") as receiver:
        for seed in range(6):  # so that torch has cached the pinned memory that each lane needs
            sender.publish(step(weights, seed=seed))
            receiver.sync()
        sender.publish(step(weights))
        with torch.cuda.stream(serving):
            torch.cuda._sleep(8_000_000_000)
        update = receiver.stage()
        assert not serving.query()
        update.install()
        assert serving.query()


@pytest.mark.parametrize(("graph", "chosen"), BASES)
@pytest.mark.parametrize(("here", "there"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_weights_cross_between_devices_exactly(tmp_path, graph, chosen, here, there):
    generator = torch.Generator().manual_seed(0)
    weights = model(device=here) | {name: noise((9, 333), dtype, generator).to(here) for name, dtype in DTYPES.items()}
    weights |= {"turned": torch.randn(70, 5000, device=here).t(), "scalar": torch.tensor(1.0, device=here)}
    target = {name: tensor.to(there) for name, tensor in blank(weights).items()}
    target["left"] = target["left"].t()
    target["norm"] = target["norm"].cpu()  # an engine may keep some tensors on the host
    overrides = (f"uri={tmp_path}", f"graph={graph}", "chunk_bytes=32768", *chosen)
    with refit.subscriber(target, f"uri={tmp_path}") as receiver:
        with refit.publisher(*overrides, "capture.nonfinite=allow") as sender:
            for seed, share in enumerate([0, 0.01, 0.01, 0.6, 0]):
                step(weights, share, seed)
                sender.publish(iter(weights.items()) if seed == 2 else weights)
                receiver.sync()
                assert_same_bits(target, weights)
        with refit.publisher(*overrides, "capture.nonfinite=allow") as restarted:
            for seed in (7, 8):
                assert (restarted.publish(step(weights, seed=seed)).base is None) == (graph == "full")
        receiver.sync()
    assert_same_bits(target, weights)


@pytest.mark.parametrize("base", ["host", "device"])
def test_stage_waits_for_other_streams_and_casts_on_the_device(tmp_path, base):
    masters, side = {"w": torch.zeros(2048, 2048, device="cuda")}, torch.cuda.Stream()
    target = {"w": torch.ones(2048, 2048, dtype=torch.bfloat16, device="cuda")}
    with (
        refit.publisher(
            f"uri={tmp_path}", "capture.dtype=bfloat16", f"diff.base={base}", "chunk_bytes=262144"
        ) as sender,
        refit.subscriber(target, f"uri={tmp_path}") as receiver,
    ):
        for number in range(1, 4):
            with torch.cuda.stream(side):
                torch.cuda._sleep(200_000_000)
                masters["w"][::7].fill_(number + 0.001)
                staged = sender.stage(masters)
                expected = {"w": masters["w"].bfloat16()}
                masters["w"].fill_(-1)
            side.synchronize()
            staged.publish()
            receiver.sync()
            assert_same_bits(target, expected)


def test_a_captured_cuda_graph_sees_the_new_weights(tmp_path):
    weights = model(device="cuda")
    target, graph = blank(weights), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = target["left"] * 2
    with refit.publisher(f"uri={tmp_path}") as sender, refit.subscriber(target, f"uri={tmp_path}") as receiver:
        for seed in range(2):
            sender.publish(step(weights, seed=seed))
            receiver.sync()
            graph.replay()
            assert torch.equal(out, weights["left"] * 2)


@pytest.mark.parametrize("share", [0.02, 0.9])
def test_a_failed_install_is_undone_on_the_device_and_drift_is_repaired(tmp_path, share):
    weights = model(device="cuda")
    target = cloned(weights)

    class Failing(refit.Engine):
        own, failures = [refit.Shard(*item) for item in target.items()], ["v2"]

        def shards(self, schema):
            return self.own

        def refresh(self, change):
            if change.version in self.failures:
                raise RuntimeError(self.failures.pop())

    with refit.publisher(f"uri={tmp_path}") as sender, refit.subscriber(Failing(), f"uri={tmp_path}") as receiver:
        sender.publish(weights)
        receiver.sync()
        sender.publish(step(weights, share))
        with pytest.raises(refit.InstallError, match="wholly at v1"):
            receiver.sync()
        assert_same_bits(target, model())
        target["right"][3, 3] += 1
        assert receiver.sync().repaired == ("right",)
    assert_same_bits(target, weights)


@pytest.mark.parametrize("base", ["host", "device"])
def test_snapshots_catching_up_going_back_and_checks_work_with_the_gpu_as_the_default_device(tmp_path, base):
    versions, uri = [model(device="cuda")], f"uri={tmp_path}"
    for seed in range(5):
        versions.append(step(cloned(versions[-1]), seed=seed))
    target, late = blank(versions[0]), blank(versions[0])
    with torch.device("cuda"), torch.inference_mode(), refit.subscriber(target, uri) as receiver:
        with refit.publisher(uri, f"diff.base={base}", "snapshot.every=3") as sender:
            for weights in versions:
                sender.publish(weights)
        for number in (1, 3, 6, 4):
            receiver.sync(f"v{number}")
            assert_same_bits(target, versions[number - 1])
        assert receiver.check("v4").matches and not receiver.check("v5").matches
        with refit.subscriber(late, uri) as joiner:
            joiner.sync()
    assert_same_bits(late, versions[-1])


def test_a_pinned_base_outlasts_a_fork(tmp_path):
    """As when a DataLoader starts its workers. A page that the fork had moved would no longer be the one pinned."""
    weights = model(device="cuda")
    target = blank(weights)
    with refit.publisher(f"uri={tmp_path}") as sender, refit.subscriber(target, f"uri={tmp_path}") as receiver:
        for seed in range(3):
            batches = iter(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))
            sender.publish(step(weights, seed=seed))
            receiver.sync()
            assert_same_bits(target, weights)
            assert len(list(batches)) == 4


def test_a_tensor_of_over_2_to_the_31_elements_is_followed_to_its_end(tmp_path):
    weights = {"w": torch.zeros(2**16 + 8, 2**15, dtype=torch.uint8, device="cuda")}
    target = cloned(weights)
    with refit.publisher(f"uri={tmp_path}") as sender, refit.subscriber(target, f"uri={tmp_path}") as receiver:
        sender.publish(weights)
        receiver.sync()
        weights["w"][[0, 2**15, -1], -1] = 7
        assert sender.publish(weights).changed_bytes == receiver.sync().changed_bytes == 3
    assert torch.equal(target["w"], weights["w"])
