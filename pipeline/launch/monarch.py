"""Ranks as Monarch actors, on Monarch's own meshes."""

import asyncio
import functools
import itertools
import threading
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from refit.pipeline.addresses import LOOPBACK
from refit.pipeline.errors import ConfigError, optional_module
from refit.pipeline.launch.launcher import Launcher, Ranks, points
from refit.pipeline.launch.rank import Rank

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
        self._turns = itertools.count()

    @property
    def shape(self) -> Mapping[str, int] | None:
        return self.mesh.sizes if self.mesh is not None and isinstance(self.mesh, _import().ProcMesh) else None

    def open(self) -> None:
        _import()

    def place(self, coordinates: Mapping[str, int], within: Mapping[str, int]) -> Ranks:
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
        return _Actors(loop, ranks, owned=procs if self.shape is None else actors)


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


class _Actors:
    def __init__(self, loop: asyncio.AbstractEventLoop, ranks: list[Any], owned: Any) -> None:
        self._loop, self._ranks, self._owned = loop, ranks, owned

    def send(self, rank: int, request: bytes) -> Future[bytes]:
        return self._run(lambda: self._ranks[rank].submit.call_one(request))

    def stop(self) -> None:
        with suppress(Exception):  # stopping what is already dead raises
            self._run(self._owned.stop).result(_STOP_S)

    def _run(self, call: Callable[[], Any]) -> Future:
        async def awaited() -> Any:
            return await call()

        return asyncio.run_coroutine_threadsafe(awaited(), self._loop)
