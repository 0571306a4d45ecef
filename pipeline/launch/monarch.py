"""Ranks as Monarch actors, on Monarch's own meshes."""

import asyncio
import functools
import itertools
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from refit.pipeline.addresses import LOOPBACK
from refit.pipeline.errors import ConfigError, optional_module
from refit.pipeline.launch.rank import Launcher, Rank, Send, points

_MARK = "refit_rank_"  # in the name of every mesh that we spawn
_STOP_S = 60.0


class MonarchLauncher(Launcher):
    """Spawns each replica as a process mesh on this host.

    `mesh` may be a HostMesh, whose hosts then take replicas in turn, or a ProcMesh. A ProcMesh is used as it is,
    however it was sliced, split, renamed or flattened: its dimensions are the fleet's, and its processes stay yours.
    """

    def __init__(self, mesh: Any = None) -> None:
        if mesh is not None and not isinstance(mesh, _import().HostMesh | _import().ProcMesh):
            raise ConfigError(f"launcher: mesh is a {type(mesh).__name__}; it must be Monarch's HostMesh or ProcMesh.")
        self.mesh: Any = mesh
        self.shape = mesh.sizes if mesh is not None and isinstance(mesh, _import().ProcMesh) else None
        self._turns = itertools.count()

    def open(self) -> None:
        _import()

    @contextmanager
    def place(self, coordinates: Mapping[str, int], within: Mapping[str, int]) -> Iterator[Send]:
        with _preparing:
            actor, loop = _prepare()
            name = f"{_MARK}{uuid.uuid4().hex[:8]}"
            if self.shape is not None:
                procs = self.mesh.slice(**coordinates)
            else:
                hosts = _import().this_host() if self.mesh is None else self.mesh
                every = points(hosts.sizes)
                host = hosts.slice(**every[next(self._turns) % len(every)])
                procs = host.spawn_procs(dict(within), name=name)
            actors = procs.spawn(name, actor, LOOPBACK if self.mesh is None else None)
        ranks = [actors.slice(**point) for point in points(within)]
        yield lambda rank, request: _run(loop, lambda: ranks[rank].submit.call_one(request))
        owned = procs if self.shape is None else actors
        with suppress(Exception):  # stopping what is already dead raises
            _run(loop, owned.stop).result(_STOP_S)


def _import() -> Any:
    return optional_module("monarch.actor", "launcher=monarch", "monarch")


_preparing = threading.Lock()


@functools.cache
def _prepare() -> tuple[type, asyncio.AbstractEventLoop]:
    """Once in a process: the actor class, a loop to await Monarch's futures on, and our share of its fault hook."""
    monarch = _import()

    class RankActor(monarch.Actor):  # type: ignore[name-defined]
        def __init__(self, host: str | None) -> None:
            self._rank = Rank(host)

        @monarch.concurrent_endpoint
        async def submit(self, message: bytes) -> bytes:
            return await asyncio.wrap_future(self._rank.submit(message))

    theirs = monarch.unhandled_fault_hook

    def hook(failure: Any) -> None:
        # Monarch's default ends the driver. Our ranks' deaths reach us as failed calls; other faults are not ours.
        # Monarch's own log forwarder fails with any process, and says nothing that the actors there do not.
        if not failure.mesh_name.startswith((_MARK, "logger-")) and _MARK not in failure.report():
            theirs(failure)

    monarch.unhandled_fault_hook = hook
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="refit-monarch", daemon=True).start()
    return RankActor, loop


def _run(loop: asyncio.AbstractEventLoop, call: Callable[[], Any]) -> Future:
    async def awaited() -> Any:
        return await call()

    return asyncio.run_coroutine_threadsafe(awaited(), loop)
