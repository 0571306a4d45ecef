"""What an operator has marked in a history: the version at which followers are held, and those that are pinned.

Stores cannot overwrite, so each change creates the next numbered record, which holds the whole state. Of two changes
at once one wins that number, and the other is made again on top of it.
"""

import logging
import math
import threading
import time
from collections.abc import Callable

import msgspec

from refit.pipeline.errors import ConflictError, FormatError, IntegrityError, MissingError
from refit.pipeline.history import keys
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.log import Log
from refit.pipeline.history.manifest import check_entry, parse

MARKS, CLEANING = f"{keys.ROOT}marks/", f"{keys.ROOT}cleaning/"
FORMAT = 1
MAX_BYTES = 4 << 20
_RELIST_S = 10  # trying the next number cannot show that the history was replaced
_TRIES = 16


class Marked(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    hold: Entry | None = None  # whoever follows the newest version serves this one instead
    pins: tuple[Entry, ...] = ()
    time_s: float = 0  # of the change, since the epoch

    @property
    def kept(self) -> list[int]:
        """The numbers of the entries that clean-up must leave readable."""
        return [entry.number for entry in (self.hold, *self.pins) if entry]


class Marks:
    """The marks of the history that has this log."""

    def __init__(self, log: Log) -> None:
        self._log, self._store, self._lock = log, log.store, threading.RLock()
        self._known = 0, Marked(), 0.0  # the newest record's number and content, and when the folder was last listed
        self._asked_at = -math.inf
        self._resets = 0  # the log's, at that listing

    @property
    def known(self) -> Marked:
        """The state as it was last read. This never waits for the store."""
        return self._known[1]

    def read(self, max_age_s: float = 0) -> Marked:
        """The state, as it was at most `max_age_s` ago. While it does not change, asking costs one request."""
        with self._lock:
            (number, marked, listed_at), now = self._known, time.monotonic()
            resets = self._log.resets
            doubtful = number and resets != self._resets  # the history may have been begun again
            if now - self._asked_at < max_age_s and not doubtful:
                return marked
            if doubtful or (number and now - listed_at > _RELIST_S) or self._exists(number + 1):
                number = max(self._log.numbers(MARKS), default=0)
                self._known = number, self._record(number) if number else Marked(), now
                self._resets = resets
            self._asked_at = now
            return self._known[1]

    def change(self, edit: Callable[[Marked], Marked]) -> Marked:
        """Store `edit(state)`, unless nothing changes. A damaged record is passed over, so this also repairs one."""
        for _ in range(_TRIES):
            numbers = self._log.numbers(MARKS)
            number, before = self._last_sound(numbers)
            top, after = max(numbers, default=0), edit(before)
            if after == before and number == top:
                return before
            after = msgspec.structs.replace(after, time_s=time.time())
            if len(data := msgspec.json.encode(after)) > MAX_BYTES:
                raise ConflictError(f"{self._store.uri} has {len(before.pins):,} pins, and no room for more.")
            try:
                self._store.put(keys.numbered(MARKS, top + 1), [data])
            except ConflictError:
                continue
            return after
        raise ConflictError(f"Others keep changing the hold and the pins of {self._store.uri}. Try again.")

    def raise_floor(self, floor: int) -> None:
        """Raise the log's floor for clean-up, unless an entry that it would remove has just been marked.

        Clean-up writes its intent and then reads the marks; an operator writes a mark and then calls `doomed`. So at
        least one of the two sees the other, and gives way.
        """
        self._store.put(keys.numbered(CLEANING, floor), [msgspec.json.encode({"format": FORMAT})])
        marked = any(self._log.floor <= number < floor for number in self.read().kept)
        if not marked:
            self._log.raise_floor(floor)
        self._store.delete([keys.numbered(CLEANING, floor)])
        if marked:
            raise ConflictError(f"A version of {self._store.uri} was pinned or held meanwhile. Nothing was deleted.")

    def doomed(self, number: int) -> bool:
        """Whether clean-up has removed that entry, or is about to."""
        return max(self._log.numbers(CLEANING), default=0) > number or self._log.refresh_floor() > number

    def _last_sound(self, numbers: list[int]) -> tuple[int, Marked]:
        for number in reversed(numbers):
            try:
                return number, self._record(number)
            except (MissingError, IntegrityError) as error:
                logging.getLogger("refit").warning("Going on from the hold and the pins as they were before: %s", error)
        return 0, Marked()

    def _exists(self, number: int) -> bool:
        try:
            self._store.get(keys.numbered(MARKS, number), MAX_BYTES)  # unlike `size`, one request, and a relay's too
        except MissingError:
            return False
        except IntegrityError:
            pass
        return True

    def _record(self, number: int) -> Marked:
        key = keys.numbered(MARKS, number)
        where = f"{self._store.uri}/{key}"
        try:
            marked = parse(self._store.get(key, MAX_BYTES), Marked, where)
            for entry in filter(None, (marked.hold, *marked.pins)):
                check_entry(entry, where)
        except IntegrityError as error:
            raise IntegrityError(f"{error} To write it anew, run `refit rollback` with version= or release=.") from None
        if marked.format > FORMAT:
            raise FormatError(f"{where} is in format {marked.format}, and this release reads up to {FORMAT}.")
        return marked
