"""The client of the control plane: its calls, what it keeps current there, and small objects as a store."""

import atexit
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from time import monotonic, sleep
from typing import Any
from urllib.parse import quote

import grpc
import numpy as np
from google.protobuf.message import Message

from refit.pipeline.errors import ConfigError, MissingError, RefitError, seconds
from refit.pipeline.history.format import Entry
from refit.pipeline.stage import GeneratorState
from refit.pipeline.store import Buffer, Joined, Listed, Store, check_key
from refit.protos import control_pb2 as pb
from refit.stages.backends.control.connection import CALL_S, PATIENCE_S, RETRY_S, Connection, Refresher, period

MAX_ERROR_CHARACTERS = 2000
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


class Control(Connection, AbstractContextManager["Control"]):
    """Thread-safe, and connects on first use. A server that is down gives `StoreError`, a bad token `ConfigError`.

    `insist` waits for `timeout_s`, or half a minute at most. `access` has the token and TLS settings.
    """

    def __init__(self, address: str, ttl_s: float = 15.0, timeout_s: float = PATIENCE_S, **access: Any) -> None:
        super().__init__(address, **access)
        self.ttl_s = period(ttl_s, "control.ttl_s")
        self._patience_s = min(seconds("control.timeout_s", timeout_s), PATIENCE_S)
        self._brief_s = min(timeout_s, CALL_S)

    def insist(self, method: str, request: Message) -> Any:
        """A call that a refit depends on, and that therefore waits out a restart of the server."""
        return self.call(method, request, self._patience_s, retry=True)

    def store(self, run: str) -> Store:
        return Catalog(self, run)

    def announce(self, run: str, entry: Entry) -> None:
        version = pb.Version(
            run=run,
            number=entry.number,
            name=entry.version,
            digest=entry.manifest.hash,
            state=pb.VERSION_STATE_READY,
            committed_s=entry.time_s,
        )
        self.call("CreateVersion", version, self._brief_s)

    def release(self, run: str, below: int) -> None:
        self.call("ReleaseVersions", pb.VersionKey(run=run, number=below), self._brief_s)

    def watch(self, run: str) -> "Watch":
        return Watch(self, run)

    def worker(self, run: str, name: str, role: str = "trainer", heartbeat_s: float | None = None) -> "Heartbeat":
        """Take `name`, from an earlier holder too, with the worker's first message. The server need not be up yet."""
        return Heartbeat(self, run, name, role, heartbeat_s)

    def forget(self, run: str, name: str) -> None:
        """Drop a worker that will not come back, so that nothing waits for it."""
        self.insist("ForgetWorker", pb.WorkerKey(run=run, name=name))

    def status(self, run: str) -> Status:
        reply = self.call("GetStatus", pb.Run(run=run), self._brief_s)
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
        sources = self.insist("ListSources", request)
        return sorted(sources, key=lambda source: (source.advert.rank, source.key.worker, source.key.slot))

    def lease(self, run: str, holder: str, sources: Sequence[pb.Source] = (), number: int | None = None) -> "Lease":
        """Lease all of `sources` or none: `MissingError` if one is withdrawn, replaced or stale.

        Or keep clean-up from version `number`. That never fails: a server that is away is asked again while it is held.
        """
        key, leased = pb.LeaseKey(run=run, id=secrets.token_hex(8)), [source.key for source in sources]
        return Lease(self, pb.Lease(key=key, holder=holder, ttl_s=self.ttl_s, number=number, sources=leased))

    def leased(self, run: str) -> set[int]:
        """The numbers of the versions under a lease."""
        reply = self.call("ListLeases", pb.Run(run=run), self._brief_s)
        return {lease.number for lease in reply.leases if lease.HasField("number")}

    def __exit__(self, *_: object) -> None:
        self.close()


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


class Catalog(Store):
    """Holds the log and manifests of a history whose weights are in no durable store, on the control plane."""

    can_commit = True

    def __init__(self, control: Control, run: str) -> None:
        self.uri = f"control://{control.address}/{quote(run, safe='')}"
        self._call, self._run = control.insist, run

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


class Watch(Refresher):
    """Follows a run's newest version on a thread, through restarts of the server."""

    def __init__(self, control: Control, run: str) -> None:
        self.connected = False
        self._news: int | None = None  # an announced number that no wait has seen yet
        self._stream: Any = None
        super().__init__(control, partial(self._follow, run), RETRY_S, None)
        self.poke(wait=False)

    def wait(self, after: int, timeout_s: float) -> bool:
        """Whether a number above `after` was announced in time. False at once if the connection is lost meanwhile.

        An announcement ends one wait at most, so one that the log does not bear out cannot make a caller spin.
        """
        with self._lock:
            was = self.connected

            def heard() -> bool:
                return self._news is not None and self._news > after

            self._turn.wait_for(lambda: heard() or was > self.connected or self._stopping, timeout_s)
            woken, self._news = heard(), None
            return woken

    def close(self, wait: bool = True) -> None:
        with self._lock:
            if self._stream is not None:
                self._stream.cancel()
            super().close(wait)

    def _follow(self, run: str) -> None:
        with suppress(grpc.RpcError):  # callers poll meanwhile, and the heartbeat logs the cause
            with self._lock:
                if self._stopping:
                    return
                self._stream = self._connection.stream("Watch", pb.Run(run=run))
            for newest in self._stream:
                self._tell(True, newest.version.number if newest.HasField("version") else None)
        self._tell(False, self._news)

    def _tell(self, connected: bool, news: int | None) -> None:
        with self._lock:
            self.connected, self._news = connected, news
            self._turn.notify_all()


class Heartbeat(Refresher):
    """Ready while it heartbeats; stale after `close` or `ttl_s` of silence.

    It remembers all that it has said, and says it again to a server that has lost it. Made by `Control.worker`.
    """

    _connection: Control

    def __init__(self, control: Control, run: str, name: str, role: str, heartbeat_s: float | None) -> None:
        self.name, ttl_s = name, control.ttl_s
        heartbeat_s = ttl_s / 3 if heartbeat_s is None else period(heartbeat_s, "heartbeat_s")
        if heartbeat_s >= ttl_s:
            raise ConfigError(
                f"heartbeat_s is {heartbeat_s:g}; it must be below ttl_s ({ttl_s:g}), best a third of it."
            )
        self._key = pb.WorkerKey(run=run, name=name, incarnation=secrets.token_hex(8))
        self._registration = pb.RegisterWorkerRequest(worker=self._key, role=role, ttl_s=ttl_s)
        self._serials = count(1)  # the server orders messages by these, so they may be sent from any thread
        self._registering = threading.Lock()
        self._registered = False
        # The latest advertisement of each slot, and under None the latest acknowledgement, each with its method.
        self._said: dict[str | None, tuple[str, Message]] = {}
        self._unheard = False  # whether any of these may not have arrived
        self._tables: dict[str, bytes] = {}  # by slot, those that the server is known to have
        self._standing = pb.Standing()
        trouble = f"{name} cannot report to the control plane, and will go on trying"
        super().__init__(control, self._beat, heartbeat_s, trouble, self._leave)
        atexit.register(self.close)  # so that nobody waits for a process that ended without closing

    def acknowledge(self, state: GeneratorState) -> None:
        """Never fails: a server that is away gets the latest standing when it is back."""
        error = state.error and state.error[:MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
        last = partial(_optional, self._standing)
        self._standing = standing = pb.Standing(
            version=state.version,
            number=state.number,
            fingerprint=state.fingerprint,
            pause_seconds=last("pause_seconds") if state.pause_seconds is None else state.pause_seconds,
            error=error,
            last_error=error or last("last_error"),
        )
        request = pb.AcknowledgeRequest(worker=self._key, serial=next(self._serials), standing=standing)
        self._said[None] = "Acknowledge", request
        self._unheard = True
        self.poke()

    def advertise(self, advert: pb.Advert) -> None:
        """Offer `advert` in place of its slot's last. If this fails, the heartbeat goes on trying."""
        request = pb.AdvertiseRequest(worker=self._key, serial=next(self._serials), advert=advert)
        self._said[advert.slot] = "Advertise", deepcopy(request)
        if self._tables.pop(advert.slot, None) == advert.table:
            request.advert.ClearField("table")  # it can be large, and the server keeps the last one
        self._send(self._connection.insist, "Advertise", request)
        self._tables[advert.slot] = advert.table

    def withdraw(self, slot: str = "", timeout_s: float = 0.0) -> list[str]:
        """Refuse new leases on `slot` and wait up to `timeout_s` for the others to end. Returns who still reads."""
        self._said.pop(slot, None)
        request = pb.WithdrawRequest(worker=self._key, serial=next(self._serials), slot=slot)
        deadline, pause_s = monotonic() + timeout_s, 0.002
        while (leases := self._send(self._connection.insist, "Withdraw", request).leases) and monotonic() < deadline:
            sleep(pause_s)
            pause_s = min(pause_s * 1.5, 0.05)
        return sorted({lease.holder for lease in leases})

    def close(self, wait: bool = True) -> None:
        atexit.unregister(self.close)
        super().close(wait)

    def _send(self, call: Callable[[str, Message], Any], method: str, request: Message) -> Any:
        """Register first, and once more if the server turns out to have lost this worker."""
        try:
            with suppress(MissingError):
                self._register(call)
                return call(method, request)
            self._registered = False
            self._register(call)
            return call(method, request)
        except RefitError:
            self._unheard = True
            raise

    def _register(self, call: Callable[[str, Message], Any]) -> None:
        with self._registering:
            if not self._registered:
                self._tables.clear()
                call("RegisterWorker", self._registration)
                for method, request in list(self._said.values()):
                    call(method, request)
                self._registered = True

    def _beat(self) -> None:
        """Say again what may not have arrived, which counts as a heartbeat too."""
        again = []
        if self._unheard:
            self._unheard = False  # first, so that nothing which is said meanwhile is missed
            again = list(self._said.values())
        for method, request in again or [("Heartbeat", self._key)]:
            self._send(self._connection.call, method, request)

    def _leave(self) -> None:
        if self._unheard and self._said:
            self._beat()
        if self._registered:
            self._connection.call("CloseWorker", self._key)


class Lease(ExitStack):
    """Renewed on a thread until it is closed or dropped; it expires if its holder dies. Made by `Control`."""

    def __init__(self, control: Control, request: pb.Lease) -> None:
        super().__init__()
        self._control, self._key = control, request.key
        if request.sources:
            control.insist("AcquireLease", request)
        # A version's bytes cannot change, so its lease may be taken again after a gap. A source's may not.
        method, message = ("RenewLease", request.key) if request.sources else ("AcquireLease", request)
        # The thread must not refer to self, or a dropped lease would be renewed for ever.
        renew, release = partial(control.call, method, message), partial(control.call, "ReleaseLease", request.key)
        keeper = Refresher(control, renew, request.ttl_s / 3, None, release)
        self.callback(keeper.close)
        weakref.finalize(self, keeper.close, wait=False)
        if not request.sources:
            keeper.poke()

    def check(self) -> None:
        """`MissingError` unless the lease has held without a break, and its sources are as they were."""
        if not self._control.insist("RenewLease", self._key).intact:
            raise MissingError("A leased source has gone, or has moved on to other weights.")
