"""Reading others' memory, with deadlines, through windows that can be abandoned.

Reads go through an agent: a `HostAgent` into host memory, or a `DeviceAgent` into a GPU. Each has `add_window(size)`,
and `call(method, ...)` for the reading methods of `Agent`, and takes one caller at a time.
"""

import ctypes
import mmap
import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from refit.pipeline.errors import DeadlineError, IntegrityError, StoreError
from refit.pipeline.runtime.child import SharedMemory
from refit.stages.backends.nixl.agent import HOST
from refit.stages.backends.nixl.exposure import ChildAgent, Endpoint, region_of, start_agent

_ALIGNMENT = 8  # the widest element
_SPIN_S = 0.05  # polling is what moves the bytes over TCP, so only a slow read is polled at leisure
_SLICE_S = 0.005  # how long one thread polls before another gets its turn


class HostAgent(ChildAgent):
    """Reads into host memory are made by a child process, so that a dying source cannot abort the generator."""

    def __init__(self, loopback: bool) -> None:
        self._memory, self._end = SharedMemory(0), 0  # the file grows, and each window is a part of it
        super().__init__([self._memory], serving=False, loopback=loopback)

    def add_window(self, size: int) -> tuple[int, torch.Tensor]:
        descriptor, offset = self._memory.descriptor, self._end
        self._end += size + -size % mmap.ALLOCATIONGRANULARITY
        os.ftruncate(descriptor, self._end)
        self.call("map_window", offset, descriptor, offset, size)
        return offset, torch.frombuffer(mmap.mmap(descriptor, size, offset=offset), dtype=torch.uint8)


class DeviceAgent:
    """Reads into a GPU's memory are made in this process, which owns that memory."""

    alive = True

    def __init__(self, device: int, loopback: bool) -> None:
        self._device, self._agent = device, start_agent(serving=False, loopback=loopback)
        self._windows: list[torch.Tensor] = []  # registered for the agent's whole life

    def add_window(self, size: int) -> tuple[int, torch.Tensor]:
        window = torch.zeros(size, dtype=torch.uint8, device=f"cuda:{self._device}")
        torch.cuda.current_stream(window.device).synchronize()
        self._windows.append(window)
        self.call("add_window", len(self._windows), *region_of(window))
        return len(self._windows), window

    def call(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._agent, method)(*arguments)
        except Exception as error:  # NIXL's errors share no base
            raise StoreError(repr(error)) from None

    def kill(self) -> None:
        del self._agent
        self._windows = []


@dataclass(frozen=True)
class Batch:
    """What one window takes: the ranges `first` to `first + len(starts)` of a request, in merged descriptors."""

    first: int
    starts: list[int]  # of each range, in the window
    stops: list[int]
    device: int  # the source's
    addresses: np.ndarray  # this and the next two have a row for each descriptor
    offsets: np.ndarray
    sizes: np.ndarray


@dataclass
class Traffic:
    bytes: int = 0
    seconds: float = 0.0


def plan_batches(endpoint: Endpoint, ranges: np.ndarray, window_bytes: int) -> list[Batch]:
    """Pack rows of (region, offset, size), in order, into windows. A range over `window_bytes` goes alone."""
    batches: list[Batch] = []
    starts: list[int] = []
    stops: list[int] = []
    descriptors: list[list[int]] = []
    first, device, last = 0, HOST, (-1, -1)

    def finish() -> None:
        columns = np.array(descriptors, np.int64).reshape(-1, 3).T
        batches.append(Batch(first, starts, stops, device, *columns))

    for index, (region, offset, size) in enumerate(ranges.tolist()):
        # NIXL does not check a range against the source's memory on every transport.
        if not (0 <= region < len(endpoint.regions) and 0 <= offset <= offset + size <= endpoint.regions[region].size):
            raise IntegrityError(f"The table of {endpoint.agent} points outside the memory that it registered.")
        address, _, where = endpoint.regions[region]
        used = stops[-1] if stops else 0
        # A range lies in the window as it is aligned at its source, so neighbours there are neighbours here.
        start = used + (address + offset - used) % _ALIGNMENT
        if starts and (start + size > window_bytes or where != device):
            finish()
            first, starts, stops, descriptors, last = index, [], [], [], (-1, -1)
            start = (address + offset) % _ALIGNMENT
        if size and last == (region, offset):
            descriptors[-1][2] += size
        elif size:
            descriptors.append([address + offset, start, size])
        last = (region, offset + size) if size else (-1, -1)
        device = where
        starts.append(start)
        stops.append(start + size)
    if starts:
        finish()
    return batches


@dataclass(eq=False)
class _Window:
    """A buffer that reads land in."""

    number: int
    tensor: torch.Tensor
    agent: HostAgent | DeviceAgent
    stalled_on: str | None = None  # the source of a read that was given up, and that may still land


class Reader:
    """All of a rank's reads. Thread-safe.

    NIXL cannot cancel a read: one that timed out may still land. So bytes arrive in a window of our own, and a
    window with such a read is set aside until NIXL says that the read is over.
    """

    def __init__(self, window_bytes: int, loopback: bool = True) -> None:
        self.window_bytes, self._loopback = window_bytes, loopback
        self._agents: dict[int, HostAgent | DeviceAgent] = {HOST: HostAgent(loopback)}
        self._lock = threading.Lock()
        self._free: list[_Window] = []
        self._abandoned: list[_Window] = []

    def read(
        self, endpoint: Endpoint, batches: list[Batch], timeout_s: float, traffic: Traffic, device: int = HOST
    ) -> Iterator[tuple[Batch, torch.Tensor]]:
        """Each batch with its window, which is valid until the next is asked for. `timeout_s` is for one window."""
        if not batches:
            return
        window = self._take(max(batch.stops[-1] for batch in batches), device)
        try:
            for batch in batches:
                if len(batch.sizes):
                    self._fill(window, endpoint, batch, timeout_s, traffic)
                yield batch, window.tensor
                if device != HOST:  # the network does not wait for the stream that copies out of the window
                    torch.cuda.current_stream(device).synchronize()
        finally:
            with self._lock:
                (self._abandoned if window.stalled_on else self._free).append(window)

    def keep_only(self, sources: Collection[str]) -> None:
        """Drop the connections to all other sources, which have gone or been replaced."""
        with self._lock:
            self._settle()
            for agent in self._agents.values():
                with suppress(StoreError, DeadlineError):  # an agent that has ended has no connections
                    agent.call("keep_only", set(sources))

    def close(self) -> None:
        with self._lock:
            self._settle()
            for agent in self._agents.values():
                if any(window.agent is agent for window in self._abandoned):
                    # Never freed, not even at exit: the window can still be written, and ending an agent in
                    # mid-read can abort the source.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(agent))
                else:
                    agent.kill()
            self._agents, self._free, self._abandoned = {}, [], []

    def _take(self, size: int, device: int) -> _Window:
        with self._lock:
            self._settle()
            agent = self._agents.get(device)
            if agent is None or not agent.alive:
                agent = HostAgent(self._loopback) if device == HOST else DeviceAgent(device, self._loopback)
                self._agents[device] = agent
            for window in self._free:
                if window.agent is agent and window.tensor.numel() >= size:
                    self._free.remove(window)
                    return window
            # Sizes double, so that ever larger ranges leave few windows behind.
            size = self.window_bytes if size <= self.window_bytes else 1 << (size - 1).bit_length()
            with torch.inference_mode(False):
                return _Window(*agent.add_window(size), agent)

    def _fill(self, window: _Window, endpoint: Endpoint, batch: Batch, timeout_s: float, traffic: Traffic) -> None:
        name, started = endpoint.agent, time.perf_counter()
        remote, places = (batch.addresses, batch.device), np.column_stack([batch.offsets, batch.sizes])
        with self._lock:
            # One stalled read for each source is enough to learn that it is back, and bounds what is set aside.
            if any(other.stalled_on == name for other in self._abandoned):
                raise StoreError("it has still not answered an earlier read")
            window.stalled_on = name  # until the read is seen to end, so that Ctrl-C sets the window aside too
            try:
                window.agent.call("start_read", window.number, name, endpoint.metadata, remote, places)
            except StoreError as error:
                window.stalled_on = None
                raise StoreError(f"it cannot be reached ({error})") from None
        while True:
            waited = time.perf_counter() - started
            with self._lock:
                if self._poll(window, _SLICE_S if waited < _SPIN_S else 0):
                    traffic.bytes += int(batch.sizes.sum())
                    traffic.seconds += time.perf_counter() - started
                    return
            if waited >= timeout_s:
                raise DeadlineError(f"a read of {int(batch.sizes.sum()):,} bytes did not finish in {timeout_s:.3g} s")
            if waited >= _SPIN_S:
                time.sleep(0.001)

    def _poll(self, window: _Window, spin_s: float) -> bool:
        try:
            if window.agent.call("poll", window.number, spin_s):
                window.stalled_on = None
        except (StoreError, DeadlineError) as error:
            window.stalled_on = None
            raise StoreError(f"the read broke off ({error})") from None
        return window.stalled_on is None

    def _settle(self) -> None:
        """Take back the windows of abandoned reads that have ended, and drop those of agents that have."""
        for window in self._abandoned:
            with suppress(StoreError):
                self._poll(window, 0)
        ended = [window for window in self._abandoned if not window.stalled_on]
        self._abandoned = [window for window in self._abandoned if window.stalled_on]
        self._free = [window for window in (*self._free, *ended) if window.agent.alive]
