"""What a process keeps current on the control plane: its heartbeat, what it serves and offers, and its read leases."""

import atexit
import logging
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from time import monotonic, sleep
from typing import Any, Self

from google.protobuf.message import Message

from refit.pipeline.errors import ConfigError, MissingError, RefitError
from refit.pipeline.stage import GeneratorState
from refit.protos import control_pb2 as pb
from refit.stages.backends.control.connection import Connection
from refit.stages.backends.control.settings import period

log = logging.getLogger("refit.control")


RETRY_S = 0.5
CALL_S = 5.0  # the deadline of a call that nothing depends on
COURTESY_S = 2.0  # how long a caller waits for the thread, unless the server is known not to answer
MAX_ERROR_CHARACTERS = 2000


class Refresher:
    """Calls `step` every `period_s`, soon after a failure, and at once on `poke`; `last` is its final act.

    A run of failures is logged once, beginning with `trouble`, if that is given.
    """

    def __init__(
        self,
        connection: Connection,
        step: Callable[[], object],
        period_s: float,
        trouble: str | None,
        last: Callable[[], object] | None = None,
    ) -> None:
        self._connection, self._step, self._last = connection, step, last
        self._period_s, self._trouble = period_s, trouble
        self._lock = threading.RLock()  # taken directly, because Ctrl-C in a condition's `with` can leave it held
        self._turn = threading.Condition(self._lock)
        self._asked = self._done = 0
        self._stopping = self._failing = False
        self._thread = threading.Thread(target=self._run, name="refit-control", daemon=True)
        self._thread.start()

    def poke(self) -> None:
        """With a healthy server, the step has been made when this returns."""
        self._ask(stop=False, wait=True)

    def stop(self, wait: bool = True) -> None:
        self._ask(stop=True, wait=wait)

    def _ask(self, stop: bool, wait: bool) -> None:
        with self._lock:
            if self._stopping:
                return
            self._stopping = stop
            self._asked = mine = self._asked + 1
            self._turn.notify_all()
            if wait and self._connection.answers and not self._turn.wait_for(lambda: self._done >= mine, COURTESY_S):
                self._connection.answers = False

    def _run(self) -> None:
        stopping = False
        while not stopping:
            with self._lock:
                rest_s = min(self._period_s, RETRY_S) if self._failing else self._period_s
                self._turn.wait_for(lambda: self._asked > self._done, rest_s)
                self._stopping |= self._connection.closed
                asked, stopping = self._asked, self._stopping
            if action := self._last if stopping else self._step:
                self._attempt(action)
            with self._lock:
                self._done = asked
                self._turn.notify_all()

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except RefitError as error:
            if self._trouble and not (self._failing or self._stopping):
                log.warning("%s: %s", self._trouble, error)
            self._failing = True
        else:
            self._failing = False


@dataclass(frozen=True, kw_only=True)
class Advert:
    """What one rank offers for direct reads. A worker has one for each slot."""

    slot: str = ""
    kind: str = ""
    number: int = 0
    version: str = ""
    replica: str = ""
    rank: int = 0
    tensor_count: int = 0
    structure: str = ""  # a digest of the table's layout, by which readers reuse their plans
    note: bytes = field(default=b"", repr=False)  # opaque, and always listed
    table: bytes | None = field(default=b"", repr=False)  # opaque, listed on request; None keeps the slot's last


@dataclass(frozen=True)
class Advertised:
    """An advertisement as the server holds it."""

    worker: str
    incarnation: str  # differs once the worker has restarted
    serial: int  # differs once it has advertised anew
    ready: bool  # the worker is alive and has not withdrawn it
    readers: int
    advert: Advert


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


class Heartbeat:
    """Ready while it heartbeats; stale after `close` or `ttl_s` of silence.

    It remembers all that it has said, and says it again to a server that has lost it. Made by `Control.worker`.
    """

    def __init__(
        self,
        connection: Connection,
        run: str,
        name: str,
        role: str,
        ttl_s: float,
        heartbeat_s: float | None,
        call_s: float,
    ) -> None:
        ttl_s = period(ttl_s, "ttl_s")
        heartbeat_s = ttl_s / 3 if heartbeat_s is None else period(heartbeat_s, "heartbeat_s")
        if heartbeat_s >= ttl_s:
            raise ConfigError(
                f"heartbeat_s is {heartbeat_s:g}; it must be below ttl_s ({ttl_s:g}), best a third of it."
            )
        self.name, self.incarnation = name, secrets.token_hex(8)
        self._connection, self._call_s = connection, call_s
        self._key = pb.WorkerKey(run=run, name=name, incarnation=self.incarnation)
        self._registration = pb.RegisterWorkerRequest(worker=self._key, role=role, ttl_s=ttl_s)
        self._serials = count(1)  # the server orders messages by these, so they may be sent from any thread
        self._registering = threading.Lock()
        self._registered = False
        self._resend = False  # an advertisement may not have arrived
        self._adverts: dict[str, tuple[int, Advert]] = {}
        self._tables: dict[str, bytes] = {}
        self._last_error: str | None = None
        self._last_pause_s: float | None = None
        self._said: pb.AcknowledgeRequest | None = None
        self._heard: pb.AcknowledgeRequest | None = None
        trouble = f"{name} cannot report to the control plane, and will go on trying"
        self._refresher = Refresher(connection, self._beat, heartbeat_s, trouble, self._part)
        self._pid = os.getpid()
        atexit.register(self.close)  # so that nobody waits for a process that ended without closing

    def register(self) -> None:
        """Be known to the server before returning. Otherwise that happens in the background."""
        self._register(self._call_s, retry=True)

    def acknowledge(self, state: GeneratorState) -> None:
        """Never fails: a server that is away gets the latest standing when it is back."""
        error = state.error and state.error[:MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
        self._last_error = error or self._last_error
        if state.pause_seconds is not None:
            self._last_pause_s = state.pause_seconds
        told = pb.Standing(
            version=state.version,
            number=state.number,
            fingerprint=state.fingerprint,
            pause_seconds=self._last_pause_s,
            error=error,
            last_error=self._last_error,
        )
        self._said = pb.AcknowledgeRequest(worker=self._key, serial=next(self._serials), standing=told)
        self._refresher.poke()

    def advertise(self, advert: Advert) -> None:
        """Offer `advert` in place of its slot's last. If this fails, the heartbeat goes on trying."""
        serial = next(self._serials)
        if advert.table is not None:
            self._tables[advert.slot] = advert.table
        self._adverts[advert.slot] = (serial, replace(advert, table=self._tables.get(advert.slot, b"")))
        self._call("Advertise", self._offer(serial, advert))

    def withdraw(self, slot: str = "", timeout_s: float = 0.0) -> list[str]:
        """Refuse new leases on `slot` and wait up to `timeout_s` for the others to end. Returns who still reads."""
        self._adverts.pop(slot, None)
        request = pb.WithdrawRequest(worker=self._key, serial=next(self._serials), slot=slot)
        deadline, pause_s = monotonic() + timeout_s, 0.002
        while (leases := self._call("Withdraw", request).leases) and monotonic() < deadline:
            sleep(pause_s)
            pause_s = min(pause_s * 1.5, 0.05)
        return sorted({lease.holder for lease in leases})

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._pid:  # a forked child has no such thread
            self._refresher.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _offer(self, serial: int, advert: Advert) -> pb.AdvertiseRequest:
        return pb.AdvertiseRequest(worker=self._key, serial=serial, advert=pb.Advert(**vars(advert)))

    def _call(self, method: str, request: Message) -> Any:
        try:
            self.register()
            try:
                return self._connection.call(method, request, self._call_s, retry=True)
            except MissingError:
                self._registered = False
                self.register()
                return self._connection.call(method, request, self._call_s, retry=True)
        except RefitError:
            self._resend = True
            raise

    def _register(self, timeout_s: float, retry: bool = False) -> None:
        if self._registered:
            return
        with self._registering:
            if not self._registered:
                self._connection.call("RegisterWorker", self._registration, timeout_s, retry=retry)
                self._heard = None
                self._send_adverts(timeout_s)
                self._registered = True

    def _send_adverts(self, timeout_s: float) -> None:
        for serial, advert in list(self._adverts.values()):
            self._connection.call("Advertise", self._offer(serial, advert), timeout_s)

    def _beat(self) -> None:
        self._register(CALL_S)
        try:
            self._report()
        except MissingError:
            self._registered = False
            self._register(CALL_S)
            self._report()
        if self._resend:
            self._resend = False
            try:
                self._send_adverts(CALL_S)
            except RefitError:
                self._resend = True
                raise

    def _report(self) -> None:
        if (said := self._said) is not None and said is not self._heard:
            self._connection.call("Acknowledge", said, CALL_S)  # counts as a heartbeat
            self._heard = said
        else:
            self._connection.call("Heartbeat", self._key, CALL_S)

    def _part(self) -> None:
        if self._said is not self._heard:
            self._beat()
        if self._registered:
            self._connection.call("CloseWorker", self._key, CALL_S)


class Lease:
    """Renewed on a thread until it is released or dropped; it expires if its holder dies. Made by `Control`."""

    def __init__(self, connection: Connection, request: pb.Lease, call_s: float) -> None:
        self._connection, self._key, self._call_s = connection, request.key, call_s
        # A version's bytes cannot change, so its lease may be taken again after a gap. A source's may not.
        method, message = ("RenewLease", request.key) if request.sources else ("AcquireLease", request)
        # The thread must not refer to self, or a dropped lease would be renewed for ever.
        renew = partial(connection.call, method, message, CALL_S)
        release = partial(connection.call, "ReleaseLease", request.key, CALL_S)
        self._keeper = Refresher(connection, renew, request.ttl_s / 3, None, release)
        weakref.finalize(self, self._keeper.stop, wait=False)
        if not request.sources:
            self._keeper.poke()

    def check(self) -> None:
        """`MissingError` unless the lease has held without a break, and its sources are as they were."""
        if not self._connection.call("RenewLease", self._key, self._call_s, retry=True).intact:
            raise MissingError("A leased source has gone, or has moved on to other weights.")

    def release(self) -> None:
        self._keeper.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
