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

Place = tuple[int, int, int]  # the address, size and device of some memory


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
        self._reads: dict[Place, tuple[str, Any]] = {}  # by window: the source and handle of the read under way

    def register(self, regions: Sequence[Place]) -> None:
        """Register memory for the agent's whole life: a read can outlast any deregistration."""
        for device in {device for _, _, device in regions}:
            listed = [(address, size, max(device, 0), "") for address, size, where in regions if where == device]
            self._agent.registerMem(self._native.nixlRegDList(self._kind(device), listed), [])

    def map(self, descriptor: int, offset: int, size: int) -> Place:
        """Map and register a part of the parent's shared memory."""
        self._mapped.append(np.frombuffer(mmap.mmap(descriptor, size, offset=offset), np.uint8))
        self.register([place := (int(self._mapped[-1].ctypes.data), size, HOST)])
        return place

    def identity(self) -> tuple[str, bytes]:
        """This agent's name, and the metadata with which others reach what it has registered."""
        return self.name, bytes(self._agent.getLocalMD())

    def ping(self) -> None:
        """Only its answer matters."""

    def start_read(self, window: Place, name: str, metadata: bytes, device: int, descriptors: Sequence[int]) -> None:
        """Read from `device` of agent `name`. Each descriptor is three numbers: address, offset in `window`, size."""
        theirs, offsets, sizes = np.reshape(descriptors, (-1, 3)).T
        into, source = (
            self._native.nixlXferDList(
                self._kind(where),
                np.stack([addresses, sizes, np.full_like(sizes, max(where, 0))], axis=1).astype(np.uint64),
            )
            for addresses, where in ((offsets + window[0], window[2]), (theirs, device))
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

    def poll(self, window: Place, spin_s: float) -> bool:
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

    def _end_read(self, window: Place) -> None:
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
