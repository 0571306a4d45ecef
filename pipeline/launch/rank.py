"""What runs in every process, and the contract of the launchers that place it."""

import itertools
import os
import socket
import sys
import traceback
from abc import abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from enum import Enum
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from refit.pipeline.addresses import LOOPBACK
from refit.pipeline.errors import ConfigError, RefitError, WorkerError
from refit.pipeline.runtime.group import Group

PING = b"?"
Send = Callable[[int, bytes], Future[bytes]]  # hands a request to that rank's `submit`; the future fails if it is dead


class Launcher(AbstractContextManager):
    """A constructor starts nothing. Several meshes may share a launcher; close it after them."""

    shape: Mapping[str, int] | None = None  # the named dimensions of the processes that it was given, if any

    def open(self) -> None:
        """Get ready to place ranks. Each mesh calls this first, on the thread that creates the mesh."""

    @abstractmethod
    def place(self, coordinates: Mapping[str, int], within: Mapping[str, int]) -> AbstractContextManager[Send]:
        """Start the replica at `coordinates`: a `Rank` for each of `points(within)`, in that order.

        Called from several threads at once. Leaving the context ends the ranks, frozen ones too, within a deadline.
        """

    def close(self) -> None:
        """Shut down whatever runtime this launcher started itself."""

    def __exit__(self, *_: object) -> None:
        self.close()


def points(sizes: Mapping[str, int]) -> list[dict[str, int]]:
    """Every coordinate, the last dimension varying fastest."""
    return [dict(zip(sizes, point, strict=True)) for point in itertools.product(*map(range, sizes.values()))]


class Lane(Enum):
    """A thread of a rank. Calls in one lane run one at a time, in the same order on all ranks of a replica."""

    SERVE = b"s"  # the user's calls and installs, so that no call sees half an install
    STAGE = b"b"  # fetching, beside them


@dataclass(frozen=True)
class Place:
    """Where a process stands in its mesh."""

    name: str  # of its replica
    coordinates: Mapping[str, int]  # in every dimension
    rank: int  # within its replica
    size: int  # ranks in its replica
    group: Group  # those ranks, for the `group=` of a publisher or subscriber


class Rank:
    """Runs the driver's functions, each with this object as its first argument.

    `host` is the address at which other hosts reach this one; None for whatever its name resolves to.
    """

    def __init__(self, host: str | None = LOOPBACK) -> None:
        self.worker: Any = None
        self._host = host
        self._store: dist.Store | None = None
        self._owns_default_group = False
        self._lanes = {lane.value: ThreadPoolExecutor(1, f"refit-{lane.name.lower()}") for lane in Lane}

    def submit(self, message: bytes) -> Future[bytes]:
        """Never blocks. A ping is answered at once, so that busy is not taken for frozen."""
        if message == PING:
            answered: Future[bytes] = Future()
            answered.set_result(PING)
            return answered
        return self._lanes[message[:1]].submit(self._run, memoryview(message)[1:])

    def _run(self, message: memoryview) -> bytes:
        try:
            function, args, kwargs = cloudpickle.loads(message)
            return cloudpickle.dumps((function(self, *args, **kwargs), None))
        except BaseException as error:  # a sys.exit() in user code is its error too
            summary, trace = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
            pickled = b""  # apart from the text, since not every exception survives pickling
            with suppress(Exception):
                pickled = cloudpickle.dumps(error)
            return cloudpickle.dumps((None, (summary, trace, pickled)))

    def identify(self) -> tuple[int, object]:
        """This process's id, and a value that is equal for ranks on one host."""
        return os.getpid(), (socket.gethostname(), self._host)

    def listen(self, on_one_host: bool, timeout_s: float) -> tuple[str, int]:
        """On the first rank: open the replica's key-value store, on one address and not on all of the host's."""
        host = LOOPBACK if on_one_host else self._host or socket.gethostbyname(socket.gethostname())
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port, timeout = listener.getsockname()[1], timedelta(seconds=timeout_s)
        self._store = dist.TCPStore(
            host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def build(self, factory: Callable[[Place], Any], place: Place, address: tuple[str, int], timeout_s: float) -> None:
        """Join the replica's other ranks at `address`, which gives `place` its group, and make the worker."""
        timeout = timedelta(seconds=timeout_s)
        self._store = self._store or dist.TCPStore(*address, timeout=timeout)
        if place.size > 1 and not dist.is_initialized():
            if self._host == LOOPBACK:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
            store = dist.PrefixStore("default", self._store)
            dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=timeout)
            self._owns_default_group = True
        self.worker = factory(replace(place, group=Group(self._store, place.rank, place.size)))

    def call(self, function: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return apply(self.worker, function, args, kwargs)

    def close(self) -> None:
        """Leave the process as it was found: it may be the user's."""
        worker, self.worker = self.worker, None
        try:
            if hasattr(worker, "close"):
                worker.close()
        finally:
            if self._owns_default_group and dist.is_initialized():
                dist.destroy_process_group()


def apply(worker: Any, function: str | Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> Any:
    """Call a method of `worker` by name, or a function with `worker` as its first argument."""
    if isinstance(function, str):
        return getattr(worker, function)(*args, **kwargs)
    return function(worker, *args, **kwargs)


def request(lane: Lane, function: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
    try:
        return lane.value + cloudpickle.dumps((function, args, kwargs))
    except Exception as error:
        raise ConfigError(
            f"A function or argument cannot be sent to the workers: {error}. Create such objects inside the factory."
        ) from error


def outcome(reply: bytes, who: str) -> Any:
    """The value in a rank's reply, or its error raised here."""
    try:
        value, failure = cloudpickle.loads(reply)
    except Exception as error:
        raise WorkerError(f"{who} returned something that this process cannot unpickle: {error!r}") from error
    if failure is None:
        return value
    summary, trace, pickled = failure
    original = None
    with suppress(Exception):
        original = cloudpickle.loads(pickled)
    if isinstance(original, RefitError):  # ours keep their class, which says what the caller can do
        original.args = (f"{who}: {original}",)
        raise original
    wrapped = WorkerError(f"{who} raised {summary}")
    wrapped.add_note(trace)
    raise wrapped from original
