"""Announcements, leases and acknowledgements through `refit serve`."""

import threading
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Self

from refit.pipeline.errors import ConfigError, RefitError, StoreError, seconds
from refit.pipeline.history.format import Entry
from refit.pipeline.stage import Context, GeneratorState
from refit.stages.announce.poll import PollAnnounce

if TYPE_CHECKING:  # polling does not load gRPC
    from refit.stages.backends.control.client import Control, GeneratorStatus, Heartbeat, Watch
    from refit.stages.backends.control.connection import Refresher


class GrpcAnnounce(PollAnnounce):
    """Generators wake as soon as a version is committed. While the control plane is away, everything else goes on.

    A waiting generator still looks at the log: every `connected_interval_s` in case an announcement was lost, and
    every `interval_s` while it has no connection.
    """

    _control: "Control"
    _lock: threading.Lock
    # Each of these three starts on first use, so ranks other than the leader, and commands, leave no trace.
    _watch: "Watch | None" = None
    _heartbeat: "Heartbeat | None" = None
    _announcing: "Refresher | None" = None
    _newest: Entry | None = None
    _floor = _floor_told = 0

    def __init__(self, interval_s: float = 0.1, connected_interval_s: float = 2.0) -> None:
        super().__init__(interval_s)
        self.connected_interval_s = seconds("announce.connected_interval_s", connected_interval_s)

    def bind(self, context: Context) -> Self:
        if context.control is None:
            raise ConfigError("announce=grpc needs control.address=HOST:PORT, the address of a running `refit serve`.")
        bound = self.with_context(context)
        bound._control, bound._lock = context.control, threading.Lock()
        return bound

    def __call__(self, entry: Entry) -> None:
        self._newest = entry
        self._tell_soon()

    def release(self, below: int) -> None:
        self._floor = below
        self._tell_soon()

    def wait(self, after: int, timeout_s: float) -> None:
        with self._lock:
            watch = self._watch = self._watch or self._control.watch(self.context.run)
        watch.wait(after, min(timeout_s, self.connected_interval_s if watch.connected else self.interval_s))

    def acknowledge(self, state: GeneratorState) -> None:
        with self._lock:
            if self._heartbeat is None:
                self._heartbeat = self._control.worker(self.context.run, state.generator, "generator")
        self._heartbeat.acknowledge(state)

    def lease(self, entry: Entry) -> AbstractContextManager[object]:
        return self._control.lease(self.context.run, self.context.name, number=entry.number)

    def leased(self) -> Collection[int]:
        try:
            return self._control.leased(self.context.run)
        except RefitError as error:
            raise StoreError(f"Cannot tell which versions are being read. {error}") from None

    def standings(self) -> Sequence[GeneratorState]:
        """A closed generator counts only for the newest version, which it may have installed as its last act."""
        status, newest = self._control.status(self.context.run), self._newest

        def is_newest(generator: "GeneratorStatus") -> bool:
            if newest:
                return (generator.number, generator.fingerprint) == (newest.number, newest.fingerprint)
            return generator.number is not None and generator.number == status.number

        return [
            GeneratorState(g.name, g.version, g.number, g.pause_seconds, g.error, g.state == "ready", g.fingerprint)
            for g in status.generators
            if g.state != "closed" or is_newest(g)
        ]

    def close(self) -> None:
        for started in filter(None, (self._watch, self._heartbeat, self._announcing)):
            started.close()

    def _tell_soon(self) -> None:
        from refit.stages.backends.control.connection import Refresher

        with self._lock:
            if self._announcing is None:
                trouble = "Cannot announce versions, so generators will find them by polling"
                self._announcing = Refresher(self._control, self._tell, self._control.ttl_s, trouble)
        self._announcing.poke()

    def _tell(self) -> None:
        """Also repeated now and then, for a server that has lost its state."""
        if (entry := self._newest) is not None:
            self._control.announce(self.context.run, entry)
        if (floor := self._floor) != self._floor_told:
            self._control.release(self.context.run, floor)
            self._floor_told = floor
