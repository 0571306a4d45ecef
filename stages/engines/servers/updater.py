"""Keeps a running server on the newest version: stage while it serves, then pause, install, label and resume."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from refit.pipeline import errors
from refit.pipeline.errors import ConfigError, DeadlineError, FormatError, RefitError, WeightsError
from refit.pipeline.history.entry import Entry
from refit.stages.engines.servers.http import Server, UnreachableError
from refit.stages.engines.servers.protocol import PROTOCOL

log = logging.getLogger(__name__)
CHECK_S = 2.0  # between looks at a server that is current, which is how a restart is noticed
MOST_BACKOFF_S = 30.0


@dataclass(frozen=True)
class Installed:
    version: str
    total_bytes: int
    changed_bytes: int
    wire_bytes: int
    seconds: float  # from noticing the version until the server resumed
    pause_seconds: float  # from asking the server to pause until it resumed
    write_seconds: float  # of that, what the leading rank spent writing and proving
    mirrored: str | None  # why the engine's own reload was used, if it was


class ServerUpdater:
    """Holds no state that matters: after a restart of either side, the next `step` finds out what to do.

    `overrides` open the subscribers inside the server. `wanted` gives the entry to serve, or None if there is none yet.
    """

    def __init__(
        self, server: Server, overrides: Sequence[str], wanted: Callable[[], Entry | None] = lambda: None
    ) -> None:
        self.server, self.overrides, self.wanted = server, list(overrides), wanted
        self.stop = threading.Event()
        self._identity = uuid.uuid4().hex  # the ticket of our updates; a restarted server has lost it
        self._reached: Entry | None = None
        self._problem: str | None = "The engine has not caught up yet."
        self._paused = False
        self._met = False

    def run(self, installed: Callable[[Installed], None], wait: Callable[[float], None]) -> None:
        """Follow until `stop` is set. `wait(timeout_s)` returns early when there may be a new version."""
        try:
            self._loop(installed, wait)
        finally:
            if self._paused:  # an answer was lost, and there will be no next step
                self._try_to_settle()

    def _loop(self, installed: Callable[[Installed], None], wait: Callable[[float], None]) -> None:
        deadline, failures, checked = time.monotonic() + self.server.timeout_s, 0, -CHECK_S
        while not self.stop.is_set():
            try:
                if failures or time.monotonic() - checked > CHECK_S or self.wanted() != self._reached:
                    if report := self.step():
                        installed(report)
                    failures, checked = 0, time.monotonic()
                wait(CHECK_S / 4)
            except (ConfigError, WeightsError, FormatError):  # trying again cannot help
                raise
            except RefitError as error:
                away = isinstance(error, UnreachableError)
                if away and not self._met and time.monotonic() > deadline:
                    raise DeadlineError(f"{error} Gave up after {self.server.timeout_s:g} s.") from None
                failures += 1
                if not away or failures % 30 == 1:
                    log.warning("%s Trying again.", error)
                self.stop.wait(1 if away else min(MOST_BACKOFF_S, 2 ** min(failures - 1, 10)))

    def step(self) -> Installed | None:
        """Bring the server to the wanted version, if it is not there."""
        start, status = time.perf_counter(), self._ask("status")
        if status["ticket"] != self._identity:
            self._reached, self._problem = None, "The engine has not caught up yet."
            # An earlier follower may have died inside its pause.
            self._paused |= not self._met and status["ticket"] is not None
        self._met = True
        self._settle(status)
        entry = self.wanted()
        if entry is None or (entry == self._reached and status["version"] == entry.version):
            return None
        try:
            return self._update(entry, start)
        except RefitError as error:
            self._problem = f"{entry.version} is not installed: {error}"
            raise

    def update(self, version: str) -> Installed | None:
        """Bring the server to `version`, and return once it serves that. Gives None if it was there already."""
        self.wanted = lambda: SimpleNamespace(version=version)  # type: ignore[assignment,return-value]
        return self.step()

    def unready(self) -> str | None:
        """Why the server should get no traffic, if so. A version that is merely on its way is no reason."""
        problem = self._problem
        try:
            status = self._ask("status", timeout_s=5)
        except RefitError as error:
            return str(error)
        if not status["whole"]:
            return "The engine is out of service until an install succeeds."
        if status["ticket"] != self._identity or status["version"] is None:
            return problem or "The engine has restarted, and has not caught up yet."
        return problem

    def _update(self, entry: Entry, start: float) -> Installed | None:
        status = self._ask("stage", ticket=self._identity, overrides=self.overrides, version=entry.version)
        while status["staging"]:  # it ends within the subscriber's own deadlines
            if self.stop.wait(min(0.5, max(0.01, (time.perf_counter() - start) / 10))):
                return None
            status = self._ask("status")
        _raise(status["stage_error"])
        if status["ticket"] != self._identity:
            raise UnreachableError(f"{self.server.url} restarted, or has another follower.")
        if status["staged"] and not status["rehearsed"]:
            self._ask("rehearse")
        paused = time.perf_counter()
        status = self._install() if status["staged"] else status
        self._reached, self._problem = entry, None
        if (done := status["report"]) is None:
            return None
        now = time.perf_counter()
        sizes = done["total_bytes"], done["changed_bytes"], done["wire_bytes"]
        return Installed(done["version"], *sizes, now - start, now - paused, done["pause_seconds"], status["mirrored"])

    def _install(self) -> dict[str, Any]:
        self._paused = True
        try:
            self.server.pause()
            status = self._ask("install", ticket=self._identity)
        except BaseException:
            self._try_to_settle()  # else the next step does
            raise
        self._settle(status)
        return status

    def _try_to_settle(self) -> None:
        try:
            self._settle(self._ask("status"))
        except RefitError as error:
            log.warning("The engine may still be paused: %s", error)

    def _settle(self, status: dict[str, Any]) -> None:
        """Resume a server that we paused, unless its weights are mixed."""
        if self._paused and status["whole"]:
            try:
                if status["version"] is not None:
                    self.server.label(status["version"])
            finally:
                self.server.resume()
            self._paused = False

    def _ask(self, command: str, timeout_s: float | None = None, **arguments: Any) -> dict[str, Any]:
        answer = self.server.ask({"protocol": PROTOCOL, "command": command, **arguments}, timeout_s)
        _raise(answer["error"])
        return answer


def _raise(error: dict[str, str] | None) -> None:
    if error:
        kind = getattr(errors, error["kind"], RefitError)
        raise (kind if isinstance(kind, type) and issubclass(kind, RefitError) else RefitError)(error["message"])
