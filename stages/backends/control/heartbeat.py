"""What a process keeps current on the control plane: its heartbeat, what it serves and offers, and its read leases."""

import atexit
import logging
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from functools import partial
from itertools import count
from time import monotonic, sleep
from typing import Any

from google.protobuf.message import Message

from refit.pipeline.errors import ConfigError, MissingError, RefitError
from refit.pipeline.stage import GeneratorState
from refit.protos import control_pb2 as pb
from refit.stages.backends.control.connection import Connection
from refit.stages.backends.control.settings import period

log = logging.getLogger("refit.control")

RETRY_S = 0.5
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
        self._asked = self._done = 0  # how many pokes there have been, and how many of them a step has followed
        self._stopping = self._failing = False
        threading.Thread(target=self._run, name="refit-control", daemon=True).start()

    def poke(self) -> None:
        """With a healthy server, the step has been made when this returns."""
        self._ask(stop=False, wait=True)

    def close(self, wait: bool = True) -> None:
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


class Heartbeat:
    """Ready while it heartbeats; stale after `close` or `ttl_s` of silence.

    It remembers all that it has said, and says it again to a server that has lost it. Made by `Control.worker`.
    """

    def __init__(
        self, connection: Connection, run: str, name: str, role: str, ttl_s: float, heartbeat_s: float | None
    ) -> None:
        heartbeat_s = ttl_s / 3 if heartbeat_s is None else period(heartbeat_s, "heartbeat_s")
        if heartbeat_s >= ttl_s:
            raise ConfigError(
                f"heartbeat_s is {heartbeat_s:g}; it must be below ttl_s ({ttl_s:g}), best a third of it."
            )
        self.name, self._connection = name, connection
        self._key = pb.WorkerKey(run=run, name=name, incarnation=secrets.token_hex(8))
        self._registration = pb.RegisterWorkerRequest(worker=self._key, role=role, ttl_s=ttl_s)
        self._serials = count(1)  # the server orders messages by these, so they may be sent from any thread
        self._registering = threading.Lock()
        self._registered = False
        # The latest advertisement of each slot, and under None the latest acknowledgement, each with its method.
        self._said: dict[str | None, tuple[str, Message]] = {}
        self._unheard = False  # whether any of these may not have arrived
        self._tables: dict[str, bytes] = {}  # by slot, those that the server is known to have
        self._last_error: str | None = None
        self._last_pause_s: float | None = None
        trouble = f"{name} cannot report to the control plane, and will go on trying"
        self._refresher = Refresher(connection, self._beat, heartbeat_s, trouble, self._leave)
        self._pid = os.getpid()
        atexit.register(self.close)  # so that nobody waits for a process that ended without closing

    def acknowledge(self, state: GeneratorState) -> None:
        """Never fails: a server that is away gets the latest standing when it is back."""
        error = state.error and state.error[:MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
        self._last_error = error or self._last_error
        if state.pause_seconds is not None:
            self._last_pause_s = state.pause_seconds
        standing = pb.Standing(
            version=state.version,
            number=state.number,
            fingerprint=state.fingerprint,
            pause_seconds=self._last_pause_s,
            error=error,
            last_error=self._last_error,
        )
        request = pb.AcknowledgeRequest(worker=self._key, serial=next(self._serials), standing=standing)
        self._said[None] = "Acknowledge", request
        self._unheard = True
        self._refresher.poke()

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

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._pid:  # a forked child has no such thread
            self._refresher.close()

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


class Lease(AbstractContextManager["Lease"]):
    """Renewed on a thread until it is closed or dropped; it expires if its holder dies. Made by `Control`."""

    def __init__(self, connection: Connection, request: pb.Lease) -> None:
        self._connection, self._key = connection, request.key
        # A version's bytes cannot change, so its lease may be taken again after a gap. A source's may not.
        method, message = ("RenewLease", request.key) if request.sources else ("AcquireLease", request)
        # The thread must not refer to self, or a dropped lease would be renewed for ever.
        renew = partial(connection.call, method, message)
        release = partial(connection.call, "ReleaseLease", request.key)
        self._keeper = Refresher(connection, renew, request.ttl_s / 3, None, release)
        weakref.finalize(self, self._keeper.close, wait=False)
        if not request.sources:
            self._keeper.poke()

    def check(self) -> None:
        """`MissingError` unless the lease has held without a break, and its sources are as they were."""
        if not self._connection.insist("RenewLease", self._key).intact:
            raise MissingError("A leased source has gone, or has moved on to other weights.")

    def close(self) -> None:
        self._keeper.close()

    def __exit__(self, *_: object) -> None:
        self.close()
