"""The client of the control plane: its calls, leases, announcements, and small objects as a store."""

import secrets
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import quote

import grpc
import numpy as np

from refit.pipeline.errors import RefitError, seconds
from refit.pipeline.history.format import Entry
from refit.pipeline.store import Buffer, Joined, Listed, Store, check_key
from refit.protos import control_pb2 as pb
from refit.stages.backends.control.connection import CALL_S, PATIENCE_S, Connection
from refit.stages.backends.control.heartbeat import COURTESY_S, RETRY_S, Heartbeat, Lease
from refit.stages.backends.control.settings import File, period

_STATES = {pb.WORKER_STATE_READY: "ready", pb.WORKER_STATE_STALE: "stale", pb.WORKER_STATE_CLOSED: "closed"}


@dataclass(frozen=True)
class GeneratorStatus:
    name: str
    state: str  # ready, stale (its heartbeats stopped) or closed
    version: str | None
    number: int | None
    fingerprint: str | None
    pause_seconds: float | None  # of its last install
    error: str | None  # of its last attempt
    last_error: str | None  # kept after later installs succeed
    silent_seconds: float


@dataclass(frozen=True)
class Status:
    newest: str | None  # the newest version announced
    number: int | None
    generators: tuple[GeneratorStatus, ...]


class Catalog(Store):
    """Holds the log and manifests of a history whose weights are in no durable store, over a `Control`'s connection."""

    can_commit = True

    def __init__(self, connection: Connection, run: str) -> None:
        self.uri = f"control://{connection.address}/{quote(run, safe='')}"
        self._call, self._run = connection.insist, run

    def put(self, key: str, parts: Sequence[Buffer]) -> None:
        self._call("PutObject", pb.Object(run=self._run, key=check_key(key), data=b"".join(Joined(parts).views)))

    def get(self, key: str, limit: int) -> bytes:
        return self._get(key, limit=min(limit, 2**63 - 1)).data

    def read_into(self, key: str, offset: int, out: np.ndarray) -> None:
        out[:] = np.frombuffer(self._get(key, offset=offset, length=out.size).data, np.uint8)

    def size(self, key: str) -> int:
        return self._get(key, length=0).size

    def list(self, prefix: str) -> Iterator[Listed]:
        for page in self._call("ListObjects", pb.ListObjectsRequest(run=self._run, prefix=prefix)):
            yield from (Listed(found.key, found.size, found.modified_s) for found in page.objects)

    def delete(self, keys: Iterable[str]) -> None:
        checked = iter([check_key(key) for key in keys])
        while batch := tuple(islice(checked, 1000)):
            self._call("DeleteObjects", pb.DeleteObjectsRequest(run=self._run, keys=batch))

    def _get(self, key: str, **extent: int) -> pb.Object:
        return self._call("GetObject", pb.GetObjectRequest(run=self._run, key=check_key(key), **extent))


class Watch:
    """Follows a run's newest version on a thread, through restarts of the server. Made by `Control.watch`."""

    def __init__(self, connection: Connection, run: str) -> None:
        self.connected = False
        self._connection, self._run = connection, run
        self._lock = threading.RLock()  # taken directly, because Ctrl-C in a condition's `with` can leave it held
        self._changed = threading.Condition(self._lock)
        self._news: int | None = None  # an announced number that no wait has seen yet
        self._call: Any = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="refit-watch", daemon=True)
        self._thread.start()

    def wait(self, after: int, timeout_s: float) -> bool:
        """Whether a number above `after` was announced in time. False at once if the connection is lost meanwhile.

        An announcement ends one wait at most, so one that the log does not bear out cannot make a caller spin.
        """
        with self._lock:
            was = self.connected

            def heard() -> bool:
                return self._news is not None and self._news > after

            self._changed.wait_for(lambda: heard() or was > self.connected or self._closed.is_set(), timeout_s)
            woken, self._news = heard(), None
            return woken

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._call is not None:
                self._call.cancel()
            self._changed.notify_all()
        self._thread.join(COURTESY_S)

    def _follow(self) -> None:
        while True:
            try:
                with self._lock:
                    if self._closed.is_set() or self._connection.closed:
                        return
                    self._call = self._connection.stream("Watch", pb.Run(run=self._run))
                for newest in self._call:
                    self._tell(True, newest.version.number if newest.HasField("version") else None)
            except (grpc.RpcError, RefitError):
                pass  # callers poll meanwhile, and the heartbeat logs the cause
            self._tell(False, self._news)
            self._closed.wait(RETRY_S)

    def _tell(self, connected: bool, news: int | None) -> None:
        with self._lock:
            self.connected, self._news = connected, news
            self._changed.notify_all()


_Held = TypeVar("_Held", Heartbeat, Watch, Lease)


class Control(AbstractContextManager["Control"]):
    """Thread-safe, and connects on first use. A server that is down gives `StoreError`, a bad token `ConfigError`.

    Calls that a refit depends on wait out a restart of the server, for `timeout_s` or half a minute.
    """

    def __init__(
        self,
        address: str,
        token: str | None = None,
        token_file: File | None = None,
        tls: bool = False,
        ca_file: File | None = None,
        ttl_s: float = 15.0,
        timeout_s: float = PATIENCE_S,
    ) -> None:
        patience_s = min(seconds("control.timeout_s", timeout_s), PATIENCE_S)
        self.connection = Connection(address, token, token_file, tls, ca_file, patience_s=patience_s)
        self.address = str(self.connection.address)
        self.ttl_s = period(ttl_s, "control.ttl_s")
        self._brief_s = min(timeout_s, CALL_S)
        self._held: weakref.WeakSet[Heartbeat | Watch | Lease] = weakref.WeakSet()

    def store(self, run: str) -> Store:
        return Catalog(self.connection, run)

    def announce(self, run: str, entry: Entry) -> None:
        version = pb.Version(
            run=run,
            number=entry.number,
            name=entry.version,
            digest=entry.manifest.hash,
            state=pb.VERSION_STATE_READY,
            committed_s=entry.time_s,
        )
        self.connection.call("CreateVersion", version, self._brief_s)

    def release(self, run: str, below: int) -> None:
        self.connection.call("ReleaseVersions", pb.VersionKey(run=run, number=below), self._brief_s)

    def watch(self, run: str) -> Watch:
        return self._hold(Watch(self.connection, run))

    def worker(self, run: str, name: str, role: str = "trainer", heartbeat_s: float | None = None) -> Heartbeat:
        """Take `name`, from an earlier holder too, with the worker's first message. The server need not be up yet."""
        return self._hold(Heartbeat(self.connection, run, name, role, self.ttl_s, heartbeat_s))

    def forget(self, run: str, name: str) -> None:
        """Drop a worker that will not come back, so that nothing waits for it."""
        self.connection.insist("ForgetWorker", pb.WorkerKey(run=run, name=name))

    def status(self, run: str) -> Status:
        reply = self.connection.call("GetStatus", pb.Run(run=run), self._brief_s)
        generators = tuple(
            GeneratorStatus(
                name=found.name,
                state=_STATES.get(found.state, "stale"),
                silent_seconds=found.silent_seconds,
                **{name: _optional(found.standing, name) for name in pb.Standing.DESCRIPTOR.fields_by_name},
            )
            for found in reply.generators
        )
        newest = _optional(reply, "newest")
        return Status(newest and newest.name, newest and newest.number, generators)

    def sources(
        self, run: str, kind: str | None = None, tables: bool = False, workers: Sequence[str] = ()
    ) -> list[pb.Source]:
        """The advertisements of `workers`, or of all, stale ones too, in one call; sorted by rank, worker and slot."""
        request = pb.ListSourcesRequest(run=run, kind=kind, tables=tables, workers=workers)
        sources = self.connection.insist("ListSources", request)
        return sorted(sources, key=lambda source: (source.advert.rank, source.key.worker, source.key.slot))

    def lease(self, run: str, holder: str, sources: Sequence[pb.Source]) -> Lease:
        """Lease all of `sources` or none: `MissingError` if one is withdrawn, replaced or stale."""
        request = self._lease(run, holder, sources=[source.key for source in sources])
        self.connection.insist("AcquireLease", request)
        return self._hold(Lease(self.connection, request))

    def lease_version(self, run: str, holder: str, number: int) -> Lease:
        """Keep clean-up from a version. Never fails: a server that is away is asked again while it is held."""
        return self._hold(Lease(self.connection, self._lease(run, holder, number=number)))

    def leased(self, run: str) -> set[int]:
        """The numbers of the versions under a lease."""
        reply = self.connection.call("ListLeases", pb.Run(run=run), self._brief_s)
        return {lease.number for lease in reply.leases if lease.HasField("number")}

    def close(self) -> None:
        for held in list(self._held):
            held.close()
        self.connection.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hold(self, held: _Held) -> _Held:
        self._held.add(held)
        return held

    def _lease(self, run: str, holder: str, **what: Any) -> pb.Lease:
        return pb.Lease(key=pb.LeaseKey(run=run, id=secrets.token_hex(8)), holder=holder, ttl_s=self.ttl_s, **what)


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None
