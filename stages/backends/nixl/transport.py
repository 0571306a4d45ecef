"""Both ends of a NIXL read: exposing memory, and reading it, with deadlines, through windows that can be abandoned."""

import ctypes
import mmap
import os
import sys
import threading
import time
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from refit.pipeline.errors import ConfigError, DeadlineError, IntegrityError, StoreError
from refit.pipeline.runtime.child import Child, SharedMemory
from refit.stages.backends.nixl import agent as script
from refit.stages.backends.nixl.agent import HOST, Agent, Place

_CALL_S = 10.0
_START_S = 30.0  # a short `timeout_s` is meant for waits on others, not for loading UCX on a busy machine
_ALIGNMENT = 8  # the widest element
_SPIN_S = 0.05  # polling is what moves the bytes over TCP, so only a slow read is polled at leisure
_SLICE_S = 0.005  # how long one thread polls before another gets its turn


class Region(NamedTuple):
    """One registration. No descriptor may span two."""

    address: int
    size: int
    device: int  # a CUDA index, or HOST


class Endpoint(msgspec.Struct, frozen=True):
    """All that a reader needs to reach one agent's memory."""

    agent: str
    metadata: bytes
    regions: tuple[Region, ...]


def installed_package() -> str:
    try:
        return script.package()
    except ImportError as error:
        hint = "Run `pip install nixl`." if sys.platform == "linux" else "It runs only on Linux: use a store graph."
        raise ConfigError(f"graph=nixl needs the nixl package ({error}). {hint}") from None


def _cannot_start(cause: str) -> StoreError:
    return StoreError(f"NIXL could not start: {cause}. Check UCX_TLS and UCX_NET_DEVICES, and `ulimit -l` for RDMA.")


def start_agent(serving: bool, loopback: bool, regions: Sequence[Region] = ()) -> Agent:
    package = installed_package()
    try:
        started = Agent(package, serving, loopback)
        started.register(regions)
    except Exception as error:  # NIXL's errors share no base
        raise _cannot_start(repr(error)) from None
    return started


def region_of(tensor: torch.Tensor) -> Region:
    """The whole storage behind `tensor`."""
    if tensor.device.type not in ("cpu", "cuda"):
        raise ConfigError(f"NIXL reaches host and CUDA memory, not {tensor.device}. Use a store graph.")
    storage = tensor.untyped_storage()
    return Region(storage.data_ptr(), storage.nbytes(), tensor.device.index if tensor.is_cuda else HOST)


class ChildAgent(Child):
    """An agent in a process of its own, since UCX over TCP aborts a process when the other end dies at a bad moment."""

    def __init__(self, memories: Sequence[SharedMemory], serving: bool, loopback: bool, timeout_s: float = 0) -> None:
        """If it is `serving`, others can read `memories` at `endpoint`."""
        package, start_s = installed_package(), max(timeout_s, _START_S)
        job = "serves" if serving else "reads"
        super().__init__(f"The process that {job} weights over NIXL", script.__file__, memories)
        try:
            self.call("start", package, serving, loopback, timeout_s=start_s)
            if serving:
                places = [self.call("map", memory.descriptor, 0, memory.size, timeout_s=start_s) for memory in memories]
                name, metadata = self.call("identity")
                self.endpoint = Endpoint(name, metadata, tuple(map(Region._make, places)))
        except StoreError as error:
            self.kill()
            raise _cannot_start(str(error)) from None

    def call(self, method: str, *arguments: object, timeout_s: float = _CALL_S) -> Any:
        """A method of `Agent`. Raises `StoreError` if it fails, or if the process has ended."""
        error, result = self.ask((method, *arguments), timeout_s)
        if error:
            raise StoreError(error)
        return result


class SharedExposure:
    """Shared memory, served by a child process that is replaced if it dies."""

    def __init__(self, memories: Sequence[SharedMemory], timeout_s: float, loopback: bool = True) -> None:
        self._start = partial(ChildAgent, memories, serving=True, loopback=loopback, timeout_s=timeout_s)
        self._child, self._ping_s = self._start(), min(timeout_s, _CALL_S)
        self.endpoint = self._child.endpoint

    def revive(self) -> bool:
        """Serve again if the child has died or hangs; whether `endpoint` changed."""
        try:
            self._child.call("ping", timeout_s=self._ping_s)
        except (StoreError, TimeoutError):
            self._child = self._start()
            self.endpoint = self._child.endpoint
            return True
        return False

    def close(self) -> None:
        self._child.kill()


class LiveExposure:
    """Tensors where they lie, on the host or a device, served by an agent in this process."""

    def __init__(self, tensors: Sequence[torch.Tensor], loopback: bool = True) -> None:
        held = [tensor for tensor in tensors if tensor.numel()]
        # A late read of freed memory crashes its source, so the storages outlive the agent.
        self._storages = [tensor.untyped_storage() for tensor in held]
        regions = tuple(dict.fromkeys(region_of(tensor) for tensor in held))
        self._agent: Agent | None = start_agent(serving=True, loopback=loopback, regions=regions)
        self.endpoint = Endpoint(*self._agent.identity(), regions)

    def close(self) -> None:
        self._agent = None
        self._storages = []


Exposure = SharedExposure | LiveExposure


class HostAgent(ChildAgent):
    """Reads into host memory are made by a child process, so that a dying source cannot abort the generator."""

    def __init__(self, loopback: bool) -> None:
        self._memory, self._end = SharedMemory(0), 0  # the file grows, and each window is a part of it
        super().__init__([self._memory], serving=False, loopback=loopback)

    def add_window(self, size: int) -> tuple[Place, torch.Tensor]:
        descriptor, offset = self._memory.descriptor, self._end
        self._end += size + -size % mmap.ALLOCATIONGRANULARITY
        os.ftruncate(descriptor, self._end)
        window = torch.frombuffer(mmap.mmap(descriptor, size, offset=offset), dtype=torch.uint8)
        return self.call("map", descriptor, offset, size), window


class DeviceAgent:
    """Reads into a GPU's memory are made in this process, which owns that memory."""

    alive = True

    def __init__(self, device: int, loopback: bool) -> None:
        self._device, self._agent = device, start_agent(serving=False, loopback=loopback)
        self._windows: list[torch.Tensor] = []  # registered for the agent's whole life

    def add_window(self, size: int) -> tuple[Place, torch.Tensor]:
        window = torch.zeros(size, dtype=torch.uint8, device=f"cuda:{self._device}")
        torch.cuda.current_stream(window.device).synchronize()
        self._windows.append(window)
        self.call("register", [region_of(window)])
        return region_of(window), window

    def call(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._agent, method)(*arguments)
        except Exception as error:  # NIXL's errors share no base
            raise StoreError(repr(error)) from None

    def kill(self) -> None:
        del self._agent
        self._windows = []


@dataclass
class Batch:
    """What one window takes: the ranges of a request from number `first` on, in merged descriptors."""

    first: int
    device: int  # the source's
    starts: list[int] = field(default_factory=list)  # of each range, in the window
    stops: list[int] = field(default_factory=list)
    descriptors: array = field(default_factory=lambda: array("q"))  # as `Agent.start_read` takes them
    nbytes: int = 0


def plan_batches(endpoint: Endpoint, ranges: np.ndarray, window_bytes: int) -> list[Batch]:
    """Pack rows of (region, offset, size), in order, into windows. A range over `window_bytes` goes alone."""
    batches: list[Batch] = []
    used, last = 0, None  # where the last range ends: in its window, and at the source
    for index, (region, offset, size) in enumerate(ranges.tolist()):
        # NIXL does not check a range against the source's memory on every transport.
        if not (0 <= region < len(endpoint.regions) and 0 <= offset <= offset + size <= endpoint.regions[region].size):
            raise IntegrityError(f"The table of {endpoint.agent} points outside the memory that it registered.")
        address, _, device = endpoint.regions[region]
        # A range lies in the window as it is aligned at its source, so neighbours there are neighbours here.
        start = used + (address + offset - used) % _ALIGNMENT
        if not batches or start + size > window_bytes or device != batches[-1].device:
            batches.append(batch := Batch(index, device))
            start, last = (address + offset) % _ALIGNMENT, None
        if size and last == (region, offset):
            batch.descriptors[-1] += size
        elif size:
            batch.descriptors.extend((address + offset, start, size))
        used, last = start + size, (region, offset + size) if size else None
        batch.starts.append(start)
        batch.stops.append(used)
        batch.nbytes += size
    return batches


@dataclass(eq=False)
class _Window:
    """A buffer that reads land in."""

    place: Place  # in its agent's process
    tensor: torch.Tensor
    agent: HostAgent | DeviceAgent
    stalled_on: str | None = None  # the source of a read that was given up, and that may still land


class Reader:
    """All of a rank's reads. Thread-safe, though each of its agents takes one caller at a time.

    NIXL cannot cancel a read: one that timed out may still land. So bytes arrive in a window of our own, and a
    window with such a read is set aside until NIXL says that the read is over.
    """

    def __init__(self, window_bytes: int, loopback: bool = True) -> None:
        self.window_bytes, self._loopback = window_bytes, loopback
        self._agents: dict[int, HostAgent | DeviceAgent] = {HOST: HostAgent(loopback)}
        self._lock = threading.Lock()
        self._idle: list[_Window] = []  # the windows that no caller holds; a stalled read may still land in one

    def read(
        self, endpoint: Endpoint, batches: list[Batch], timeout_s: float, device: int = HOST
    ) -> Iterator[tuple[Batch, torch.Tensor]]:
        """Each batch with its window, which is valid until the next is asked for. `timeout_s` is for one window."""
        if not batches:
            return
        window = self._take(max(batch.stops[-1] for batch in batches), device)
        try:
            for batch in batches:
                if batch.nbytes:
                    self._fill(window, endpoint, batch, timeout_s)
                yield batch, window.tensor
                if device != HOST:  # the network does not wait for the stream that copies out of the window
                    torch.cuda.current_stream(device).synchronize()
        finally:
            with self._lock:
                self._idle.append(window)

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
                if any(window.agent is agent and window.stalled_on for window in self._idle):
                    # Never freed, not even at exit: the window can still be written, and ending an agent in
                    # mid-read can abort the source.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(agent))
                else:
                    agent.kill()
            self._agents, self._idle = {}, []

    def _take(self, size: int, device: int) -> _Window:
        with self._lock:
            self._settle()
            agent = self._agents.get(device)
            if agent is None or not agent.alive:
                agent = HostAgent(self._loopback) if device == HOST else DeviceAgent(device, self._loopback)
                self._agents[device] = agent
            for window in self._idle:
                if window.agent is agent and not window.stalled_on and window.tensor.numel() >= size:
                    self._idle.remove(window)
                    return window
            # Sizes double, so that ever larger ranges leave few windows behind.
            size = self.window_bytes if size <= self.window_bytes else 1 << (size - 1).bit_length()
            with torch.inference_mode(False):
                return _Window(*agent.add_window(size), agent)

    def _fill(self, window: _Window, endpoint: Endpoint, batch: Batch, timeout_s: float) -> None:
        name, started = endpoint.agent, time.perf_counter()
        with self._lock:
            # One stalled read for each source is enough to learn that it is back, and bounds what is set aside.
            if any(other.stalled_on == name for other in self._idle):
                raise StoreError("it has still not answered an earlier read")
            window.stalled_on = name  # until the read is seen to end, so that Ctrl-C sets the window aside too
            try:
                window.agent.call("start_read", window.place, name, endpoint.metadata, batch.device, batch.descriptors)
            except StoreError as error:
                window.stalled_on = None
                raise StoreError(f"it cannot be reached ({error})") from None
        while True:
            waited = time.perf_counter() - started
            with self._lock:
                if self._poll(window, _SLICE_S if waited < _SPIN_S else 0):
                    return
            if waited >= timeout_s:
                raise DeadlineError(f"a read of {batch.nbytes:,} bytes did not finish in {timeout_s:.3g} s")
            if waited >= _SPIN_S:
                time.sleep(0.001)

    def _poll(self, window: _Window, spin_s: float) -> bool:
        try:
            if window.agent.call("poll", window.place, spin_s):
                window.stalled_on = None
        except (StoreError, DeadlineError) as error:
            window.stalled_on = None
            raise StoreError(f"the read broke off ({error})") from None
        return window.stalled_on is None

    def _settle(self) -> None:
        """Take back the windows of abandoned reads that have ended, and drop those of agents that have."""
        for window in self._idle:
            if window.stalled_on:
                with suppress(StoreError):
                    self._poll(window, 0)
        self._idle = [window for window in self._idle if window.agent.alive]
