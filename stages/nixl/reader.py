"""Reading others' memory, with deadlines, through windows that can be abandoned."""

import ctypes
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from refit.pipeline.errors import DeadlineError, IntegrityError, StoreError
from refit.stages.nixl.agent import HOST
from refit.stages.nixl.exposure import Endpoint, region_of, start_agent

_ALIGNMENT = 8  # the widest element
_SPIN_S = 0.05  # polling is what moves the bytes over TCP, so only a slow read is polled at leisure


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
    descriptors: int = 0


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


class Reader:
    """One agent for all of a rank's reads. Thread-safe.

    NIXL cannot cancel a read: one that timed out may still land. So bytes arrive in a window of our own, and a
    window with such a read is set aside until NIXL says that the read is over.
    """

    def __init__(self, window_bytes: int) -> None:
        self.window_bytes = window_bytes
        self._agent = start_agent(serving=False)
        self._lock = threading.Lock()
        self._connected: set[str] = set()
        self._windows: list[torch.Tensor] = []  # all that are registered
        self._free: list[torch.Tensor] = []
        self._abandoned: list[tuple[str, Any, torch.Tensor]] = []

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
                yield batch, window
                if window.is_cuda:  # the network does not wait for the stream that copies out of the window
                    torch.cuda.current_stream(window.device).synchronize()
        finally:
            with self._lock:
                if not any(window is held for _, _, held in self._abandoned):
                    self._free.append(window)

    def keep_only(self, agents: Collection[str]) -> None:
        """Drop the connections to all other agents, which have gone or been replaced."""
        with self._lock:
            self._settle()
            for name in self._connected - set(agents) - {name for name, _, _ in self._abandoned}:
                self._disconnect(name)

    def close(self) -> None:
        with self._lock:
            self._settle()
            if self._abandoned:
                # Never freed, not even at exit: the window can still be written, and destroying an agent in
                # mid-read can abort the source.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._agent, self._abandoned)))
            self.__dict__.pop("_agent", None)
            self._windows, self._free, self._abandoned, self._connected = [], [], [], set()

    def _take(self, size: int, device: int) -> torch.Tensor:
        with self._lock:
            self._settle()
            for index, window in enumerate(self._free):
                if window.numel() >= size and window.get_device() == device:
                    return self._free.pop(index)
            # Sizes double, so that ever larger ranges leave few windows behind.
            size = self.window_bytes if size <= self.window_bytes else 1 << (size - 1).bit_length()
            with torch.inference_mode(False):
                window = torch.zeros(size, dtype=torch.uint8, device="cpu" if device == HOST else f"cuda:{device}")
            if window.is_cuda:
                torch.cuda.current_stream(window.device).synchronize()
            try:
                self._agent.register([region_of(window)])
            except Exception as error:
                raise StoreError(f"NIXL could not register a window on {window.device}: {error!r}.") from None
            self._windows.append(window)
            return window

    def _fill(self, window: torch.Tensor, endpoint: Endpoint, batch: Batch, timeout_s: float, traffic: Traffic) -> None:
        name, started = endpoint.agent, time.perf_counter()
        handle = self._prepare(window, endpoint, batch)
        over = False
        try:
            over = self._agent.post(handle)
            while not over and (waited := time.perf_counter() - started) < timeout_s:
                if waited > _SPIN_S:
                    time.sleep(0.001)
                over = self._poll(handle)
        except Exception as error:
            over = True
            with self._lock:
                self._release(handle)
                self._disconnect(name)
            raise StoreError(f"the read broke off ({error})") from None
        finally:
            if not over:  # by the deadline, or by Ctrl-C
                with self._lock:
                    self._abandoned.append((name, handle, window))
        if not over:
            raise DeadlineError(f"a read of {int(batch.sizes.sum()):,} bytes did not finish in {timeout_s:.3g} s")
        with self._lock:
            self._release(handle)
            traffic.bytes += int(batch.sizes.sum())
            traffic.descriptors += len(batch.sizes)
            traffic.seconds += time.perf_counter() - started

    def _prepare(self, window: torch.Tensor, endpoint: Endpoint, batch: Batch) -> Any:
        name = endpoint.agent
        with self._lock:
            # One stalled read for each source is enough to learn that it is back, and bounds what is set aside.
            if any(name == stalled for stalled, _, _ in self._abandoned):
                raise StoreError("it has still not answered an earlier read")
            try:
                if name not in self._connected:
                    self._agent.connect(endpoint.metadata)
                    self._connected.add(name)
                local = (batch.offsets + window.data_ptr(), window.get_device())
                return self._agent.prepare(name, batch.sizes, (batch.addresses, batch.device), local)
            except Exception as error:
                self._disconnect(name)
                raise StoreError(f"it cannot be reached ({error})") from None

    def _settle(self) -> None:
        """Take back the windows of abandoned reads that have ended."""
        pending = []
        for name, handle, window in self._abandoned:
            try:
                if not self._poll(handle):
                    pending.append((name, handle, window))
                    continue
                self._release(handle)
            except Exception:
                self._release(handle)
                self._disconnect(name)
            self._free.append(window)
        self._abandoned = pending

    def _poll(self, handle: Any) -> bool:
        """Each call into NIXL moves one TCP segment at most, and on a busy host a pause between two is long."""
        return any(self._agent.done(handle) for _ in range(64))

    def _release(self, handle: Any) -> None:
        with suppress(Exception):
            self._agent.release(handle)

    def _disconnect(self, name: str) -> None:
        self._connected.discard(name)
        with suppress(Exception):  # NIXL drops some broken connections by itself
            self._agent.disconnect(name)
