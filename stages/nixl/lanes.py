"""A lane is the agent that makes a reader's reads into one kind of memory, with the buffers that they land in.

Each has `add_window(size)`, and `call(method, ...)` for the reading methods of `Agent`. One caller at a time.
"""

import mmap
import os
from typing import Any

import torch

from refit.pipeline.errors import StoreError
from refit.pipeline.runtime.child import SharedMemory
from refit.stages.nixl.exposure import ChildAgent, region_of, start_agent


class HostLane:
    """Reads into host memory are made by a child process, so that a dying source cannot abort the generator."""

    def __init__(self) -> None:
        self._memory, self._end = SharedMemory(0), 0  # the file grows, and each window is a part of it
        self._child = ChildAgent("reads weights", [self._memory], serving=False)

    @property
    def alive(self) -> bool:
        return self._child.alive

    def add_window(self, size: int) -> tuple[int, torch.Tensor]:
        descriptor, offset = self._memory.descriptor, self._end
        self._end += size + -size % mmap.ALLOCATIONGRANULARITY
        os.ftruncate(descriptor, self._end)
        self._child.call("map_window", offset, descriptor, offset, size)
        return offset, torch.frombuffer(mmap.mmap(descriptor, size, offset=offset), dtype=torch.uint8)

    def call(self, method: str, *arguments: object) -> Any:
        return self._child.call(method, *arguments)

    def close(self) -> None:
        self._child.kill()


class DeviceLane:
    """Reads into a GPU's memory are made in this process, which owns that memory."""

    alive = True

    def __init__(self, device: int) -> None:
        self._device, self._agent = device, start_agent(serving=False)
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

    def close(self) -> None:
        del self._agent
        self._windows = []
