"""Waiting for a version by name, without reading the whole log to learn that it is not there yet."""

import time

from refit.pipeline.history import keys
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.history import History

_RECENT = 8  # entries that are always searched at once
_EXPECTED_S = 5.0


class NameSearch:
    """One wait, of up to `timeout_s`. Each entry is searched once.

    A name that continues the newest one's numbering is probably about to be published. Only a trainer that was
    restarted from an earlier step can have used it before, so old entries are left until it has failed to appear.
    """

    def __init__(self, history: History, name: str, timeout_s: float) -> None:
        self._history, self._name = history, name
        self._expected_until = time.monotonic() + min(_EXPECTED_S, timeout_s / 2)
        self._searched = -1  # the highest entry searched
        self._skipped_old = False

    def look(self, newest: Entry | None) -> Entry | None:
        if newest is None or newest.number < self._searched:  # the history has been begun again
            self._searched = -1
        if newest is None:  # another tool's versions may be known by name only, to its server
            return self._history.find(self._name)
        above, expected = self._searched, time.monotonic() < self._expected_until
        if self._skipped_old and not expected:
            above, self._skipped_old = -1, False
        elif above < 0 and expected and keys.comes_after(self._name, newest.version):
            above, self._skipped_old = newest.number - _RECENT, True
        self._searched = newest.number
        return self._history.find(self._name, newest, above)
