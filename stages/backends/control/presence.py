"""One publisher's or subscriber's dealings with the control plane."""

import threading
from contextlib import ExitStack
from functools import cached_property

from refit.pipeline.history.format import Entry
from refit.pipeline.stage import GeneratorState
from refit.stages.backends.control.client import Control, Watch
from refit.stages.backends.control.heartbeat import GeneratorStatus, Heartbeat, Lease, Refresher


class Presence:
    """Each part starts on first use, so ranks other than the leader, and commands that only read, leave no trace."""

    def __init__(self, control: Control, run: str, name: str) -> None:
        self._control, self._run, self._name = control, run, name
        self._stack = ExitStack()
        self._lock = threading.Lock()
        self._worker: Heartbeat | None = None
        self._announcing: Refresher | None = None
        self._newest: Entry | None = None
        self._floor = self._floor_told = 0

    @cached_property
    def watch(self) -> Watch:
        watch = self._control.watch(self._run)
        self._stack.callback(watch.close)
        return watch

    def announce(self, entry: Entry) -> None:
        self._newest = entry
        self._tell_soon()

    def release(self, below: int) -> None:
        self._floor = below
        self._tell_soon()

    def acknowledge(self, state: GeneratorState) -> None:
        with self._lock:
            if self._worker is None:
                self._worker = self._control.worker(self._run, state.generator, "generator", background=True)
                self._stack.callback(self._worker.close)
        self._worker.acknowledge(state)

    def lease(self, number: int) -> Lease:
        return self._control.lease_version(self._run, self._name, number)

    def leased(self) -> set[int]:
        return self._control.leased(self._run)

    def standings(self) -> list[GeneratorState]:
        """A closed generator counts only for the newest version, which it may have installed as its last act."""
        status = self._control.status(self._run)
        newest = self._newest

        def is_newest(own: GeneratorStatus) -> bool:
            if newest:
                return (own.number, own.fingerprint) == (newest.number, newest.fingerprint)
            return own.number is not None and own.number == status.number

        return [
            GeneratorState(g.name, g.version, g.number, g.pause_seconds, g.error, g.state == "ready", g.fingerprint)
            for g in status.generators
            if g.state != "closed" or is_newest(g)
        ]

    def close(self) -> None:
        self._stack.close()

    def _tell_soon(self) -> None:
        with self._lock:
            if self._announcing is None:
                trouble = "Cannot announce versions, so generators will find them by polling"
                self._announcing = Refresher(self._control.connection, self._tell, self._control.ttl_s, trouble)
                self._stack.callback(self._announcing.stop)
        self._announcing.poke()

    def _tell(self) -> None:
        """Also repeated now and then, for a server that has lost its state."""
        if (entry := self._newest) is not None:
            self._control.announce(self._run, entry)
        if (floor := self._floor) != self._floor_told:
            self._control.release(self._run, floor)
            self._floor_told = floor
