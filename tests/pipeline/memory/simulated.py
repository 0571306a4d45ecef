"""A stand-in for what Triton's interpreter leaves out of a GPU: queues, scarce memory, and alignment.

Copies and launches are held back until their lane is waited for, which is the latest that a GPU may run them. Code
that reads a result early, or reuses a buffer early, therefore gets wrong bits. Everything that would cost time or
memory on a GPU is counted.
"""

import sys
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from refit.pipeline.memory import chunker, device, streams
from refit.pipeline.memory.bits import at_address
from refit.pipeline.memory.fused import formats, table
from refit.pipeline.memory.fused.table import Arena
from refit.pipeline.publishing import base


@dataclass
class Costs:
    launches: int = 0
    torch_calls: int = 0  # by this thread only, so count with workers=0
    waits: int = 0  # of all kinds
    device_wide_waits: int = 0
    sent_bytes: int = 0
    fetched_bytes: int = 0
    peak_bytes: int = 0


class SimulatedDevice:
    """`run(name, programs, *arguments, **constants)` takes the interpreter's place, if it is given."""

    def __init__(self, monkeypatch, run=None):
        self.costs, self.held_bytes, self.free_bytes = Costs(), 0, float("inf")
        self._queues, self._lock = defaultdict(list), threading.RLock()
        self._real = {name: getattr(Arena, name) for name in ("send", "fetch", "accumulate", "launch")}
        self._allocate_really, self._run = table.allocate, run
        for name in self._real:
            monkeypatch.setattr(Arena, name, lambda own, *a, name=name, **k: self._queue(name, own, a, k))
        monkeypatch.setattr(table, "allocate", self._allocate)
        monkeypatch.setattr(streams.Lane, "wait", lambda lane: self._wait(lane))
        for module in (chunker, device):
            monkeypatch.setattr(module, "synchronize", self._synchronize)
        for module in (chunker, base):
            monkeypatch.setattr(module, "finish_current", lambda own: own and self._wait(None))

    @contextmanager
    def counting(self):
        self.costs = costs = Costs(peak_bytes=self.held_bytes)

        class Counter(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                costs.torch_calls += 1
                return function(*args, **(kwargs or {}))

        with Counter():
            yield costs
        self.costs = Costs()

    def _allocate(self, nbytes, where):
        memory = self._allocate_really(nbytes, where)  # before it is counted, as a test may interrupt these two lines
        at_address(memory.data_ptr(), nbytes, 1)[:] = 0xA5
        with self._lock:
            if self.held_bytes + nbytes > self.free_bytes:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
            self._hold(nbytes)
        weakref.finalize(memory, self._hold, -nbytes)
        return memory

    def _hold(self, nbytes):
        with self._lock:
            self.held_bytes += nbytes
            self.costs.peak_bytes = max(self.costs.peak_bytes, self.held_bytes)

    def _queue(self, name, own, arguments, constants):
        assert own.lane._turns._holder == threading.get_ident(), "work was queued outside its lane"
        with self._lock:
            if name in ("launch", "accumulate"):
                self.costs.launches += 1
            else:
                on_host, start = arguments
                own.in_use.append(on_host)
                assert on_host.dtype == np.uint8 and 0 <= start <= start + len(on_host) <= own.nbytes
                self.costs.sent_bytes += len(on_host) * (name == "send")
                self.costs.fetched_bytes += len(on_host) * (name == "fetch")
            self._queues[own.lane].append((name, own, arguments, constants))

    def _wait(self, lane):
        with self._lock:
            self.costs.waits += 1
            queue = self._queues[lane]
        tracer = sys.gettrace()
        sys.settrace(None)  # no interrupt can make a GPU drop a copy and then run the launch that was queued behind it
        try:
            self._drain(queue)
        finally:
            sys.settrace(tracer)

    def _drain(self, queue):
        while queue:
            name, own, arguments, constants = queue.pop(0)
            if name != "launch":
                self._real[name](own, *arguments)
                continue
            if constants.get("GROUP", 1) > 1:
                _check_alignment(*arguments[1:], constants)
            with _disable_current_modes():
                self._run(*arguments, **constants) if self._run else self._real[name](own, *arguments, **constants)

    def _synchronize(self, devices):
        self.costs.waits += bool(devices)
        self.costs.device_wide_waits += bool(devices)


def table_rows(programs, table, owners):
    """The number and the table's row of each span of a launch."""
    spans = np.unique(at_address(owners, programs, 4))
    rows = at_address(table, (int(spans[-1]) + 1) * formats.ENTRY, 8).view(np.int64).reshape(-1, formats.ENTRY)
    return spans, rows[spans]


def _check_alignment(programs, table, owners, flat, masks, ends, nan, sums, keys, constants):
    """A GPU faults on a wide load from an address that is not as aligned as the kernel has claimed."""
    group, stored, size = constants["GROUP"], constants["STORED"], constants["SIZE"]
    rows = table_rows(programs, table, owners)[1]
    second_row = rows[:, formats.LIVE] + rows[:, formats.DOWN] * (rows[:, formats.COUNT] > rows[:, formats.COLUMNS])
    assert keys % 16 == 0
    scattered = rows[:, formats.SCATTER_ROWS] != 0
    assert (rows[~scattered, formats.ACROSS] == stored).all()
    for row in rows[scattered].tolist():
        down = at_address(row[formats.SCATTER_ROWS], row[formats.COUNT] // row[formats.COLUMNS], 8)
        across = at_address(row[formats.SCATTER_COLUMNS], row[formats.COLUMNS], 8).reshape(-1, group)
        assert (np.diff(across) == stored).all() and not (np.append(down, across[:, 0]) % min(16, group * stored)).any()
    assert not (rows[:, [formats.COLUMNS, formats.LEFT, formats.COUNT]] % group).any()
    assert not (np.append(rows[:, formats.LIVE], second_row) % min(16, stored * group)).any()
    assert not ((flat + rows[:, formats.FLAT]) % min(16, size * group)).any()
