"""A thread that keeps something current on a server, so that a server in trouble holds no caller up."""

import logging
import threading
from collections.abc import Callable

from refit.pipeline.errors import RefitError
from refit.stages.control.connection import Connection

log = logging.getLogger("refit.control")

RETRY_S = 0.5
CALL_S = 5.0  # the deadline of a call that nothing depends on
COURTESY_S = 2.0  # how long a caller waits for the thread, unless the server is known not to answer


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
