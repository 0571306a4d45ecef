"""Sharded trainers to sharded generators, on gloo processes."""

import time
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh
from torch.distributed.tensor import Shard as Cut
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import refit
from refit.pipeline.geometry.tensors import Shard
from refit.pipeline.stage import Engine
from refit.stages.capture import Capture, Fp8Capture, QuantizedCapture
from tests.faults import Faults
from tests.stages.capture.test_quantized import SCHEMES, by_the_library
from tests.stages.weights.ranks import Job, on_ranks, store_bytes
from tests.stages.weights.samples import GRAPHS, TOKENS, assemble, bits, drain, logits, step, tiny, where
from tests.stages.weights.test_boxes import shard_model

JOINED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]
WIDE = {"hidden_size": 64, "intermediate_size": 256, "head_dim": 16}


def gathered(model):
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.state_dict().items()}


def rows(tensors):
    """This rank's rows of each tensor."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {name: distribute_tensor(t.clone(), mesh, [Cut(0)], src_data_rank=None) for name, t in tensors.items()}


def versions(count, shapes):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}
    for number in range(count):
        step(tensors, number)
        yield {name: tensor.clone() for name, tensor in tensors.items()}


def read(uri, like, version=None):
    target = {name: torch.zeros_like(tensor) for name, tensor in like.items()}
    with refit.subscriber(target, f"uri={uri}", group=refit.ALONE) as subscriber:
        subscriber.sync(version)
        return subscriber.version, bits(target)


def train(uri, graph):
    model = shard_model(tiny(**WIDE).train())
    optimizer, trained, traffic = torch.optim.AdamW(model.parameters(), lr=1e-5), [], []
    with refit.publisher(f"uri={uri}", f"graph={graph}", "capture.dtype=bfloat16") as publisher:
        for _ in range(3):
            model(TOKENS + dist.get_rank(), labels=TOKENS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            before = store_bytes()
            with torch.profiler.profile(
                experimental_config=torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
            ) as profile:
                report = publisher.publish(model)
            collectives = [event.name for event in profile.events() if event.name.startswith(("gloo:", "c10d::"))]
            traffic.append((collectives, (store_bytes() - before) / report.total_bytes))
            trained.append(bits({name: tensor.bfloat16() for name, tensor in gathered(model).items()}))
    return trained, traffic


def serve_in_parallel(uri):
    model, mesh = tiny(seed=1, dtype=torch.bfloat16, **WIDE), init_device_mesh("cpu", (2,))
    plan = {f"*.{x}_proj": ColwiseParallel() for x in ("q", "k", "v", "gate", "up")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan | {"*.o_proj": RowwiseParallel(), "*.down_proj": RowwiseParallel()})
    assert model.model.layers[0].mlp.down_proj.weight.to_local().shape == (64, 128)
    served = []
    with refit.subscriber(model, f"uri={uri}") as subscriber:
        for version in ("v1", "v2", "v3"):
            subscriber.sync(version)
            served.append(bits(gathered(model)))
    return served, logits(model)


@pytest.mark.parametrize("graph", GRAPHS)
def test_fsdp_on_three_ranks_reaches_two_tensor_parallel_ranks_and_an_unsharded_reader(graph, tmp_path):
    with Job(2, serve_in_parallel, tmp_path) as generator:
        trainers = on_ranks(3, train, tmp_path, graph)
        generators = generator.result()
    trained, reader = trainers[0][0], tiny(seed=2, dtype=torch.bfloat16, **WIDE)
    with refit.subscriber(reader, f"uri={tmp_path}") as subscriber:
        subscriber.sync()
    assert trained[0] != trained[1] != trained[2] == bits(reader)
    for served, outputs in generators:
        assert served == trained
        torch.testing.assert_close(outputs, logits(reader), atol=0.2, rtol=0.05)
    # The formats of whole tensors do gather, which shows that a collective would be seen.
    assert any(collectives for _, traffic in trainers for collectives, _ in traffic) == (graph != "sparse_delta")
    assert all(share < 0.2 for _, traffic in trainers for _, share in traffic)


def serve_fully_sharded(uri):
    model, outputs = shard_model(tiny(seed=2)), []
    with refit.subscriber(model, f"uri={uri}") as subscriber:
        for version in ("v1", "v2"):
            logits(model)  # leaves a gathered copy of the root's parameters
            subscriber.sync(version)
            outputs.append(logits(model))
    # The expected logits are computed here too, since their last bits depend on the number of threads.
    return torch.stack(outputs), torch.stack([logits(tiny(seed=seed)) for seed in (0, 1)])


def test_a_fully_sharded_generator_does_not_serve_its_old_gathered_copy(tmp_path):
    with refit.publisher(f"uri={tmp_path}") as publisher:
        for seed in (0, 1):
            publisher.publish(tiny(seed=seed))
    for outputs, expected in on_ranks(2, serve_fully_sharded, tmp_path):
        assert torch.equal(outputs, expected)


UNEVEN = {"seven": (7, 3), "two": (2, 5), "alone": (3, 3)}


def publish_uneven(uri, graph):
    with refit.publisher(f"uri={uri}", f"graph={graph}") as publisher:
        for tensors in versions(2, UNEVEN):
            alone = {"alone": tensors.pop("alone")}
            publisher.publish(rows(tensors) | (alone if dist.get_rank() == 1 else {}))


@pytest.mark.parametrize("graph", GRAPHS)
def test_uneven_and_empty_shards_and_a_tensor_on_one_rank_are_exact(graph, tmp_path):
    on_ranks(3, publish_uneven, tmp_path, graph)
    for number, tensors in enumerate(versions(2, UNEVEN), 1):
        assert read(tmp_path, tensors, f"v{number}") == (f"v{number}", bits(tensors))


def publish_bad_boxes(uri, graph):
    rank, messages = dist.get_rank(), []
    gap, overlap = [(0, 3), (3, 5), (6, 7)], [(0, 3), (2, 5), (5, 7)]
    for number, (start, stop) in enumerate([gap[rank], overlap[rank], (0, 7)]):
        with (
            refit.publisher(f"uri={uri}/{number}", f"graph={graph}") as publisher,
            pytest.raises(refit.RefitError) as caught,
        ):
            publisher.publish([Shard("seven", torch.full((stop - start, 3), float(rank)), (7, 3), (start, 0))])
        messages.append(str(caught.value))
    return messages


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_gap_an_overlap_and_replicas_that_differ_are_errors_on_every_rank(graph, tmp_path):
    assert all("seven" in message for rank in on_ranks(3, publish_bad_boxes, tmp_path, graph) for message in rank)
    assert [read(tmp_path / str(number), {"seven": torch.ones(7, 3)})[0] for number in range(3)] == [None] * 3


LARGE = {f"layer{i}": (96, 512) for i in range(6)}


def publish_through_faults(uri, graph):
    rank, history = dist.get_rank(), list(versions(4, LARGE))
    with Faults(uri) as faults, refit.publisher(f"uri={uri}", f"graph={graph}", *faults.overrides) as publisher:
        publisher.publish(rows(history[0]))
        seen = []
        if rank == 2:  # slow, and looks at what a reader sees while it is
            faults.on("put", "*", lambda _: (time.sleep(0.3), seen.append(read(uri, history[0])[0])))
        publisher.publish(rows(history[1]))
        assert seen == (["v1"] if rank == 2 else [])
        for number, failing, keys in ((2, 1, "*"), (3, 0, "_refit/log/*")):
            if rank == failing:
                faults.fail("put", keys, times=None)
            staged = publisher.stage(rows(history[number]))
            with pytest.raises(refit.RefitError, match="injected fault"):
                staged.publish()
            assert read(uri, history[0]) == (f"v{number}", bits(history[number - 1]))
            dist.barrier()
            faults.heal()
            assert staged.publish().version == f"v{number + 1}"


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_slow_rank_delays_a_version_and_a_failing_one_stops_it_on_every_rank(graph, tmp_path):
    on_ranks(3, publish_through_faults, tmp_path, graph)
    *_, last = versions(4, LARGE)
    assert read(tmp_path, last) == ("v4", bits(last))


def publish_rows(uri, graph, first, last):
    with refit.publisher(f"uri={uri}", f"graph={graph}") as publisher:
        return [publisher.publish(rows(tensors)) for tensors in list(versions(last, LARGE))[first - 1 :]]


def follow_rows(uri, count):
    history = list(versions(count, LARGE))
    live, sizes = rows({name: torch.zeros_like(t) for name, t in history[0].items()}), []
    with Faults(uri) as faults, refit.subscriber(live, f"uri={uri}", *faults.overrides) as subscriber:
        for number, tensors in enumerate(history, 1):
            faults.calls.clear()
            subscriber.sync(f"v{number}")
            sizes.append(faults.bytes_read)
            assert bits({name: tensor.full_tensor() for name, tensor in live.items()}) == bits(tensors)
    return sizes


@pytest.mark.parametrize("graph", GRAPHS)
def test_generators_carry_on_when_the_trainer_restarts_on_other_numbers_of_ranks(graph, tmp_path):
    with Job(2, follow_rows, tmp_path, 5) as generator:
        on_ranks(3, publish_rows, tmp_path, graph, 1, 2)
        restarted, _ = on_ranks(2, publish_rows, tmp_path, graph, 3, 4)
        (alone,) = on_ranks(1, publish_rows, tmp_path, graph, 5, 5)
        generator.result()
    assert [report.version for report in restarted + alone] == ["v3", "v4", "v5"]
    if graph != "full":
        assert all(report.wire_bytes < report.total_bytes / 2 for report in restarted + alone)


def test_a_rank_fetches_only_its_own_parts(tmp_path):
    reports, *_ = on_ranks(4, publish_rows, tmp_path, "sparse_delta", 1, 2)
    for sizes in on_ranks(2, follow_rows, tmp_path, 2):
        assert all(0.4 < size / report.wire_bytes < 0.6 for size, report in zip(sizes, reports, strict=True))


def publish_replicas(uri):
    model = torch.nn.parallel.DistributedDataParallel(tiny(**WIDE))
    with Faults(uri) as faults, refit.publisher(f"uri={uri}", *faults.overrides) as publisher:
        publisher.publish(model)
        step(model)
        faults.calls.clear()
        report = publisher.publish(model)
    return sum(call.size for call in faults.calls if call.method == "put") / report.wire_bytes, bits(model.module)


def test_data_parallel_replicas_share_the_work(tmp_path):
    shares, trained = zip(*on_ranks(3, publish_replicas, tmp_path), strict=True)
    assert all(0.2 < share < 0.5 for share in shares)
    assert sum(shares) < 1.05
    assert read(tmp_path, tiny(**WIDE).state_dict()) == ("v2", trained[0])


class Columns(Engine):
    """Half of each tensor's columns, with a hook that fails on demand."""

    def __init__(self, rank):
        self.held = [Shard(name, torch.zeros(96, 256).bfloat16(), (96, 512), (0, 256 * rank)) for name in LARGE]
        self.failing, self.paused = None, False

    def shards(self, schema):
        return self.held

    def _maybe_fail(self, hook):
        if self.failing == hook:
            self.failing = None
            raise RuntimeError(f"{hook} broke")

    def pause(self):
        self._maybe_fail("pause")
        self.paused = True

    def refresh(self, change):
        self._maybe_fail("refresh")

    def resume(self):
        self.paused = False

    def holds(self, tensors):
        return all(torch.equal(shard.tensor, tensors[shard.name][where(shard)]) for shard in self.held)


def install_with_one_rank_failing(uri):
    engine, (old, new) = Columns(dist.get_rank()), versions(2, LARGE)
    with Faults(uri) as faults, refit.subscriber(engine, f"uri={uri}", *faults.overrides) as subscriber:
        for failing, fault in [(rank, fault) for rank in (0, 1) for fault in ("read_into", "pause", "refresh")]:
            subscriber.sync("v1")
            if dist.get_rank() == failing:
                engine.failing = fault
                faults.fail(fault, times=None)
            with pytest.raises((refit.RefitError, RuntimeError), match=fault):
                subscriber.sync("v2")
            assert (subscriber.version, engine.holds(old), engine.paused) == ("v1", True, False)
            faults.heal()
            subscriber.sync("v2")
            assert (subscriber.version, engine.holds(new), engine.paused) == ("v2", True, False)


@pytest.mark.parametrize("graph", GRAPHS)
def test_all_ranks_of_an_engine_move_or_none(graph, tmp_path):
    with refit.publisher(f"uri={tmp_path}", f"graph={graph}") as publisher:
        for tensors in versions(2, LARGE):
            publisher.publish(tensors)
    on_ranks(2, install_with_one_rank_failing, tmp_path)


def publish_fp8(uri):
    model = shard_model(tiny())
    with refit.publisher(f"uri={uri}", "capture=fp8", "capture.block=[8,8]") as publisher:
        publisher.publish(model)
        with pytest.raises(refit.RefitError, match="NoneType"):
            publisher.publish(None if dist.get_rank() == 1 else model)
        for parameter in model.parameters():
            parameter.detach().to_local()[:1] *= 3
        publisher.publish(model)
    return gathered(model)


def test_fp8_blocks_that_lie_on_several_ranks_get_the_unsharded_scales(tmp_path):
    trained, *_ = on_ranks(3, publish_fp8, tmp_path)
    expected = assemble(drain(Fp8Capture(block=(8, 8))(trained)))
    assert read(tmp_path, expected) == ("v2", bits(expected))


def publish_before_the_first_forward(folder):
    loaded = AutoModelForCausalLM.from_pretrained(folder / "base", distributed_config=DistributedConfig(fsdp_size=2))
    resumed = shard_model(tiny(seed=1))
    for name, new in tiny().named_parameters():  # as a loader does that gives each module new parameters
        path, _, leaf = name.rpartition(".")
        old = resumed.get_parameter(name)
        new = distribute_tensor(new.detach(), old.device_mesh, old.placements)
        setattr(resumed.get_submodule(path), leaf, torch.nn.Parameter(new))
    for name, model in (("loaded", loaded), ("resumed", resumed)):
        with refit.publisher(f"uri={folder / name}") as publisher:
            publisher.publish(model)
        torch.testing.assert_close(logits(model), logits(tiny()))


def test_fsdp2_publishes_what_it_will_compute_with_before_its_first_forward_pass(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    on_ranks(2, publish_before_the_first_forward, tmp_path)
    for name in ("loaded", "resumed"):
        assert read(tmp_path / name, tiny().state_dict()) == ("v1", bits(tiny()))


def quantisable(kind):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "moe_intermediate_size": 128}
    return tiny(kind, **sizes, num_hidden_layers=1, num_experts=4)


def publish_quantised(folder):
    for kind in ("qwen3", "qwen3_moe"):
        model = shard_model(quantisable(kind))
        for scheme in SCHEMES:
            settings = "capture=quantized", f"capture.scheme={scheme}", "capture.dtype=bfloat16"
            with refit.publisher(f"uri={folder / kind / scheme}", *settings) as publisher:
                publisher.publish(model)


def test_each_format_has_the_librarys_bits_from_fsdp2_and_from_one_rank(tmp_path):
    on_ranks(3, publish_quantised, tmp_path)
    for kind, scheme in product(("qwen3", "qwen3_moe"), SCHEMES):
        dense = assemble(drain(Capture("bfloat16")(model := quantisable(kind))))
        expected = {name: tensor for name, tensor in dense.items() if not name.endswith("_proj.weight")}
        for name in dense.keys() - expected.keys():
            joined = [
                dense[name.replace(one, other)] for group in JOINED for one in group for other in group if one in name
            ]
            expected |= by_the_library(name, dense[name], scheme, torch.cat(joined) if joined else None)
        assert read(tmp_path / kind / scheme, expected) == ("v1", bits(expected))
        assert bits(assemble(drain(QuantizedCapture("bfloat16", scheme=scheme)(model)))) == bits(expected)
