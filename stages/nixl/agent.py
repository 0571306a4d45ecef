"""The only module that touches `nixl`. Run as a script it serves shared memory, so it imports nothing of Refit's."""

import ctypes
import importlib
import logging
import mmap
import os
import sys
import uuid
from collections.abc import Sequence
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
    """A NIXL agent over UCX. Its name is never used twice, so no handle to an earlier life can reach it."""

    def __init__(self, package: str, serving: bool) -> None:
        self.name = f"refit-{uuid.uuid4().hex}"
        # Where rdma-core is installed, UCX pulls in the system's libnl beside the copy in NIXL's wheel. Loaded that
        # way, the two share one list and the process crashes as it exits; loaded first, the system's keeps to itself.
        with suppress(OSError):
            ctypes.CDLL("libnl-route-3.so.200")
        api = importlib.import_module(f"{package}._api")
        self._native = native = api.nixlBind
        try:
            # The public wrapper fixes the delay at zero, and its progress thread then spins while idle.
            config = native.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = serving, IDLE_POLL_US
            config.syncMode = native.NIXL_THREAD_SYNC_STRICT
            self._agent = native.nixlAgent(self.name, config)
        except (AttributeError, TypeError):
            strict = api.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
            config = api.nixl_agent_config(enable_prog_thread=serving, backends=[], sync_mode=strict)
            self._agent = api.nixl_agent(self.name, config).agent
        tuning = ",".join(f"{key}={value}" for key, value in TCP_SEGMENTS.items() if f"UCX_{key}" not in os.environ)
        self._agent.createBackend("UCX", {"engine_config": tuning})

    def register(self, regions: Sequence[tuple[int, int, int]]) -> None:
        """Register (address, size, device) for the agent's whole life: a read can outlast any deregistration."""
        for device in {device for _, _, device in regions}:
            listed = [(address, size, max(device, 0), "") for address, size, where in regions if where == device]
            self._agent.registerMem(self._native.nixlRegDList(self._kind(device), listed), [])

    def metadata(self) -> bytes:
        return bytes(self._agent.getLocalMD())

    def connect(self, metadata: bytes) -> None:
        self._agent.loadRemoteMD(metadata)

    def disconnect(self, name: str) -> None:
        self._agent.invalidateRemoteMD(name)

    def prepare(
        self, name: str, sizes: np.ndarray, remote: tuple[np.ndarray, int], local: tuple[np.ndarray, int]
    ) -> Any:
        """A handle for one read. Each side is (addresses, device)."""
        into, source = (
            self._native.nixlXferDList(
                self._kind(device),
                np.stack([addresses, sizes, np.full_like(sizes, max(device, 0))], axis=1).astype(np.uint64),
            )
            for addresses, device in (local, remote)
        )
        return self._agent.createXferReq(self._native.NIXL_READ, into, source, name, "", [])

    def post(self, handle: Any) -> bool:
        """Start the read; whether it is already done."""
        return self._finished(self._agent.postXferReq(handle, ""))

    def done(self, handle: Any) -> bool:
        return self._finished(self._agent.getXferStatus(handle))

    def release(self, handle: Any) -> None:
        """This does not cancel a read."""
        self._agent.releaseXferReq(handle)

    def _finished(self, status: Any) -> bool:
        if status not in (self._native.NIXL_SUCCESS, self._native.NIXL_IN_PROG):
            raise RuntimeError(str(status))
        return bool(status == self._native.NIXL_SUCCESS)

    def _kind(self, device: int) -> Any:
        return self._native.DRAM_SEG if device == HOST else self._native.VRAM_SEG


def serve(parent: Connection) -> None:
    """Map the parent's memory, tell it how to be read, and answer its pings until it goes."""
    try:
        chosen, memories = parent.recv()
        arrays = [np.frombuffer(mmap.mmap(descriptor, size), np.uint8) for descriptor, size in memories]
        regions = [(array.ctypes.data, array.size, HOST) for array in arrays]
        try:
            agent = Agent(chosen, serving=True)
            agent.register(regions)
            parent.send((agent.name, agent.metadata(), regions))
        except Exception as error:
            parent.send(repr(error))
        while True:
            parent.send(parent.recv())
    except (EOFError, OSError):
        os._exit(0)  # with no destructors, which would unmap memory that is being read


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
