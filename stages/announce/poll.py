"""No announcements: generators look at the log."""

import time
from copy import copy
from typing import TYPE_CHECKING, Self

from refit.pipeline.contracts.announcer import Announcer
from refit.pipeline.runtime.checks import seconds
from refit.pipeline.store import SharedReads

if TYPE_CHECKING:
    from refit.pipeline.contracts.context import Context

_PATIENCE = 1 / 5  # of the time for which nothing has been new: the most that backing off adds to a wait


class PollAnnounce(Announcer):
    """Needs no server. A waiting generator looks at the log every `interval_s`.

    While nothing is new it looks less often, down to every `max_interval_s`. Behind a relay, the relay wakes it.
    """

    _relay: SharedReads | None = None
    _unchanged: tuple[int, float] | None = None  # the newest entry's number, and since when it has been waited on
    max_interval_s = 1.0

    def __init__(self, interval_s: float = 0.1, max_interval_s: float = 1.0) -> None:
        self.interval_s = seconds("announce.interval_s", interval_s)
        self.max_interval_s = seconds("announce.max_interval_s", max_interval_s)

    def bind(self, context: "Context") -> Self:
        if not isinstance(context.catalog, SharedReads):
            return self  # so that whoever made a subclass's instance sees what it records
        bound = copy(self)
        bound._relay = context.catalog
        return bound

    def wait(self, after: int, timeout_s: float) -> None:
        if self._relay and self._relay.stamp(max(timeout_s, 0)) is not None:
            return
        if self._unchanged is None or self._unchanged[0] != after:
            self._unchanged = after, time.monotonic()
        backed_off_s = min((time.monotonic() - self._unchanged[1]) * _PATIENCE, self.max_interval_s)
        time.sleep(max(0.0, min(max(self.interval_s, backed_off_s), timeout_s)))
