"""The Triton back end under the interpreter. tests/peers/devices has more seeds, full sizes and the compiler."""

import threading
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import refit
from refit.pipeline.geometry.tensors import COL, COLS, OFFSET, ROW, STRIDE, Schema
from refit.pipeline.memory import chunk as deltas
from refit.pipeline.memory import streams
from refit.pipeline.memory.chunker import Scanner
from refit.pipeline.memory.fused import memory as fused_memory
from refit.pipeline.memory.fused import table, trial, walks
from refit.pipeline.memory.fused.memory import TritonMemory
from refit.pipeline.memory.fused.scanner import TritonScanner
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.runtime.threads import ThreadPools
from refit.stages.encode import PlanesEncode
from tests.pipeline.memory.comparison import assert_gaps_are_stored_as_by_numba, assert_same_as_numba
from tests.pipeline.memory.counting import in_numpy, step_costs
from tests.pipeline.memory.simulated import SimulatedDevice
from tests.weights import assert_same_bits, cloned, step

TRITON = ("diff.backend=triton", "install.backend=triton")


def weights_of(count, *shape):
    generator = torch.Generator().manual_seed(0)
    return {f"w{n}": torch.randn(shape, generator=generator).bfloat16() for n in range(count)}


@contextmanager
def both(folder, weights, *overrides):
    """A publisher and a subscriber at v1, and the subscriber's tensors."""
    target, given = cloned(weights), (f"uri={folder}", "snapshot.mode=never", *overrides)
    with refit.publisher(*given) as sender, refit.subscriber(target, *given) as receiver:
        sender.publish(weights)
        receiver.sync()
        yield sender, receiver, target


@pytest.mark.parametrize(("backend", "seed"), [("triton", 1), ("torch", 2)])
def test_a_random_run_gives_the_bits_digests_and_records_of_numba(device, untried, tmp_path, backend, seed):
    assert_same_as_numba(seed, tmp_path, backend, tensors=3)


def test_gaps_are_stored_as_by_numba_though_their_chunk_takes_several_arenas(device, untried, tmp_path):
    assert_gaps_are_stored_as_by_numba(tmp_path, device_bytes=1 << 17)


@pytest.mark.parametrize("base", ["host", "device"])
def test_the_host_makes_no_planes_and_joins_them_only_for_its_own_base(
    interpreted, untried, monkeypatch, tmp_path, base
):
    SimulatedDevice(monkeypatch, in_numpy)
    with both(tmp_path, weights := weights_of(4, 64, 512), *TRITON, f"diff.base={base}") as (sender, receiver, target):
        joins, join = [], deltas._join
        monkeypatch.setattr(deltas, "_join", lambda *arguments: joins.append(join(*arguments)))
        monkeypatch.setattr(deltas, "_split", None)
        sender.publish_async(step(weights)).result(20)
        assert len(joins) == (base == "host")
        receiver.sync()
    assert len(joins) == (base == "host")
    assert_same_bits(target, weights)


def held_boxes(*boxes):
    """Memory that holds these boxes of a matrix of zeros, and its spans in a chunk that is the whole matrix."""
    shards = [refit.Shard("w", torch.zeros(size, dtype=torch.int16), (40, 100), offset) for offset, size in boxes]
    memory = TritonMemory(Schema(("w",), ("I16",), ((40, 100),)), shards, [torch.device("cpu")])
    spans = memory.whole_spans()
    spans[:, OFFSET], spans[:, STRIDE] = 100 * spans[:, ROW] + spans[:, COL], 100
    return memory, spans


@pytest.mark.parametrize(
    ("boxes", "device_bytes"),
    [
        ([((0, 30), (40, 20))], 1 << 20),
        ([((20, 0), (20, 100))] * 2, 1 << 20),
        ([((0, 0), (40, 50)), ((0, 50), (40, 50))], 1 << 20),
        ([((0, 0), (40, 50)), ((0, 50), (40, 50))], 1 << 14),
    ],
    ids=["some columns", "half of it twice", "interleaved", "interleaved, in small arenas"],
)
def test_a_rank_stages_and_writes_only_the_changes_that_it_holds(device, boxes, device_bytes):
    (memory, spans), spool, whole = held_boxes(*boxes), Spool(1 << 20), np.zeros((40, 100), np.uint16)
    positions = np.arange(0, whole.size, 3, dtype=np.uint32)
    (delta := refit.Delta(whole.size, positions.astype(np.uint16) + 1, positions, refit.Op.XOR)).apply(whole.ravel())
    memory.device_bytes, resolved = device_bytes, memory.resolve(spans, delta, spool)
    writes, changes = memory.finish([resolved], spool, ThreadPools(0, 0))
    (staged,) = resolved.picked.values()
    assert staged.delta.count <= spans[:, COLS].sum() * 40 / 3 + 1
    for write in writes:
        write.apply()
    expected = [whole[row : row + rows, col : col + cols] for (row, col), (rows, cols) in boxes]
    assert all(map(np.array_equal, memory.tensors, expected)) and np.array_equal(changes, memory.digest(spans))
    assert resolved.changed_bytes == 2 * sum(map(np.count_nonzero, expected))


def test_a_write_whose_wait_is_interrupted_twice_is_undone_though_its_arena_is_shared(device, monkeypatch):
    (memory, spans), spool = held_boxes(((0, 0), (40, 100))), Spool(1 << 20)
    positions = np.arange(4000, dtype=np.uint32)
    memory.device_bytes, delta = 1 << 14, refit.Delta(4000, positions.astype(np.uint16) + 1, positions, refit.Op.XOR)
    writes, _ = memory.finish([memory.resolve(spans, delta, spool)], spool, ThreadPools(0, 0))
    done, interrupted = writes[-1 - streams.LANES], writes[-1]
    assert done.write._arena is interrupted.write._arena
    done.apply()
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(streams.Lane, "wait", Mock(side_effect=KeyboardInterrupt))
        interrupted.apply()
    done.undo()
    assert memory.tensors[0].view(-1)[-1] == 4000  # the queued write ran with its own table
    interrupted.undo()
    assert not memory.tensors[0].any()


def test_a_sparse_step_after_a_dense_one_fetches_and_spools_little(interpreted, untried, monkeypatch, tmp_path):
    device, weights = SimulatedDevice(monkeypatch, in_numpy), weights_of(4, 256, 512)
    with both(tmp_path, weights, *TRITON) as (sender, _, _):
        sender.publish(step(weights, 1))
        charges, fits = [], Spool._fits
        monkeypatch.setattr(Spool, "_fits", lambda spool, nbytes: charges.append(nbytes) or fits(spool, nbytes))
        with device.counting() as costs:
            report = sender.publish(step(weights, 0.001))
    assert costs.fetched_bytes < report.total_bytes / 10 and sum(charges) < 6 * report.changed_bytes


@pytest.mark.parametrize("positions", [[3, 3], [7, 3], [5, 4000]])
def test_a_decoders_position_that_is_repeated_or_outside_its_chunk_is_refused(positions):
    memory, spans = held_boxes(((0, 0), (40, 100)))
    with pytest.raises(refit.IntegrityError, match="outside its chunk, or out of order"):
        memory.resolve(spans, refit.Delta(4000, np.ones(2, np.uint16), np.uint32(positions)), Spool(1 << 20))


@pytest.mark.parametrize("base", ["host", "device"])
def test_a_weight_that_becomes_infinite_is_refused_by_name(device, untried, tmp_path, base):
    with both(tmp_path, weights := weights_of(2, 8, 64), *TRITON, f"diff.base={base}") as (sender, _, _):
        step(weights)["w1"][3, 5] = torch.inf
        with pytest.raises(refit.WeightsError, match="1 elements of 'w1' have become NaN or infinite"):
            sender.publish(weights)


@pytest.mark.parametrize("base", ["host", "device"])
def test_a_step_costs_the_same_few_calls_however_many_tensors_hold_its_bytes(
    interpreted, untried, monkeypatch, tmp_path, base
):
    device, found = SimulatedDevice(monkeypatch, in_numpy), []
    for count in (4, 256):
        weights = weights_of(count, 4096 // count, 512)
        trainer, generator = step_costs(device, weights, tmp_path / str(count), publishing=[f"diff.base={base}"])
        found.append([(side.launches, side.torch_calls, side.waits) for side in (trainer, generator)])
        total = 4 << 20
        assert trainer.sent_bytes < (1.02 if base == "host" else 0.05) * total
        assert trainer.fetched_bytes < 0.07 * total
        assert generator.sent_bytes < 0.05 * total and generator.fetched_bytes < 0.002 * total
    assert found[0] == found[1]
    assert sum(launches + calls for launches, calls, _ in found[0]) <= 200
    assert sum(waits for _, _, waits in found[0]) <= 10


@pytest.mark.parametrize("share", [0.01, 0.11])
def test_catching_up_and_going_back_read_no_chunk_back(interpreted, untried, monkeypatch, tmp_path, share):
    device, versions = SimulatedDevice(monkeypatch, in_numpy), [weights_of(4, 256, 512)]
    with both(tmp_path, versions[0], *TRITON) as (sender, receiver, target):
        for seed in range(5):
            versions.append(step(cloned(versions[-1]), share, seed))
            sender.publish(versions[-1])
        for number in (3, 6, 4):
            with device.counting() as costs:
                receiver.sync(f"v{number}")
            assert 0 < costs.fetched_bytes < 0.002 * sum(tensor.nbytes for tensor in target.values())
            assert_same_bits(target, versions[number - 1])


def test_a_generator_waits_for_the_whole_device_only_in_the_pause(device, untried, tmp_path):
    with both(tmp_path, weights := weights_of(1, 8, 512), *TRITON) as (sender, receiver, _):
        sender.publish(step(weights))
        with device.counting() as serving:
            update = receiver.stage()
        with device.counting() as paused:
            update.install()
    assert serving.launches and not serving.device_wide_waits
    assert paused.device_wide_waits and paused.sent_bytes <= 16


@pytest.mark.parametrize("base", ["host", "device"])
@pytest.mark.parametrize(("budget", "free"), [(1 << 16, None), (1 << 28, 40_000)])
def test_a_version_keeps_within_device_bytes_or_what_is_free(
    interpreted, untried, monkeypatch, tmp_path, base, budget, free
):
    device = SimulatedDevice(monkeypatch, in_numpy)
    device.free_bytes = free or device.free_bytes
    weights = weights_of(2, 256, 512)
    with both(tmp_path, weights, *TRITON, f"device_bytes={budget}", f"diff.base={base}") as (sender, receiver, target):
        for tensor in weights.values():
            tensor.view(torch.int16).view(-1)[::9] += 1  # as staged changes, over 200,000 bytes
        with device.counting() as costs:
            sender.publish(weights)
            receiver.sync()
        assert_same_bits(target, weights)
    assert 0 < costs.peak_bytes <= (free or budget)
    assert device.held_bytes == 0


def test_past_device_bytes_most_of_it_stays_in_use_and_each_side_spools_a_change_once(
    interpreted, untried, monkeypatch, tmp_path
):
    device, budget, weights = SimulatedDevice(monkeypatch, in_numpy), 8 << 20, weights_of(12, 1024, 1024)
    monkeypatch.setattr(fused_memory, "_LEAST_ARENA_BYTES", 1)
    with both(tmp_path, weights, *TRITON, f"device_bytes={budget}", "chunk_bytes=524288") as (sender, receiver, target):
        for tensor in weights.values():
            tensor.view(torch.int16).view(-1)[::10] += 1
        charges, fits = [], Spool._fits
        monkeypatch.setattr(Spool, "_fits", lambda spool, nbytes: charges.append(nbytes) or fits(spool, nbytes))
        changes = sender.publish(weights).changed_bytes // 2
        assert sum(charges) < 11 * changes  # the new value, the difference and the gap
        charges.clear()
        update = receiver.stage()
        assert sum(charges) < 7 * changes  # a gap and a value; and the old value, if it waits on the host
        with device.counting() as paused:
            update.install()
        assert_same_bits(target, weights)
    assert 0 < paused.sent_bytes < 8 * changes - 0.75 * budget and paused.peak_bytes <= budget


@pytest.mark.parametrize("error", [0, 2])
def test_a_host_base_is_pinned_for_as_long_as_it_is_scanned_or_else_a_warning_says_so(monkeypatch, caplog, error):
    calls, base = [], torch.zeros(4096, dtype=torch.uint8)
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, nbytes, _: calls.append((address, nbytes)) or error,
        cudaHostUnregister=calls.append,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch, "zeros", lambda *_, device: torch.ones(1))
    monkeypatch.setattr(streams, "_stream", lambda *_: None)
    scanner = TritonScanner(Scanner(SimpleNamespace(grid=None, device=None)), torch.device("cuda", 0), 1 << 20, None)
    scanner.pin(base)
    assert calls == [(base.data_ptr(), 4096)] and ("could not be pinned" in caplog.text) == bool(error)
    del scanner
    assert calls[1:] == ([] if error else [base.data_ptr()])


def test_with_no_device_memory_at_all_nothing_is_written_and_a_later_sync_succeeds(device, untried, tmp_path):
    with both(tmp_path, weights := weights_of(1, 8, 512), *TRITON) as (sender, receiver, target):
        before = cloned(target)
        sender.publish(step(weights))
        device.free_bytes = 0
        with pytest.raises(refit.RefitError, match="has no memory left"):
            receiver.sync()
        assert_same_bits(target, before)
        device.free_bytes = 1 << 20
        receiver.sync()
        assert_same_bits(target, weights)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("budget", [1 << 15, 1 << 28])
def test_an_element_that_moved_after_staging_refuses_the_install(device, untried, tmp_path, backend, budget):
    overrides = (f"install.backend={backend}", f"device_bytes={budget}")
    with both(tmp_path, weights := weights_of(1, 24, 512), *overrides) as (sender, receiver, target):
        weights["w0"].view(torch.int16)[:, ::10] += 1
        sender.publish(weights)
        update = receiver.stage()
        target["w0"].view(torch.int16)[20, 10] += 5
        before = cloned(target)
        with pytest.raises(refit.ConflictError, match="changed between stage and install"):
            update.install()
        assert_same_bits(target, before)


def test_kernels_that_pass_their_trial_are_used(device, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(trial, "_passed", passed := set())
    with both(tmp_path, weights := weights_of(1, 8, 64), *TRITON) as (sender, receiver, _), device.counting() as costs:
        sender.publish(step(weights))
        receiver.sync()
    assert len(passed) == 2 and costs.launches == 7 and not caplog.records


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_kernels_that_fail_their_trial_give_way_to_torch_with_one_warning(
    interpreted, monkeypatch, tmp_path, caplog, fault
):
    def broken(*_):
        raise RuntimeError("PTX JIT compilation failed")

    real = walks.visit
    monkeypatch.setattr(walks, "visit", broken if fault == "raises" else lambda *given: real(*given) + 1)
    monkeypatch.setattr(trial, "_passed", set())
    monkeypatch.setattr(trial, "_failed", set())
    monkeypatch.setattr(TritonMemory, "__init__", None)
    with both(tmp_path, weights := weights_of(2, 8, 64), *TRITON, "diff.base=device") as (sender, receiver, target):
        sender.publish(step(weights))
        receiver.sync()
    assert_same_bits(target, weights)
    (warning,) = caplog.messages
    assert "torch back end is used" in warning and ("PTX JIT" if fault == "raises" else "digests") in warning


def test_tensors_on_a_device_that_the_kernels_do_not_serve_are_left_to_torch(device, monkeypatch, tmp_path):
    monkeypatch.setattr(fused_memory, "DeviceMemory", partial(TritonMemory, devices=[]))
    with both(tmp_path, weights := weights_of(2, 8, 64), "install.backend=torch") as (sender, receiver, target):
        for share in (0.02, 0.9):
            sender.publish(step(weights, share))
            receiver.sync()
            assert_same_bits(target, weights)
    assert not device.costs.launches


def test_a_back_end_that_cannot_run_is_refused_by_name(monkeypatch, tmp_path):
    weights = weights_of(1, 8, 8)
    with pytest.raises(refit.ConfigError, match="backend is 'cuda'"):
        refit.publisher(f"uri={tmp_path}", "diff.backend=cuda")
    with pytest.raises(refit.ConfigError, match="device_bytes is 100"):
        refit.publisher(f"uri={tmp_path}", "device_bytes=100")
    monkeypatch.setattr(table.kernels(), "INTERPRETED", False)
    with refit.publisher(f"uri={tmp_path}", *TRITON) as sender, pytest.raises(refit.ConfigError, match="INTERPRET"):
        sender.publish(weights)
    monkeypatch.setattr(trial, "kernels", lambda: __import__("no_triton_here"))
    with refit.publisher(f"uri={tmp_path}", *TRITON) as sender, pytest.raises(refit.ConfigError, match="did not load"):
        sender.publish(weights)


@pytest.mark.parametrize("base", ["host", "device"])
def test_a_branch_still_gets_each_chunks_bits_where_the_base_is(device, untried, tmp_path, base):
    seen = []

    def look(chunk: refit.Chunk, delta: refit.Delta) -> None:
        assert len(replace(delta, op=refit.Op.SET).values) == len(delta.values) == delta.count
        seen.append((isinstance(chunk.bits, torch.Tensor), bytes(memoryview(chunk.host_bits))))

    weights = weights_of(1, 8, 512)
    graph = refit.graph(*TRITON, f"diff.base={base}").add("look", look)
    with refit.publisher(f"uri={tmp_path}", graph=graph) as sender:
        for share in (0, 0.01, 1):
            sender.publish(step(weights, share))
            assert seen.pop() == (base == "device", weights["w0"].view(torch.int16).numpy().tobytes())


@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_the_trainer_is_free_before_its_changes_are_encoded(device, untried, monkeypatch, tmp_path, backend):
    with both(tmp_path, weights := weights_of(2, 8, 512), f"diff.backend={backend}") as (sender, receiver, target):
        release, encode = threading.Event(), PlanesEncode.__call__
        monkeypatch.setattr(PlanesEncode, "__call__", lambda *a, **k: release.wait(20) and encode(*a, **k))
        expected = cloned(step(weights))
        future = sender.publish_async(weights)
        assert not future.done()
        for tensor in weights.values():
            tensor.zero_()
        release.set()
        future.result(20)
        receiver.sync()
    assert_same_bits(target, expected)


def test_a_thread_selects_the_weights_device_before_it_touches_a_stream(monkeypatch):
    """Leaving a stream selects the device that the thread had, which for a new thread would open GPU 0."""
    touched, selected, gpu = [], [0], torch.device("cuda", 3)

    @contextmanager
    def device_guard(device):
        selected.append(device.index)
        yield
        selected.pop()

    @contextmanager
    def stream_guard(stream):
        yield
        touched.append(selected[-1])

    class Stream:
        def __init__(self, device):
            touched.extend([device.index, selected[-1]])

        wait_stream = synchronize = lambda *_: None

    stand_ins = {"device": device_guard, "stream": stream_guard, "Stream": Stream, "current_stream": Stream}
    for name, own in (stand_ins | {"synchronize": lambda device: touched.append(device.index)}).items():
        monkeypatch.setattr(torch.cuda, name, own)
    monkeypatch.setattr(torch.accelerator, "synchronize", None)
    monkeypatch.setattr(streams, "_stream", streams._stream.__wrapped__)
    (lane := streams.Lane(gpu, 0)).run(lane.wait)
    streams.finish_current(gpu)
    streams.synchronize([gpu])
    assert set(touched) == {3}
