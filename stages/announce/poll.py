"""The announce stage's base class, and its default, in which generators look at the log."""

import ctypes
import math
import os
import select
import time
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Self

from refit.pipeline.errors import ConfigError, seconds
from refit.pipeline.history import keys
from refit.pipeline.history.format import Draft, Entry
from refit.pipeline.stage import Context, GeneratorState, Reserved, Stage
from refit.pipeline.store import SharedReads

_BACKOFF_SHARE = 1 / 5  # the pause between looks grows to this share of the time for which nothing has been new
_GLANCE_S, _GLANCE_SHARE = 0.01, 0.01  # between checks of a folder; and the most of the time that they may take
_LIBC, _IN_CREATE = ctypes.CDLL(None), 0x100


class Announcer(Stage):
    """Tells generators that there is a new version, and may tell the publisher what they serve.

    The log is the truth and announcements only save polling, so a method that cannot reach its server should not
    raise unless it says so. Only `__call__` and `wait` are required, and only leaders call any but `reserved`.

    A publisher calls, at each step:
    1. `reserved(draft)`, on every rank, before the diff.
    2. `__call__(entry)`, after the commit.
    3. `standings()`, in `publisher.wait` and in the background.
    4. `leased()` before each clean-up and `release(below)` after it, in the background.

    A generator calls, for each version:
    1. `wait(after, timeout_s)`, between looks at the log.
    2. `lease(entry)`, around the reading.
    3. `acknowledge(state)`, after the install or its failure.
    """

    slot = "announce"

    def reserved(self, draft: Draft) -> Reserved | None:
        """Every rank asks before it stages `draft`, a delta if it can be one. Raises if that cannot be announced."""
        return None

    def __call__(self, entry: Entry) -> None:
        """Say that `entry` is committed."""

    def wait(self, after: int, timeout_s: float) -> None:
        """Return once the log may have an entry numbered above `after`, and within `timeout_s` in any case."""
        raise NotImplementedError

    def acknowledge(self, state: GeneratorState) -> None:
        """Say what this generator serves: when it opens, and after each install or failure."""

    def lease(self, entry: Entry) -> AbstractContextManager[object]:
        """Keep clean-up away from `entry`, and from all that it is rebuilt from, while it is being read."""
        return nullcontext()

    def leased(self) -> Collection[int]:
        """The numbers of entries under a lease. `StoreError` if that cannot be known: clean-up then waits."""
        return ()

    def release(self, below: int) -> None:
        """Say that clean-up has removed the entries numbered under `below`."""

    def standings(self) -> Sequence[GeneratorState]:
        """Every generator of this run."""
        raise ConfigError(
            "Only the control plane knows what generators serve. Run `refit serve`, and give both sides "
            "announce=grpc control.address=HOST:PORT."
        )


class PollAnnounce(Announcer):
    """Needs no server. A waiting generator looks at the log every `interval_s`.

    While nothing is new it looks less often, down to every `max_interval_s`. Behind a relay, the relay wakes it.
    In a folder, it wakes as soon as the next entry's file can be seen.
    """

    _relay = SharedReads()
    _unchanged: tuple[int, float] | None = None  # the newest entry's number, and since when it has been waited on
    _folder: str | None = None  # of the history, if that is in one
    _woken_after: int | None = None  # the newest entry's number, when the file of the next was last seen
    _stat_s = math.inf  # the least time that a check for a file has taken
    max_interval_s = 1.0

    def __init__(self, interval_s: float = 0.1, max_interval_s: float = 1.0) -> None:
        self.interval_s = seconds("announce.interval_s", interval_s)
        self.max_interval_s = seconds("announce.max_interval_s", max_interval_s)

    def bind(self, context: Context) -> Self:
        bound = self.with_context(context)
        bound._relay = SharedReads.of(context.catalog)
        bound._folder = context.catalog.uri if os.path.isabs(context.catalog.uri) else None
        return bound

    def wait(self, after: int, timeout_s: float) -> None:
        if self._relay.stamp(max(timeout_s, 0)) is not None:
            return
        if self._unchanged is None or self._unchanged[0] != after:
            self._unchanged = after, time.monotonic()
        backed_off_s = min((time.monotonic() - self._unchanged[1]) * _BACKOFF_SHARE, self.max_interval_s)
        pause_s = max(0.0, min(max(self.interval_s, backed_off_s), timeout_s))
        if self._folder and after != self._woken_after:  # a file that proved to be no entry must not wake it again
            if self._appears(os.path.join(self._folder, keys.numbered(keys.LOG, max(after + 1, 1))), pause_s):
                self._woken_after = after
        else:
            time.sleep(pause_s)

    def _appears(self, path: str, timeout_s: float) -> bool:
        """Whether the file appears in time. NFS may miss it, answering from its cache; the next look then finds it."""
        deadline = time.monotonic() + timeout_s
        while (start := time.monotonic()) < deadline:
            if os.path.exists(path):
                return True
            self._stat_s = min(self._stat_s, time.monotonic() - start)
            _nap(min(max(_GLANCE_S, self._stat_s / _GLANCE_SHARE), deadline - start), os.path.dirname(path))
        return False


@cache
def _inotify() -> int:
    """One descriptor for the process, since Linux allows each user only a few. It is -1 if there is none."""
    return _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if hasattr(_LIBC, "inotify_init1") else -1


def _nap(seconds: float, folder: str) -> None:
    """Sleep. Linux cuts that short when this host adds a file to `folder`, but it hears nothing of other hosts."""
    notices = select.poll()
    if _inotify() >= 0 and _LIBC.inotify_add_watch(_inotify(), os.fsencode(folder), _IN_CREATE) >= 0:
        notices.register(_inotify())
    if notices.poll(1000 * seconds):
        with suppress(BlockingIOError):  # another thread has taken the notices
            os.read(_inotify(), 1 << 16)
