"""The only module that touches `nixl`. It also runs as a child process, and so imports nothing of Refit's."""

import ctypes
import importlib
import logging
import mmap
import os
import sys
import time
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

HOST = -1  # in place of a CUDA device's index
IDLE_POLL_US = 100_000  # the longest sleep of the progress thread; traffic wakes it at once

# UCX emulates reads over TCP in segments, of 8 KiB unless told otherwise. Both ends must agree on the size.
TCP_SEGMENTS = {"TCP_TX_SEG_SIZE": "256k", "TCP_RX_SEG_SIZE": "256k"}


def package() -> str:
    """The build of NIXL that suits this process. Choosing imports torch, so a child is told the choice."""
    # Importing NIXL reconfigures logging, which closes every handler on this list: the host's log file would end here.
    handlers = getattr(logging, "_handlerList", [])
    hidden, handlers[:], raising = list(handlers), [], logging.raiseExceptions
    try:
        return str(importlib.import_module("nixl").nixl_agent.__module__.partition(".")[0])
    finally:
        handlers[:0], logging.raiseExceptions = hidden, raising


class Agent:
    """A NIXL agent over UCX. Its name is never used twice, so no handle to an earlier life can reach it.

    Agents have no authentication. With `loopback`, this one cannot be reached from another host.
    """

    def __init__(self, package: str, serving: bool, loopback: bool) -> None:
        self.name = f"refit-{uuid.uuid4().hex}"
        # Where rdma-core is installed, UCX pulls in the system's libnl beside the copy in NIXL's wheel. Loaded that
        # way, the two share one list and the process crashes as it exits; loaded first, the system's keeps to itself.
        with suppress(OSError):
            ctypes.CDLL("libnl-route-3.so.200")
        self._native = native = importlib.import_module(f"{package}._api").nixlBind
        config = native.nixlAgentConfig()  # the public wrapper fixes the delay at zero, and then spins while idle
        config.useProgThread, config.pthrDelay = serving, IDLE_POLL_US
        config.syncMode = native.NIXL_THREAD_SYNC_STRICT
        self._agent = native.nixlAgent(self.name, config)
        settings = TCP_SEGMENTS | ({"NET_DEVICES": "lo"} if loopback else {})
        tuning = ",".join(f"{key}={value}" for key, value in settings.items() if f"UCX_{key}" not in os.environ)
        self._agent.createBackend("UCX", {"engine_config": tuning})
        self._connected: set[str] = set()
        self._mapped: list[np.ndarray] = []  # the parent's shared memory
        self._windows: dict[int, tuple[int, int]] = {}  # the address and device of each
        self._reads: dict[int, tuple[str, Any]] = {}  # by window: the source and handle of the read under way

    def register(self, regions: Sequence[tuple[int, int, int]]) -> None:
        """Register (address, size, device) for the agent's whole life: a read can outlast any deregistration."""
        for device in {device for _, _, device in regions}:
            listed = [(address, size, max(device, 0), "") for address, size, where in regions if where == device]
            self._agent.registerMem(self._native.nixlRegDList(self._kind(device), listed), [])

    def metadata(self) -> bytes:
        return bytes(self._agent.getLocalMD())

    def add_window(self, window: int, address: int, size: int, device: int) -> None:
        """Memory that reads can land in, known from now on by the number `window`."""
        self.register([(address, size, device)])
        self._windows[window] = (address, device)

    def map_window(self, window: int, descriptor: int, offset: int, size: int) -> None:
        """`add_window`, for a part of the parent's shared memory."""
        self.add_window(window, self._map(descriptor, offset, size), size, HOST)

    def expose(self, memories: Sequence[tuple[int, int]]) -> tuple[str, bytes, list[tuple[int, int, int]]]:
        """Let others read the parent's shared (descriptor, size). Gives this agent's name, metadata and regions."""
        regions = [(self._map(descriptor, 0, size), size, HOST) for descriptor, size in memories]
        self.register(regions)
        return self.name, self.metadata(), regions

    def ping(self) -> None:
        """Only its answer matters."""

    def start_read(
        self, window: int, name: str, metadata: bytes, remote: tuple[np.ndarray, int], places: np.ndarray
    ) -> None:
        """Read from agent `name` at `remote`, its addresses and device. `places` has an (offset, size) for each."""
        address, device = self._windows[window]
        offsets, sizes = places.T
        into, source = (
            self._native.nixlXferDList(
                self._kind(where),
                np.stack([addresses, sizes, np.full_like(sizes, max(where, 0))], axis=1).astype(np.uint64),
            )
            for addresses, where in ((offsets + address, device), remote)
        )
        try:
            if name not in self._connected:
                self._agent.loadRemoteMD(metadata)
                self._connected.add(name)
            handle = self._agent.createXferReq(self._native.NIXL_READ, into, source, name, "", [])
            self._reads[window] = (name, handle)
            if self._finished(self._agent.postXferReq(handle, "")):
                self._end_read(window)
        except Exception:
            self._end_read(window)
            self._disconnect(name)
            raise

    def poll(self, window: int, spin_s: float) -> bool:
        """Whether nothing more will land in `window`. Raises if its read broke off, which also ends that read."""
        if window not in self._reads:
            return True
        (name, handle), deadline = self._reads[window], time.perf_counter() + spin_s
        try:
            # Each call into NIXL moves one TCP segment at most, and on a busy host a pause between two is long.
            while not any(self._finished(self._agent.getXferStatus(handle)) for _ in range(64)):
                if time.perf_counter() >= deadline:
                    return False
        except Exception:
            self._end_read(window)
            self._disconnect(name)
            raise
        self._end_read(window)
        return True

    def keep_only(self, names: Collection[str]) -> None:
        """Drop the connections to all other agents, unless a read from them is under way."""
        for name in self._connected - set(names) - {name for name, _ in self._reads.values()}:
            self._disconnect(name)

    def _map(self, descriptor: int, offset: int, size: int) -> int:
        self._mapped.append(np.frombuffer(mmap.mmap(descriptor, size, offset=offset), np.uint8))
        return int(self._mapped[-1].ctypes.data)

    def _end_read(self, window: int) -> None:
        with suppress(Exception):
            self._agent.releaseXferReq(self._reads.pop(window)[1])

    def _disconnect(self, name: str) -> None:
        self._connected.discard(name)
        with suppress(Exception):  # NIXL drops some broken connections by itself
            self._agent.invalidateRemoteMD(name)

    def _finished(self, status: Any) -> bool:
        if status not in (self._native.NIXL_SUCCESS, self._native.NIXL_IN_PROG):
            raise RuntimeError(str(status))
        return bool(status == self._native.NIXL_SUCCESS)

    def _kind(self, device: int) -> Any:
        return self._native.DRAM_SEG if device == HOST else self._native.VRAM_SEG


def answer(parent: Connection) -> None:
    """Start an agent, and make the parent's calls on it until the parent goes. Each answer is (error, result)."""
    try:
        while True:
            method, *arguments = parent.recv()
            failure = result = None
            try:
                if method == "start":
                    agent = Agent(*arguments)
                else:
                    result = getattr(agent, method)(*arguments)
            except Exception as error:  # NIXL's errors share no base
                failure = repr(error)
            parent.send((failure, result))
    except (EOFError, OSError):
        os._exit(0)  # with no destructors, which would unmap memory that is being read


if __name__ == "__main__":
    answer(Connection(int(sys.argv[1])))
