"""Brings a running server to a version: stage while it serves, then pause, install, label and resume."""

import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from refit.pipeline.errors import ConfigError, RefitError
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.runtime.report import CheckReport, InstallReport
from refit.stages.engines.servers.http import Server, UnreachableError
from refit.stages.engines.servers.protocol import ServerStatus

if TYPE_CHECKING:
    from refit.pipeline.config.compose import Override

log = logging.getLogger(__name__)

_PLAIN = re.compile(r"(?!hydra)([a-z][\w.]*|\+branches)=[^{]*", re.DOTALL)
LEAVE_S = 5.0
AT_ONCE = nullcontext()  # the turn of a server that waits for no other
UNPROVEN = "unproven"  # a server's label when its ranks are not all known to hold one version


def for_ranks(given: Sequence["Override"]) -> list[str]:
    """The same overrides with local paths made absolute, because the ranks have another working directory."""
    # Every process of an engine imports this module with the plug-in, and should not load Hydra for that.
    from refit.pipeline.config.compose import absolute_paths, as_strings, compose

    overrides = as_strings(given)
    check_plain(overrides)
    changed = absolute_paths(compose(overrides))
    kept = [override for override in overrides if override.partition("=")[0] not in changed]
    return [*kept, *(f"{key}={path}" for key, path in changed.items())]


def check_plain(overrides: Sequence[str]) -> None:
    """Overrides reach the ranks over the network, and Hydra would import whatever a `_target_` names.

    A stage is therefore chosen by its name, among those of the packages that are installed beside the engine.
    """
    for override in overrides:
        if not _PLAIN.fullmatch(override) or "_target_" in override:
            raise ConfigError(
                f"A server takes only plain key=value overrides, with no _target_, ${{...}} or braces, but one sets "
                f"{override.partition('=')[0]!r}."
            )


@dataclass(frozen=True, kw_only=True)
class Installed(InstallReport):
    """What bringing a server to a version took.

    Bytes are those of one replica. `seconds` runs from noticing the version, and `pause_seconds` from asking the server
    to pause, until it has resumed. The tables of metrics are empty, because the stages run in the server's ranks.
    """

    write_seconds: float  # of the pause, what the slowest rank spent writing and verifying
    in_place: float = 1.0  # the share of the weights' bytes that are patched where they lie
    reloaded: tuple[str, ...] = ()  # the other tensors, which go through the engine's own loader
    mirrored: str | None = None  # why they do

    def __str__(self) -> str:
        percent = int(self.in_place * 1000) / 10  # rounded down, so that 100 means all
        rest = f"; {listed(self.reloaded, 3) or 'the rest'} through the loader, because {self.mirrored}"
        return (
            f"{self.version}: {self.changed_bytes / max(self.total_bytes, 1):.2%} changed, "
            f"{self.wire_bytes / 1e6:.2f} MB read, paused {self.pause_seconds * 1e3:.0f} ms, "
            f"written in {self.write_seconds * 1e3:.0f} ms, {percent:g}% in place{rest if self.mirrored else ''}"
        )


@dataclass(frozen=True)
class Serving:
    """What a server holds at one moment."""

    version: str | None = None  # its unique name: verified in every rank, and put there or checked by this updater
    unready: str | None = None  # why it should get no traffic, whatever its version
    asleep: bool = False


class WithdrawnError(RefitError):
    """The update was stopped, or its version no longer wanted, before the server was paused."""


class ServerUpdater:
    """Drives one server, from the caller's process. `overrides` open the subscribers in the server's ranks.

    It holds no state that matters: after a restart of either side, the next call finds out what to do.
    """

    def __init__(self, server: Server, overrides: Sequence["Override"]) -> None:
        self.server, self.overrides = server, for_ranks(overrides)
        self.stop = threading.Event()  # set it to give up an update that is still being staged
        self._name = uuid.uuid4().hex  # the ranks report it as their `driver`, until they restart or sleep
        self._installing = False
        self._noted: set[str] = set()

    def update(self, version: str, turn: AbstractContextManager[object] = AT_ONCE) -> Installed | None:
        """Return once the server serves `version`, verified in every rank. Gives None if it held that already.

        If it raises, the server goes on serving what it had, unless the error says that it is out of service. A server
        that someone else has paused is updated, and left paused. `turn` is held around the pause.
        """
        install = self.stage(version, turn)
        return install() if install else None

    def stage(self, version: str, turn: AbstractContextManager[object] = AT_ONCE) -> Callable[[], Installed] | None:
        """The part of `update` that needs no pause. Gives the function that does the rest, if there is any to do."""
        start, ticket = time.perf_counter(), uuid.uuid4().hex
        try:
            status = self._run_job("stage", ticket, overrides=self.overrides, version=version)
            self.server.check_flush(status)
        except (UnreachableError, WithdrawnError):
            raise
        except RefitError:
            self.try_to_settle()  # staging may have found that the weights have drifted
            raise
        staged = any(rank.staged for rank in status.ranks)
        if status.version is None or not staged:
            self.settle(status, relabel=True)
        if staged and not all(rank.rehearsed for rank in status.ranks):
            self.server.rehearse()
            self._run_job("rehearse", ticket)
        return partial(self._install, ticket, status.version, start, turn) if staged else None

    def _install(self, ticket: str, held: str | None, start: float, turn: AbstractContextManager[object]) -> Installed:
        status, pause_seconds = self._in_pause(partial(self.server.ask, "install", ticket=ticket), turn, held)
        reports = [rank.installed for rank in status.ranks if rank.installed]
        paths = [rank.paths for rank in status.ranks if rank.paths]
        for note in sorted({note for rank in paths for note in rank["notes"]} - self._noted):
            log.warning("%s: %s", self.server.url, note)
            self._noted.add(note)
        in_place, reloaded = sum(rank["in_place_bytes"] for rank in paths), sum(rank["loader_bytes"] for rank in paths)
        return self._report(
            max(reports, key=lambda report: report.pause_seconds),
            seconds=time.perf_counter() - start,
            pause_seconds=pause_seconds,
            repaired=tuple(sorted({name for report in reports for name in report.repaired})),
            in_place=in_place / max(in_place + reloaded, 1),
            reloaded=tuple(sorted({name for rank in paths for name in rank["loader_names"]})),
            mirrored=next((rank.mirrored for rank in status.ranks if rank.mirrored), None),
        )

    def _report(self, written: InstallReport, **changes: Any) -> Installed:
        """Turn the report of whoever wrote the weights into the server's, and log it."""
        report = replace(Installed(**vars(written), write_seconds=written.pause_seconds), **changes)
        log.info("%s serves %s", self.server.url, report)
        return report

    def check(self, version: str) -> CheckReport:
        """Compare the live weights of every replica with `version`'s digests. Nothing is paused or written."""
        overrides = [each for each in self.overrides if not each.startswith("announce")]  # it is no generator
        ranks = self._run_job("check", uuid.uuid4().hex, overrides=overrides, version=version).ranks
        reports = [rank.checked for rank in ranks if rank.checked]
        if any(report != reports[0] for report in reports):
            wrong = sorted({rank.replica for rank in ranks if rank.checked and not rank.checked.matches})
            log.warning("%s: the replicas disagree. Those that do not match are %s.", self.server.url, wrong)
        return CheckReport(
            version=reports[0].version,
            matches=all(report.matches for report in reports),
            differing=tuple(sorted({name for report in reports for name in report.differing})),
            stale={name: older for report in reports for name, older in report.stale.items()},
            unchecked=tuple(sorted({name for report in reports for name in report.unchecked})),
            checked=min(report.checked for report in reports),
        )

    def serving(self, timeout_s: float | None = None) -> Serving:
        """Ask the server what it holds. It changes nothing, and any thread may call it."""
        installing = self._installing
        status = self.server.ask("status", timeout_s)
        version = status.version if status.driver == self._name else None
        if status.sleeping:
            return Serving(version, "The engine is asleep.", any(rank.asleep for rank in status.ranks))
        if not status.in_service:
            return Serving(None, "The engine is out of service until an install succeeds.")
        if status.paused and not (installing or self._installing):
            return Serving(version, "The engine is paused.")
        return Serving(version)

    def follow(self) -> None:
        """Promise to restore weights that are lost, so that the server may hold its requests until then.

        A server that has started from dummy weights, or has slept, is paused now.
        """
        self.server.check_flush(self.server.ask("status"))
        status = self.server.ask("follow", followed=True)
        if not status.in_service and not status.paused:
            self.server.ask("pausing")
            self.server.pause()

    def unfollow(self) -> None:
        """Take that promise back."""
        with suppress(RefitError):  # the server may have gone first
            self.server.ask("follow", LEAVE_S, followed=False)

    def settle(self, status: ServerStatus | None = None, relabel: bool = False) -> float:
        """Label the server with what all its ranks hold, and resume it if Refit paused it. Gives the time of that.

        A label that is no longer verified is taken back. A server that is out of service stays paused, and so does one
        that was put to sleep in our pause.
        """
        status = status or self.server.ask("status")
        label, ours = status.version and status.version_label, any(rank.paused_by_refit for rank in status.ranks)
        resume = ours and status.in_service and not status.sleeping
        try:
            if label and (relabel or ours):
                self.server.label(label)
            elif not label and any(rank.claimed and rank.label != UNPROVEN for rank in status.ranks):
                self.server.label(UNPROVEN)
        finally:
            if resume:
                self.server.resume()
        resumed = time.perf_counter()
        if resume:
            self.server.ask("resumed")
        return resumed

    def try_to_settle(self, back_to: str | None = None) -> None:
        """`settle` after a failure, with a warning if that fails too.

        Each replica installs by itself. If only some succeeded, those first go back to the version `back_to`.
        """
        try:
            status = self.server.ask("status")
            if back_to and status.in_service and all(rank.version for rank in status.ranks) and not status.version:
                try:
                    self._run_job("stage", ticket := uuid.uuid4().hex, overrides=self.overrides, version=back_to)
                    status = self.server.ask("install", ticket=ticket)
                except RefitError as error:
                    log.warning("The replicas of %s hold different versions: %s", self.server.url, error)
                    status = self.server.ask("status")
            self.settle(status, relabel=back_to is not None)
        except RefitError as error:
            log.warning("%s may still be paused: %s", self.server.url, error)

    def close(self) -> None:
        """Nothing to free: the subscribers stay open in the ranks, for the next updater."""

    def _run_job(self, command: str, ticket: str, **arguments: Any) -> ServerStatus:
        """Begin work in the ranks' background, and wait for it. It ends within their subscribers' own deadlines."""
        start, status = time.monotonic(), self.server.ask(command, ticket=ticket, driver=self._name, **arguments)
        while any(rank.busy for rank in status.ranks):
            if self.stop.wait(min(0.5, max(0.01, (time.monotonic() - start) / 10))):
                raise WithdrawnError
            status = self.server.ask("status", ticket=ticket)
        status.raise_first([rank.job_error for rank in status.ranks])
        return status

    def _in_pause(
        self, write: Callable[[], ServerStatus], turn: AbstractContextManager[object], back_to: str | None = None
    ) -> tuple[ServerStatus, float]:
        """Call `write` with the server paused. Gives its result, and the seconds from the pause to the resume."""
        with turn:
            if self.stop.is_set():
                raise WithdrawnError
            self._installing = True
            try:
                self.server.ask("pausing")
                began = time.perf_counter()
                self.server.pause()
                status = write()
                return status, self.settle(status, relabel=True) - began
            except BaseException:
                self.try_to_settle(back_to)  # else the next call does
                raise
            finally:
                self._installing = False
