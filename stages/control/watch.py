"""The client's end of the stream of announcements."""

import threading
from typing import Any

import grpc

from refit.pipeline.errors import RefitError
from refit.protos import control_pb2 as pb
from refit.stages.control.connection import Connection
from refit.stages.control.refresher import COURTESY_S, RETRY_S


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
