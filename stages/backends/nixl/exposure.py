"""Memory that others can read over NIXL."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch

from refit.pipeline.errors import ConfigError, StoreError
from refit.pipeline.runtime.child import Child, SharedMemory
from refit.stages.backends.nixl import agent
from refit.stages.backends.nixl.agent import HOST, Agent

_CALL_S = 10.0
_START_S = 30.0  # a short `timeout_s` is meant for waits on others, not for loading UCX on a busy machine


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
        return agent.package()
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
        super().__init__(f"The process that {job} weights over NIXL", agent.__file__, memories)
        try:
            self.call("start", package, serving, loopback, timeout_s=start_s)
            if serving:
                shared = [(memory.descriptor, memory.size) for memory in memories]
                name, metadata, regions = self.call("expose", shared, timeout_s=start_s)
                self.endpoint = Endpoint(name, metadata, tuple(Region(*region) for region in regions))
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

    @property
    def endpoint(self) -> Endpoint:
        return self._child.endpoint

    def revive(self) -> bool:
        """Serve again if the child has died or hangs; whether `endpoint` changed."""
        try:
            self._child.call("ping", timeout_s=self._ping_s)
        except (StoreError, TimeoutError):
            self._child = self._start()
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
        self.endpoint = Endpoint(self._agent.name, self._agent.metadata(), regions)

    def close(self) -> None:
        self._agent = None
        self._storages = []


Exposure = SharedExposure | LiveExposure
