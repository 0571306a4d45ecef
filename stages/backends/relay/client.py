"""The client of a relay."""

import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from refit.pipeline.errors import StoreError
from refit.pipeline.store import Listed
from refit.protos import relay_pb2 as pb
from refit.stages.backends.control.connection import Connection, Service

RELAY = Service("refit.v1.Relay", pb.DESCRIPTOR.services_by_name["Relay"], "relay", "refit relay")
PIECE_BYTES = 2 << 20  # the most that one request for a range asks
MOST_LISTED = 1000  # objects in one reply; a longer listing is left to the store
HOLD_S = 1.0  # the longest that a relay keeps a request before it answers "pending", or "nothing new"
_PIECES_IN_FLIGHT = 8  # so that the time of one answer says how fast the relay is, and not how much was asked of it
_SMALL_BYTES = 64 << 10  # a request for less need not queue

_Kind = pb.RelayRequest


class RelayClient(Connection):
    """The reads of a store, made through a relay. Thread-safe, and connects on first use.

    Each answer must come within `patience_s`, and a relay that is still fetching is waited for up to `fetch_s`.
    `setting` is the key that gave the address, and `access` has the token and TLS settings.
    """

    def __init__(
        self, address: str, uri: str, patience_s: float, fetch_s: float, setting: str = "relay.address", **access: Any
    ) -> None:
        super().__init__(address, service=RELAY, key=setting, **access)
        self._uri, self._call_s, self._fetch_s = uri, patience_s + HOLD_S, fetch_s
        self._slots = threading.Semaphore(_PIECES_IN_FLIGHT)
        self._failure = 0.0, ""  # when a request last failed, and why

    def get(self, key: str, limit: int) -> bytes:
        return self._read(_Kind.KIND_WHOLE, key, 0, limit).data

    def read_into(self, key: str, offset: int, out: np.ndarray) -> None:
        for at in range(0, len(out), PIECE_BYTES):
            piece = out[at : at + PIECE_BYTES]
            data = self._read(_Kind.KIND_RANGE, key, offset + at, len(piece)).data
            if len(data) != len(piece):
                raise StoreError(f"The relay at {self.address} gave {len(data):,} bytes of {key}, not {len(piece):,}.")
            piece[:] = np.frombuffer(data, np.uint8)

    def list(self, prefix: str) -> Iterator[Listed]:
        found = self._read(_Kind.KIND_LIST, prefix, 0, MOST_LISTED).objects
        return (Listed(item.key, item.size, item.modified_s) for item in found)

    def news(self, known: str, wait_s: float) -> str:
        request = pb.NewsRequest(uri=self._uri, known=known, wait_s=wait_s)
        return self.call("News", request, self._call_s).value

    def _read(self, kind: Any, key: str, offset: int, length: int) -> pb.RelayReply:
        request = pb.RelayRequest(uri=self._uri, kind=kind, key=key, offset=offset, length=length)
        deadline = time.monotonic() + self._fetch_s
        while (reply := self._ask(request)).pending:
            if time.monotonic() > deadline:
                raise StoreError(f"The relay at {self.address} did not fetch {key} within {self._fetch_s:.3g} s.")
        return reply

    def _ask(self, request: pb.RelayRequest) -> pb.RelayReply:
        if request.length < _SMALL_BYTES:
            return self.call("Read", request, self._call_s)
        queued_at = time.monotonic()
        with self._slots:  # each holder's call has a deadline
            failed_at, why = self._failure
            if failed_at > queued_at:  # else every request in the queue would wait out a frozen relay in turn
                raise StoreError(why)
            try:
                return self.call("Read", request, self._call_s)
            except StoreError as error:
                self._failure = time.monotonic(), str(error)
                raise
