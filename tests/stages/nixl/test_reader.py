"""The real NIXL, with each source in a process of its own."""

import subprocess
import sys
import time
from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest
import torch

from refit.pipeline.errors import DeadlineError, IntegrityError, StoreError
from refit.pipeline.runtime.child import SharedMemory
from refit.stages.backends.nixl.agent import HOST
from refit.stages.backends.nixl.transport import Endpoint, LiveExposure, Reader, Region, SharedExposure, plan_batches
from tests.stages.nixl.actors import freeze

SIZE = 4 << 20
PAPER = Endpoint("paper", b"", (Region(4096, 1000, HOST), Region(5096, 1000, HOST), Region(1 << 20, 1000, 0)))


def agent_processes():
    return {child for child in psutil.Process().children() if "agent.py" in " ".join(child.cmdline())}


@contextmanager
def source(seed=0):
    memory, before = SharedMemory(SIZE), agent_processes()
    memory.array[:] = np.frombuffer(np.random.default_rng(seed).bytes(SIZE), np.uint8)
    with closing(SharedExposure([memory], timeout_s=5)) as exposure:
        (process,) = agent_processes() - before
        yield exposure, memory.array, process


def read(reader, endpoint, ranges=((0, 0, SIZE),), timeout_s=30, device=HOST):
    batches = plan_batches(endpoint, np.array(ranges), reader.window_bytes)
    return b"".join(
        window[start:stop].cpu().numpy().tobytes()
        for batch, window in reader.read(endpoint, batches, timeout_s, device)
        for start, stop in zip(batch.starts, batch.stops, strict=True)
    )


def test_neighbours_share_a_descriptor_but_not_across_gaps_or_registrations():
    (batch,) = plan_batches(PAPER, np.array([(0, 0, 3), (0, 3, 13), (0, 992, 8), (1, 0, 8), (1, 8, 8)]), 4096)
    assert batch.descriptors[0::3].tolist() == [4096, 5088, 5096]
    assert batch.descriptors[2::3].tolist() == [16, 8, 16]


def test_a_window_ends_when_it_is_full_or_the_device_changes():
    batches = plan_batches(PAPER, np.array([(0, 0, 40), (0, 40, 40), (0, 80, 500), (0, 580, 4), (2, 0, 4)]), 100)
    assert [(batch.first, batch.device) for batch in batches] == [(0, HOST), (2, HOST), (3, HOST), (4, 0)]


@pytest.mark.parametrize("outside", [(0, 999, 2), (0, -1, 1), (0, 8, -1), (3, 0, 1), (-1, 0, 1)])
def test_a_range_outside_registered_memory_is_never_read(outside):
    with pytest.raises(IntegrityError, match="outside"):
        plan_batches(PAPER, np.array([outside]), 100)


@pytest.mark.parametrize("transports", ["all", "tcp,self"])
def test_ranges_are_exact_and_a_killed_source_is_replaced_over_the_same_memory(transports, monkeypatch):
    monkeypatch.setenv("UCX_TLS", transports)
    ranges = [(0, start, 4096) for start in range(0, 3 << 20, 4096)] + [(0, 7, 0), (0, 5, 3), (0, 1, SIZE - 1)]
    with source() as (exposure, array, process), closing(Reader(1 << 20)) as reader:
        first = exposure.endpoint
        expected = b"".join(array[start : start + size].tobytes() for _, start, size in ranges)
        assert read(reader, first, ranges) == expected
        batches = plan_batches(first, np.array(ranges), 1 << 20)
        assert sum(batch.nbytes for batch in batches) == len(expected)
        assert sum(len(batch.descriptors) // 3 for batch in batches) == 5
        assert not exposure.revive()
        process.kill()
        assert exposure.revive()
        with pytest.raises(StoreError):
            read(reader, first)
        assert read(reader, exposure.endpoint) == array.tobytes()


def test_a_read_that_lands_after_its_deadline_spoils_no_other(tcp):
    with source(1) as (slow, late, process), source(2) as (quick, wanted, _), closing(Reader(SIZE)) as reader:
        read(reader, slow.endpoint)
        freeze(process)
        with pytest.raises(DeadlineError):
            read(reader, slow.endpoint, timeout_s=0.2)
        with pytest.raises(StoreError, match="earlier read"):
            read(reader, slow.endpoint)

        windows = reader.read(quick.endpoint, plan_batches(quick.endpoint, np.array([(0, 0, SIZE)]), SIZE), 30)
        _, window = next(windows)
        process.resume()
        deadline = time.monotonic() + 30
        while True:  # the source is readable again only once the abandoned read has landed
            try:
                assert read(reader, slow.endpoint) == late.tobytes()
                break
            except StoreError:
                assert time.monotonic() < deadline
        assert window.numpy().tobytes() == wanted.tobytes()


def test_an_abort_in_nixl_fails_one_read_and_the_next_one_works(tcp):
    others = agent_processes()
    with source() as (exposure, array, serving), closing(Reader(SIZE // 2)) as reader:
        (reading,) = agent_processes() - others - {serving}
        halves = plan_batches(exposure.endpoint, np.array([(0, 0, SIZE // 2), (0, SIZE // 2, SIZE // 2)]), SIZE // 2)
        windows = reader.read(exposure.endpoint, halves, 30)
        next(windows)
        reading.kill()
        with pytest.raises(StoreError, match="reads weights over NIXL ended"):
            next(windows)
        exposure.revive()
        assert read(reader, exposure.endpoint) == array.tobytes()


def test_a_reader_that_closes_on_a_frozen_source_does_not_abort_it(tcp):
    with source() as (exposure, array, process):
        with closing(Reader(SIZE)) as reader:
            read(reader, exposure.endpoint)
            freeze(process)
            with pytest.raises(DeadlineError):
                read(reader, exposure.endpoint, timeout_s=0.2)
        process.resume()
        with closing(Reader(SIZE)) as reader:
            assert read(reader, exposure.endpoint) == array.tobytes()
        assert not exposure.revive()


def test_transports_that_do_not_exist_are_named(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "absent")
    for start in (lambda: Reader(8), lambda: SharedExposure([SharedMemory(8)], 5)):
        with pytest.raises(StoreError, match="UCX_TLS"):
            start()


def test_a_process_with_an_agent_keeps_its_log_file_and_exits_cleanly(tmp_path):
    script = (
        f"import logging; logging.basicConfig(filename={str(tmp_path / 'log')!r}, filemode='w')\n"
        "from refit.stages.backends.nixl.agent import Agent, package\n"
        "agent = Agent(package(), serving=True, loopback=True); logging.error('still here')"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert "still here" in (tmp_path / "log").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("window", [HOST, 0])
def test_device_memory_is_read_into_either_kind_of_window(window):
    tensor = torch.randint(256, (SIZE,), dtype=torch.uint8, device="cuda:0")
    torch.cuda.synchronize()
    with closing(LiveExposure([tensor])) as exposure, closing(Reader(1 << 20)) as reader:
        assert read(reader, exposure.endpoint, device=window) == tensor.cpu().numpy().tobytes()
