"""Staging in the background, for a host that chooses when to install.

Ranks must make their stages and installs in one order, though two threads make them. So the leader decides both
under one lock, and each thread hears the decision on a channel of its own.
"""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal

from refit.pipeline.errors import ConfigError, ConflictError, DeadlineError, RefitError, log
from refit.pipeline.graph.runner import Session
from refit.pipeline.history import keys
from refit.pipeline.history.format import Entry
from refit.pipeline.history.history import IDLE_MARKS_S, Heads
from refit.pipeline.runtime.report import InstallReport
from refit.pipeline.runtime.threads import Turns, backoff_s
from refit.pipeline.subscribing.transaction import LiveWeights, Update

_REPLACEMENTS = 8  # of one update that the host has not taken; each reads the whole way from the weights again
_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 5.0


class Follower(AbstractContextManager["Follower"]):
    """Made by `subscriber.follow`. The weights change only inside `install`, which every rank calls together."""

    def __init__(
        self, session: Session, live: LiveWeights, turns: Turns, stage: Callable[[], Update | None], max_lag: int | None
    ) -> None:
        if max_lag is not None and (type(max_lag) is not int or max_lag < 0):
            raise ConfigError(f"follow: max_lag is {max_lag!r}; it must be a number of versions from 0 up, or None.")
        self._live, self._history, self._announcer = live, live.history, session.announcer
        self._turns, self._stage_newest, self._max_lag, self._session = turns, stage, max_lag, session
        group, self._timeout_s = session.context.group, session.context.timeout_s
        self._background_ranks, self._host_ranks = group.channel("follow"), group.channel("visit")
        self._nap_s = min(1.0, self._timeout_s / 4)
        self._lock = threading.RLock()  # entered directly: a signal inside `Condition.__enter__` would leave it held
        self._state = threading.Condition(self._lock)
        self._update: Update | None = None
        self._closing = self._stopped = False
        # These count only on the leader.
        self._staging = self._claimed = False  # `_claimed` while the host installs, so that nothing is staged
        self._wanted = False  # the host came while an update was being staged, so that one waits for it
        self._replaced = 0  # how often the staged update was replaced by a newer one since the host last took one
        self._error: Exception | None = None
        self._hurry = False  # the host is waiting, so the pause after a failure is cut short
        self._thread = threading.Thread(target=self._run, name="refit-follow", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._closing or self._stopped

    @property
    def ready(self) -> bool:
        """Whether this rank has an update staged. Ranks may differ for a moment, so it must not decide their calls."""
        return self._usable() and not self._staging

    def install(self) -> InstallReport | None:
        """Install what is staged; None if nothing is. A failure in the background is raised here, and is retried.

        With `max_lag`, it also asks the store for the newest version, and returns only once the weights are at most
        that many versions behind it.
        """
        if self._closing:
            raise ConfigError("This follower is closed.")
        self._session.check_open()
        self._release()  # an interrupt may have ended the last call before it could
        self._host_ranks.agree("follow", self._notice_move, self._recheck_if_moved, patience=2)
        deadline, report, bounded = time.monotonic() + self._timeout_s, None, self._max_lag is not None
        newest, held = self._host_ranks.leader("follow", self._history.heads, patience=2) if bounded else (None, None)

        def behind() -> bool:
            if newest and held and (still := self._history.heads().held):  # a rollback allows no lag
                self._history.refuse_outdated_hold("follow", newest)
                return not self._live.serves(still)
            return newest is not None and not self._within_lag(newest, installed=report is not None)

        while True:
            try:
                if not self._host_ranks.leader("follow", lambda: self._claim(behind(), deadline), patience=2):
                    return report
                report = self._take() or report
            finally:
                self._release()
            if newest is None or not self._host_ranks.leader("follow", behind, patience=2):
                return report

    def close(self) -> None:
        """Stop on all ranks, and drop what is staged. The subscriber can then be used as before."""
        if self._session.forked:
            return
        with self._lock:
            self._closing = True
            self._state.notify_all()
        self._thread.join(self._timeout_s + 2 * self._nap_s)
        if self._thread.is_alive():
            log.warning("The follower was still staging after %g s (timeout_s), and was abandoned.", self._timeout_s)

    def __exit__(self, *error: object) -> None:
        self.close()

    # The host's thread.

    def _notice_move(self) -> bool:
        return not self._staging and self._turns.take(self._live.notice_move)  # staging looks for itself

    def _recheck_if_moved(self, moved: list[bool]) -> None:
        """On the leader: have the background thread read weights that any rank found in new memory."""
        if not any(moved):
            return
        if not moved[0]:
            self._turns.take(self._live.mark_lost)
        if self._max_lag is not None:  # their lag is not known until then
            with self._lock:
                self._state.wait_for(
                    lambda: not self._live.verified.maybe_lost or self.ready or self._error or self.closed,
                    self._timeout_s,
                )

    def _within_lag(self, newest: Entry, installed: bool) -> bool:
        """The weights may be past `newest` only if this call has `installed` something that came after it."""
        entry = self._live.entry
        if entry is None or not self._live.serves(entry):
            return False
        lag = newest.number - entry.number
        near = lag <= (self._max_lag or 0) and (lag > 0 or installed)
        return entry == newest or (near and (entry.foreign or self._history.log.has(keys.LOG, entry)))

    def _claim(self, behind: bool, deadline: float) -> bool:
        """On the leader: whether to install now. If so, nothing more is staged until `_release`."""
        with self._lock:
            if behind and not self.ready:
                self._error, self._wanted, self._hurry = None, True, True  # the host waits, so it gets a fresh try
                self._state.notify_all()
                self._state.wait_for(lambda: self.ready or self._error or self.closed, deadline - time.monotonic())
            if self.closed:
                raise ConfigError("This follower is closed.")
            if behind and not self._error and time.monotonic() >= deadline:
                raise DeadlineError(
                    f"follow: after {self._timeout_s:g} s (timeout_s) the weights, at "
                    f"{entry.version if (entry := self._live.entry) else 'no version'}, are still more than "
                    f"{self._max_lag} behind the newest version in {self._history.uri}. Staging goes on; "
                    "call install again."
                )
            if self.ready:
                self._claimed, self._wanted, self._replaced = True, False, 0
                return True
            self._wanted |= self._staging
            error, self._error = self._error, None
            if error:
                raise error
            return False

    def _take(self) -> InstallReport | None:
        """Every rank has its turn before any installs, so none can be told to stage again first."""
        with self._lock:  # this rank's thread may be a moment behind the leader's
            self._state.wait_for(lambda: not self._staging, self._timeout_s)
            update, self._update = None if self._staging else self._update, None

        def staged() -> Update:
            if update is None:
                raise RefitError("follow: the ranks did not all stage the update. Call install again.")
            return update

        try:
            return self._turns.take(lambda: self._host_ranks.each("follow", staged).install())
        except ConflictError as error:  # the engine is serving, and the cure is to stage again
            log.warning("%s", error)
            return None
        finally:
            if update:
                update.discard()

    def _release(self) -> None:
        with self._lock:
            if self._claimed:
                self._claimed = False
                self._state.notify_all()

    # The background thread.

    def _run(self) -> None:
        failures = 0
        try:
            while True:
                try:
                    order = self._background_ranks.agree("follow", lambda: self._closing, self._decide, patience=2)
                    if order == "stop":
                        return
                    if order == "stage":
                        self._stage()
                    failures = 0
                except Exception as error:
                    if self._closing:
                        return
                    failures += 1
                    self._failed(error, failures)
        finally:
            with self._lock:
                self._stopped, self._staging, self._update = True, False, None
                self._state.notify_all()

    def _decide(self, closing: list[bool]) -> Literal["stage", "rest", "stop"]:
        """On the leader. Returns within a nap, so that the other ranks can tell it from one that has died."""
        with self._lock:
            free = any(closing) or self._state.wait_for(lambda: self._closing or not self._parked(), self._nap_s)
            if any(closing) or self._closing:
                return "stop"
        if not free:
            self._history.marks.read(IDLE_MARKS_S)  # so that `_usable` learns of a rollback
            return "rest"
        heads = self._history.poll_heads()
        newest, current = heads.newest, heads.current
        with self._lock:
            if self._parked():
                return "rest"
            if current and (current != self._update.entry if self._update else not self._live.serves(current)):
                self._staging, self._replaced = True, self._replaced + (self._update is not None)
                return "stage"
            self._error = None
        self._announcer.wait(newest.number if newest else -1, self._nap_s)
        return "rest"

    def _parked(self) -> bool:
        """Whether the background thread must wait for the host before it stages again."""
        return self._claimed or (self._usable() and (self._wanted or self._replaced >= _REPLACEMENTS))

    def _usable(self) -> bool:
        """Whether there is an update, and no rollback to another version is known."""
        update, held = self._update, Heads.of(self._history.log.head, self._history.marks.known).held
        return update is not None and held in (None, update.entry)

    def _stage(self) -> None:
        with self._lock:
            self._staging, self._update = True, None
        update = self._stage_newest()
        with self._lock:
            self._staging, self._update, self._error = False, update, None
            self._state.notify_all()

    def _failed(self, error: Exception, failures: int) -> None:
        retry_s = backoff_s(failures, _FIRST_RETRY_S, min(_LAST_RETRY_S, self._timeout_s / 4))
        if failures == 1:
            log.warning("Following %s failed, and is being retried: %s", self._history.uri, error)
        with self._lock:
            self._staging, self._error, self._hurry = False, error, False
            self._state.notify_all()
            self._state.wait_for(lambda: self._closing or self._hurry, retry_s)
