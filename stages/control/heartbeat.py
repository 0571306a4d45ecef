"""A process's presence on the control plane: its heartbeat, what it serves and what it offers to others."""

import atexit
import os
import secrets
import threading
from dataclasses import replace
from itertools import count
from time import monotonic, sleep
from typing import Any, Self

from google.protobuf.message import Message

from refit.pipeline.contracts.announcer import GeneratorState
from refit.pipeline.errors import ConfigError, MissingError, RefitError
from refit.protos import control_pb2 as pb
from refit.stages.control.connection import Connection
from refit.stages.control.records import Advert
from refit.stages.control.refresher import CALL_S, Refresher
from refit.stages.control.settings import period

MAX_ERROR_CHARACTERS = 2000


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
