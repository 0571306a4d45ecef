"""Which version servers should hold, and the loop that keeps one server on it with no operator."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

from refit.pipeline.errors import (
    ConfigError,
    DeadlineError,
    FormatError,
    MissingError,
    RefitError,
    StoreError,
    WeightsError,
    log,
    whole_number,
)
from refit.pipeline.history.format import Entry
from refit.pipeline.history.history import Heads, History
from refit.pipeline.history.keys import version_name
from refit.pipeline.runtime.threads import backoff_s
from refit.pipeline.stage import AnnounceSlot
from refit.stages.engines.servers.http import UnreachableError
from refit.stages.engines.servers.updater import Installed, ServerUpdater, Serving, WithdrawnError

CHECK_S = 2.0  # between looks at a server that is current, which is how a restart or a sleep is noticed
WATCH_S = 0.5  # the longest wait between looks at the history
MOST_BACKOFF_S = 30.0
PROBE_S = 5.0
MOST_NAMES = 1024  # that requests have asked for, and whose numbers are remembered


class Wanted:
    """The entry that servers should hold: the one named, or else a rollback's, or the newest. Any thread may call it.

    With `every`, only entries whose number is a multiple of it count, and the first entry until there is one.
    `on_change` is called by whichever thread's look finds that the history has changed.
    """

    def __init__(
        self,
        history: History,
        version: str | None = None,
        every: int | None = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        if version is not None and every is not None:
            raise ConfigError("follow: version= holds one version, and every= moves on. Give only one of them.")
        self.named = None if version is None else version_name(version, history.uri)
        self.every = None if every is None else whole_number("every", every)
        self.history, self.heads, self._on_change = history, Heads(None, None), on_change
        self.entry: Entry | None = None  # as of the last look
        self._numbers: dict[str, int | None] = {}  # by name, as of `heads`
        self._read_at = -math.inf  # when the last look that skipped no request began
        self._unreadable: Exception | None = None  # why the last look of `watch` failed
        self._lock = threading.Lock()

    def __call__(self) -> Entry | None:
        """Look at the store, in the cheap way that may be a moment late."""
        with self._lock:
            if self.history.poll_heads() != self.heads:
                self._read()  # polling may see a new version before the rollback that preceded it
            return self.entry

    def watch(self, wait: Callable[[int, float], None], stopping: threading.Event) -> None:
        """Look whenever there may be news, until `stopping` is set. `wait` is an announcer's."""
        while not stopping.is_set():
            newest = self.heads.newest
            with suppress(RefitError):
                wait(newest.number if newest else -1, WATCH_S)
            try:
                self()
                self._unreadable = None
            except Exception as error:  # each follower meets it, and decides whether to go on
                self._unreadable = error
                stopping.wait(1)

    def last(self) -> Entry | None:
        """What `watch` last found, or the error that it met."""
        if error := self._unreadable:
            raise error.with_traceback(None)
        return self.entry

    def number_of(self, version: str, since: float) -> int | None:
        """The place in the log from which on an entry is `version` or later. None if it has yet to be published.

        It comes from a look that began after the time `since`, because a trainer may just have used the name again.
        """
        version = version_name(version, self.history.uri)
        with self._lock:
            if self._read_at < since:
                self._read()
            if version not in self._numbers:
                if len(self._numbers) >= MOST_NAMES:
                    self._numbers.clear()
                found = self.history.find(version, self.heads.newest) or self.history.outlived_by(version)
                self._numbers[version] = found.number if found else None
            return self._numbers[version]

    def rolled_back(self, staged: Entry) -> bool:
        """The last look before a pause: whether a rollback now wants another entry than `staged`."""
        if self.named or self.history.held_elsewhere(staged) is None:
            return False
        with self._lock:
            self._read()
            return self.entry != staged

    def _read(self) -> None:
        began, heads = time.monotonic(), self.history.heads()
        if self.heads.newest and not heads.newest:
            raise StoreError(
                f"The history in {self.history.uri} has vanished: it had {self.heads.newest.version}, and is now "
                "empty. Is its folder still mounted?"
            )
        if heads != self.heads:
            self.entry, self.heads, self._numbers = self._choose(heads), heads, {}
            self._on_change()
        self._read_at = began

    def _choose(self, heads: Heads) -> Entry | None:
        if self.named:
            found = self.history.find(self.named, heads.newest) or self.entry  # servers may outlast its objects
            if not found and (oldest := self.history.outlived_by(self.named)):
                raise ConfigError(
                    f"{self.named} is no longer in {self.history.uri}: the oldest kept is {oldest.version}."
                )
            return found
        if heads.current is None or self.every is None:
            return heads.current
        multiple = heads.current.number - heads.current.number % self.every
        if self.entry and multiple <= self.entry.number < heads.current.number:
            return self.entry
        for number in (multiple, max(multiple, self.history.log.floor, 1)):  # only a seed is numbered 0
            with suppress(MissingError):
                return self.history.log.entry(number)
        return heads.current


class ServerFollower:
    """`turn` is held around the pause for an entry, and raises `WithdrawnError` if that is not to be installed now.

    A server that holds a verified version stays ready while newer ones fail to arrive, for `max_stale_s` (None is for
    ever). With 0 it stops being ready as soon as a version is known to have failed.
    """

    def __init__(
        self,
        updater: ServerUpdater,
        wanted: Wanted,
        max_stale_s: float | None = 0,
        turn: Callable[[Entry], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.updater, self.wanted, self.max_stale_s, self._turn = updater, wanted, max_stale_s, turn
        self.url = updater.server.url
        self.announcer: AnnounceSlot | None = None  # its lease keeps clean-up away from an entry that is being read
        self.news = threading.Event()  # set it when another entry may be wanted, to have the next step at once
        self.reached: Entry | None = None  # the last entry that the server was brought to
        self.served: Entry | None = None  # the same, while the server is known to hold it still
        self.problem: str | None = None  # why the last attempt failed
        self.answered_at: float | None = None
        self.unreachable = True
        self.went_back_to: list[int] = []  # the number of each earlier entry, noted before it is installed
        self._heading_for: Entry | None = None
        self._serving = Serving(None, "The engine has not answered yet.")  # as of the last step
        self._behind_since: float | None = None

    @property
    def stale_s(self) -> float:
        """For how long a newer version has been known, or the history or the server has not answered."""
        since = self._behind_since
        return 0.0 if since is None else time.monotonic() - since

    @property
    def lag(self) -> int:
        wanted, reached = self.wanted.entry, self.reached
        if wanted is None or wanted == self.served:
            return 0
        return max(1, abs(wanted.number - reached.number)) if reached else 1

    def shortfall(self, version: str, number: int | None) -> str | None:
        """Why the server does not hold `version`, the entry of that `number`, or a later one. None if it does."""
        served, heading_for, (newest, held) = self.served, self._heading_for, self.wanted.heads
        if number is not None and served and newest and number <= served.number <= newest.number:
            # If the history was deleted and begun again, its numbers now mean other weights.
            outdated = newest.run and served.number >= newest.run.first and served.run != newest.run
            going_back = heading_for and heading_for.number < number
            if not (outdated or going_back):
                return None
        reasons = [f"The server holds {served.label if served else 'no version'}, and not {version} or a later one."]
        if number is None:
            reasons.append(f"{version} is not published, or a trainer has since resumed from before it.")
        elif held and held.number < number:
            reasons.append(f"A rollback holds it at {held.label}.")
        return " ".join([*reasons, *filter(None, [self.problem])])

    def run(self, observe: Callable[[Installed | RefitError | None], None], patient: bool = False) -> None:
        """Follow until `stop`, and give `observe` the outcome of each step.

        Unless it is `patient`, it gives up on a server that has never answered within the server's `timeout_s`.
        """
        timeout_s, stopped = self.updater.server.timeout_s, self.updater.stop.is_set
        deadline, failures = time.monotonic() + timeout_s, 0
        try:
            while not stopped():
                try:
                    observe(self.step())
                    failures, rest_s = 0, CHECK_S
                except (ConfigError, WeightsError, FormatError):  # trying again cannot help
                    raise
                except RefitError as error:
                    away = isinstance(error, UnreachableError)
                    if away and not patient and self.answered_at is None and time.monotonic() > deadline:
                        raise DeadlineError(f"{error} Gave up after {timeout_s:g} s.") from None
                    failures += 1
                    observe(error)
                    if not away or failures % 30 == 1:
                        log.warning("%s Trying again.", error if self.url in str(error) else f"{self.url}: {error}")
                    rest_s = 1 if away else backoff_s(failures, 1, MOST_BACKOFF_S)
                self.news.wait(rest_s)
                self.news.clear()
            if failures and self.answered_at:  # an answer may have been lost in the pause, and there is no next step
                self.updater.try_to_settle()
        finally:
            if self.answered_at and (stopped() or self.reached is None):  # after a failure, it stays guarded
                self.updater.unfollow()

    def stop(self) -> None:
        """End `run`, from any thread. An install that is under way is finished, and the server resumed."""
        self.updater.stop.set()
        self.news.set()

    def step(self) -> Installed | None:
        """Bring the server to the wanted version, if it is awake and not there."""
        serving = self._look()
        if serving.version is None:
            self.updater.follow()
        if serving.version is None or serving.unready:
            self.updater.settle()
        entry, report = self._read(), None
        if entry and entry != self.served:
            self._behind_since = self._behind_since or time.monotonic()
            if serving.asleep:
                return None
            report = self._update(entry)
        self.problem = self._behind_since = self._heading_for = None
        return report

    def unready(self, ask: bool = True) -> str | None:
        """Why the server should get no traffic, if so. A version that is merely on its way is no reason.

        Without `ask`, it goes by the last step, which is at most a few seconds old.
        """
        problem = self.problem
        try:
            serving = self.updater.serving(PROBE_S) if ask else self._serving
        except RefitError as error:
            return str(error)
        if serving.unready or serving.version is None or self.served is None:
            behind = f"The engine {'has restarted or slept, and ' if self.reached else ''}has not caught up yet."
            return serving.unready or problem or (behind if self.wanted.entry else "Nothing has been published yet.")
        return problem if self.max_stale_s is not None and self.stale_s >= self.max_stale_s else None

    def _look(self) -> Serving:
        try:
            self._serving = self.updater.serving()
            self.answered_at, self.unreachable = time.monotonic(), False
        except UnreachableError as error:
            self._serving, self.unreachable = Serving(None, str(error)), True
            self._behind_since = self._behind_since or time.monotonic()
            raise
        finally:
            if self.served and self._serving.version != self.served.unique_name:
                self.served = None
        return self._serving

    def _update(self, entry: Entry) -> Installed | None:
        self._heading_for = entry
        if self.reached and entry.number < self.reached.number:
            self.went_back_to.append(entry.number)
        try:
            with self.announcer.lease(entry) if self.announcer else nullcontext():
                report = self.updater.update(entry.unique_name, self._turn(entry))
        except WithdrawnError:
            return None
        except RefitError as error:
            self.problem = f"{entry.version} is not installed: {error}"
            with suppress(RefitError):  # it may have lost the old version too
                self._look()
            raise
        self.reached = self.served = entry
        if self._serving.version is None:  # what kept it from being ready may be over
            self._look()
        return report

    def _read(self) -> Entry | None:
        try:
            return self.wanted.last()
        except RefitError as error:
            self._behind_since = self._behind_since or time.monotonic()
            if self.max_stale_s != 0:
                self.problem = f"The history cannot be read: {error}"
            raise
