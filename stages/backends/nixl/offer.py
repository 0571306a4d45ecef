"""One rank as a source of weights: a trainer's base, or a generator's live weights in the engine's own layout."""

import logging
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from refit.pipeline.errors import RefitError
from refit.pipeline.history.format import Entry
from refit.pipeline.stage import Context
from refit.protos.control_pb2 import Advert
from refit.stages.backends.control.client import Catalog
from refit.stages.backends.nixl.discovery import COMING, Note, Table, control_of, pack, structure_of
from refit.stages.backends.nixl.exposure import Exposure, SharedExposure

log = logging.getLogger(__name__)

_WATCH_S = 0.5


def has_store(context: Context) -> bool:
    """With no `uri`, the control plane's catalog stands in for the store, and it must not be sent weights."""
    return not isinstance(context.store, Catalog)


class Offer:
    """Leases only spare readers a wasted read: digests decide. So no failure here fails a publish or an install."""

    def __init__(self, context: Context, kind: str, drain_s: float, heartbeat_s: float | None = None) -> None:
        self._kind, self._group = kind, context.group
        self._drain_s = min(drain_s, context.timeout_s / 2)  # the other ranks wait for this one
        name = f"{context.name}/{kind}/{context.group.rank}"
        self._worker = control_of(context).worker(context.run, name, kind, heartbeat_s)
        self.loopback = control_of(context).connection.address.is_loopback  # then so are all who read from it
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._exposure: Exposure | None = None
        self._places = b""
        self._advert: Advert | None = None  # while it is offered
        watched = weakref.WeakMethod(self._revive), self._closing  # so that a dropped publisher frees its memory
        threading.Thread(target=_watch, args=watched, name="refit-nixl-source", daemon=True).start()

    def expose(self, exposure: Exposure | None, places: bytes = b"") -> None:
        """Take over `exposure`, in place of the last."""
        with self._lock:
            self.withdraw()
            if self._exposure:
                self._exposure.close()
            self._exposure, self._places = exposure, places

    def promise(self, number: int) -> None:
        """Have readers wait for entry `number`, which the log will show a moment before it can be read."""
        with self._logging_failure():
            self._worker.advertise(Advert(slot=COMING, kind=self._kind, number=number, rank=self._group.rank))

    def advertise(self, entry: Entry, layout: str, tensors: int, patch: bool = False) -> None:
        advert = Advert(
            kind=self._kind,
            number=entry.number,
            version=entry.version,
            replica=layout,
            rank=self._group.rank,
            tensor_count=tensors,
            note=pack(Note(fingerprint=entry.fingerprint, patch=patch)),
        )
        with self._lock:
            self._advert = advert
            self._send()

    def withdraw(self) -> None:
        """Refuse new readers, and give those that hold a lease a while to finish."""
        with self._lock, self._logging_failure():
            advert, self._advert = self._advert, None
            if advert and (slow := self._worker.withdraw(timeout_s=self._drain_s)):
                log.warning(
                    "%s stops serving %s after waiting %g s for %s, whose read will be refused.",
                    *(self._worker.name, advert.version, self._drain_s, ", ".join(slow)),
                )

    def close(self) -> None:
        self._closing.set()
        self.expose(None)
        self._worker.close()

    def _send(self) -> None:
        if self._advert is None or self._exposure is None:
            return
        endpoint = self._exposure.endpoint
        table = pack(Table(kind=self._kind, layout=self._advert.replica, endpoint=endpoint, places=self._places))
        self._advert.table, self._advert.structure = table, structure_of(table)
        with self._logging_failure():
            self._worker.advertise(self._advert)

    def _revive(self) -> None:
        with self._lock, self._logging_failure():
            if isinstance(self._exposure, SharedExposure) and self._exposure.revive():
                log.warning("The process that served %s over NIXL was lost, and is replaced.", self._worker.name)
                self._send()

    @contextmanager
    def _logging_failure(self) -> Iterator[None]:
        try:
            yield
        except RefitError as error:
            log.warning("%s may not be readable over NIXL for now: %s", self._worker.name, error)


def _watch(method: weakref.WeakMethod, closing: threading.Event) -> None:
    while not closing.wait(_WATCH_S) and (revive := method()):
        revive()
        del revive
