"""Staging in the background, for a host that chooses when to install.

Ranks must make their stages and installs in one order, though two threads make them. So the leader decides both
under one lock, and each thread hears the decision on a channel of its own.
"""

import logging
import os
import threading
import time
from enum import Enum, auto
from typing import TYPE_CHECKING, Self

from refit.pipeline.errors import ConfigError, ConflictError, DeadlineError, RefitError
from refit.pipeline.runtime.report import InstallReport

if TYPE_CHECKING:
    from refit.pipeline.subscribing.subscriber import Subscriber, Update

log = logging.getLogger("refit")

_REPLACEMENTS = 8  # of one update that the host has not taken; each reads the whole way from the weights again
_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 5.0


class _Order(Enum):
    STAGE = auto()
    REST = auto()
    STOP = auto()


class Follower:
    """Made by `subscriber.follow`. The weights change only inside `install`, which every rank calls together."""

    def __init__(self, subscriber: "Subscriber", max_lag: int | None = None) -> None:
        if max_lag is not None and (type(max_lag) is not int or max_lag < 0):
            raise ConfigError(f"follow: max_lag is {max_lag!r}; it must be a number of versions from 0 up, or None.")
        self._subscriber, self._max_lag, self._pid = subscriber, max_lag, os.getpid()
        self._history, self._live, self._announcer = (
            subscriber._history,
            subscriber._live,
            subscriber._session.announcer,
        )
        group, self._timeout_s = subscriber._context.group, subscriber._context.timeout_s
        self._orders, self._visits = group.channel("follow"), group.channel("visit")
        self._nap_s = min(1.0, self._timeout_s / 4)
        self._using = threading.Lock()  # held by whichever thread stages or installs on this rank
        self._state = threading.Condition()
        self._update: Update | None = None
        self._closing = self._stopped = False
        # These count only on the leader.
        self._staging = self._claimed = False
        self._wanted = False  # the host came while an update was being staged, so that one waits for it
        self._replaced = 0
        self._error: Exception | None = None
        self._hurry = False
        self._thread = threading.Thread(target=self._run, name="refit-follow", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._closing or self._stopped

    @property
    def ready(self) -> bool:
        """Whether this rank has an update staged. Ranks may differ for a moment, so it must not decide their calls."""
        return self._update is not None and not self._staging

    def install(self) -> InstallReport | None:
        """Install what is staged; None if nothing is. A failure in the background is raised here, and is retried.

        With `max_lag`, it also asks the store for the newest version, and returns only once the weights are at most
        that many versions behind it.
        """
        if self._closing:
            raise ConfigError("This follower is closed.")
        if os.getpid() != self._pid:
            raise ConfigError("A follower's thread does not survive a fork. Open the subscriber in the child process.")
        deadline, report = time.monotonic() + self._timeout_s, None
        least = None if self._max_lag is None else self._visits.agree("follow", lambda: None, self._least, patience=2)
        while True:
            try:
                if not self._visits.agree("follow", lambda: None, lambda _: self._claim(least, deadline), patience=2):
                    return report
                report = self._take() or report
            finally:
                self._release()
            if not self._behind(least):
                return report

    def close(self) -> None:
        """Stop on all ranks, and drop what is staged. The subscriber can then be used as before."""
        with self._state:
            self._closing = True
            self._state.notify_all()
        self._thread.join(self._timeout_s + 2 * self._nap_s)
        if self._thread.is_alive():
            log.warning("The follower was still staging after %g s (timeout_s), and was abandoned.", self._timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # The host's thread.

    def _least(self, _: object) -> int | None:
        """The lowest entry that is within the bound."""
        newest = self._history.newest()
        return None if newest is None else newest.number - (self._max_lag or 0)

    def _behind(self, least: int | None) -> bool:
        return least is not None and (self._live.entry is None or self._live.entry.number < least)

    def _claim(self, least: int | None, deadline: float) -> bool:
        """On the leader: whether to install now. If so, nothing more is staged until `_release`."""
        with self._state:
            if self._behind(least) and not self.ready:
                self._error, self._wanted, self._hurry = None, True, True  # the host waits, so it gets a fresh try
                self._state.notify_all()
                self._state.wait_for(lambda: self.ready or self._error or self.closed, deadline - time.monotonic())
            if self.closed:
                raise ConfigError("This follower is closed.")
            if self._behind(least) and not self._error and time.monotonic() >= deadline:
                raise DeadlineError(
                    f"follow: after {self._timeout_s:g} s (timeout_s) the weights, at "
                    f"{self._subscriber.version or 'no version'}, are still more than {self._max_lag} behind the "
                    f"newest version in {self._history.uri}. Staging goes on; call install again."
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
        """Every rank holds its lock before any installs, so none can be told to stage again first."""
        updates: list[Update] = []

        def take() -> None:
            with self._state:  # this rank's thread may be a moment behind the leader's
                self._state.wait_for(lambda: not self._staging, self._timeout_s)
                if not self.ready or self._update is None:
                    raise RefitError("follow: the ranks did not all stage the update. Call install again.")
                self._using.acquire()
                updates.append(self._update)
                self._update = None

        try:
            self._visits.agree("follow", take, list)
            return updates[0].install()
        except ConflictError as error:  # the engine is serving, and the cure is to stage again
            log.warning("%s", error)
            return None
        finally:
            for update in updates:
                update.discard()
                self._using.release()

    def _release(self) -> None:
        with self._state:
            if self._claimed:
                self._claimed = False
                self._state.notify_all()

    # The background thread.

    def _run(self) -> None:
        retry_s = _FIRST_RETRY_S
        try:
            while True:
                try:
                    order = self._orders.agree("follow", lambda: self._closing, self._decide, patience=2)
                    if order is _Order.STOP:
                        return
                    if order is _Order.STAGE:
                        self._stage()
                    retry_s = _FIRST_RETRY_S
                except Exception as error:
                    if self._closing:
                        return
                    self._failed(error, retry_s)
                    retry_s = min(2 * retry_s, _LAST_RETRY_S)
        finally:
            with self._state:
                self._stopped, self._staging, self._update = True, False, None
                self._state.notify_all()

    def _decide(self, closing: list[bool]) -> _Order:
        """On the leader. Returns within a nap, so that the other ranks can tell it from one that has died."""
        with self._state:
            free = any(closing) or self._state.wait_for(lambda: self._closing or not self._parked(), self._nap_s)
            if any(closing) or self._closing:
                return _Order.STOP
        if not free:
            return _Order.REST
        newest = self._history.newest()
        with self._state:
            if self._parked():
                return _Order.REST
            if newest and (newest.number != self._update._number if self._update else newest != self._live.entry):
                self._staging, self._replaced = True, self._replaced + (self._update is not None)
                return _Order.STAGE
            self._error = None
        self._announcer.wait(newest.number if newest else -1, self._nap_s)
        return _Order.REST

    def _parked(self) -> bool:
        return self._claimed or (self._update is not None and (self._wanted or self._replaced >= _REPLACEMENTS))

    def _stage(self) -> None:
        with self._state:
            self._staging, self._update = True, None
        if not self._using.acquire(timeout=self._timeout_s):
            raise DeadlineError(f"follow: an install has been running for over {self._timeout_s:g} s (timeout_s).")
        try:
            update = self._subscriber.stage()
        finally:
            self._using.release()
        with self._state:
            self._staging, self._update, self._error = False, update, None
            self._state.notify_all()

    def _failed(self, error: Exception, retry_s: float) -> None:
        if retry_s == _FIRST_RETRY_S:
            log.warning("Following %s failed, and is being retried: %s", self._history.uri, error)
        with self._state:
            self._staging, self._error, self._hurry = False, error, False
            self._state.notify_all()
            self._state.wait_for(lambda: self._closing or self._hurry, min(retry_s, self._timeout_s / 4))
