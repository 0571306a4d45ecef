"""Announcements, leases and acknowledgements through `refit serve`."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Self

from refit.pipeline.errors import ConfigError, RefitError, StoreError, seconds
from refit.pipeline.history.format import Entry
from refit.pipeline.stage import GeneratorState
from refit.stages.announce.poll import PollAnnounce

if TYPE_CHECKING:
    from refit.pipeline.stage import Context
    from refit.stages.backends.control.presence import Presence


class GrpcAnnounce(PollAnnounce):
    """Generators wake as soon as a version is committed. While the control plane is away, everything else goes on.

    A waiting generator still looks at the log: every `connected_interval_s` in case an announcement was lost, and
    every `interval_s` while it has no connection.
    """

    _presence: "Presence"

    def __init__(self, interval_s: float = 0.1, connected_interval_s: float = 2.0) -> None:
        super().__init__(interval_s)
        self.connected_interval_s = seconds("announce.connected_interval_s", connected_interval_s)

    def bind(self, context: "Context") -> Self:
        from refit.stages.backends.control.presence import Presence  # so that polling does not load gRPC

        if context.control is None:
            raise ConfigError("announce=grpc needs control.address=HOST:PORT, the address of a running `refit serve`.")
        bound = self.with_context(context)
        bound._presence = Presence(context.control, context.run, context.name)
        return bound

    def __call__(self, entry: Entry) -> None:
        self._presence.announce(entry)

    def wait(self, after: int, timeout_s: float) -> None:
        watch = self._presence.watch
        watch.wait(after, min(timeout_s, self.connected_interval_s if watch.connected else self.interval_s))

    def acknowledge(self, standing: GeneratorState) -> None:
        self._presence.acknowledge(standing)

    def lease(self, entry: Entry) -> AbstractContextManager[object]:
        return self._presence.lease(entry.number)

    def leased(self) -> Collection[int]:
        try:
            return self._presence.leased()
        except RefitError as error:
            raise StoreError(f"Cannot tell which versions are being read. {error}") from None

    def release(self, below: int) -> None:
        self._presence.release(below)

    def standings(self) -> Sequence[GeneratorState]:
        return self._presence.standings()

    def close(self) -> None:
        if hasattr(self, "_presence"):
            self._presence.close()
