"""Read leases: on a stored version against clean-up, and on a source's memory against its next write."""

import weakref
from functools import partial
from typing import Self

from refit.pipeline.errors import MissingError
from refit.protos import control_pb2 as pb
from refit.stages.control.connection import Connection
from refit.stages.control.refresher import CALL_S, Refresher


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
