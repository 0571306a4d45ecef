"""A mesh of generators that follow one history."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from refit.pipeline.errors import ConfigError, DeadlineError, InstallError, MissingError, StoreError
from refit.pipeline.geometry.schema import listed
from refit.pipeline.launch.futures import Futures, mapped
from refit.pipeline.launch.generator import Generator
from refit.pipeline.launch.launcher import Launcher
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.launch.rank import Lane, Place, Rank
from refit.pipeline.launch.replica import Replica, Supervision
from refit.pipeline.launch.shape import check_count
from refit.pipeline.runtime.report import InstallReport

if TYPE_CHECKING:
    from refit.pipeline.subscribing.subscriber import Subscriber

log = logging.getLogger("refit")


@dataclass(frozen=True)
class Served:
    """What one replica returned, with the version that it held from the start of the call to its end."""

    version: str
    values: list[Any]  # one for each rank called

    @property
    def value(self) -> Any:
        """The first rank's."""
        return self.values[0]


@dataclass
class _Progress:
    """Of the refits of the whole fleet. A newcomer goes where the last one went, and not to a canary's version."""

    begun: int = 0
    reached: int = 0  # the last that succeeded on some replica: one that fails everywhere sets no goal
    version: str | None = None  # where that went; None for the newest
    under_way: Futures = field(default_factory=lambda: Futures({}))  # the last one begun


class Fleet(Mesh):
    """Each rank holds `factory(place)`, a subscriber's target, and `subscribe(target, place)`. See `refit.fleet`."""

    def __init__(
        self,
        launcher: Launcher,
        factory: Callable[[Place], Any],
        subscribe: Callable[[Any, Place], "Subscriber"],
        shape: Mapping[str, int] | None = None,
        *,
        within: str | Iterable[str] | None = None,
        name: str = "generator",
        supervision: Supervision | None = None,
        on_evicted: Callable[[str], None] = lambda name: None,
    ) -> None:
        self._progress = _Progress()
        self._on_evicted = on_evicted
        self.resources = ExitStack()  # closed after the replicas
        worker = partial(Generator, factory, subscribe)
        super().__init__(launcher, worker, shape, within=within, name=name, supervision=supervision)

    def refit(self, version: str | None = None, *, at_once: int | None = None) -> Futures[InstallReport | None]:
        """Bring each replica to `version`, or to the newest. Its result is the install's report; None if it was there.

        Replicas stage while they serve. With `at_once`, no more than that many pause for the install at one time.
        """
        if at_once is not None:
            check_count("at_once", at_once)
        turns = nullcontext() if at_once is None else threading.Semaphore(at_once)
        with self._lock:
            replicas = self._addressed()
            if any(len(self._ranks(replica)) < len(replica.points) for replica in replicas):
                raise ConfigError(
                    "All ranks of a replica move to a version together, so a refit cannot slice "
                    f"{listed(map(repr, self._shape.inner))}."
                )
            if not self._selection:
                self._progress.begun += 1
            number = 0 if self._selection else self._progress.begun
            futures = Futures({r.name: r.job(partial(self._refit, r, version, turns, number)) for r in replicas})
            if number:
                self._progress.under_way = futures
            return futures

    def call(self, function: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Futures[Served]:
        """Call a method of each model or engine by name, or `function(target, ...)`."""
        calls = super().call(Generator.serve, function, args, kwargs)
        return Futures({name: mapped(future, _served) for name, future in calls.items()})

    def close(self) -> None:
        with self.resources:
            super().close()

    def _refit(self, replica: Replica, version: str | None, turns: AbstractContextManager, number: int = 0) -> Any:
        staged, held = replica.run(Lane.STAGE, Rank.call, Generator.stage, version)[0]
        report = None
        if staged:
            with turns:
                report = replica.run(Lane.SERVE, Rank.call, Generator.install)[0]
        with self._lock:
            if number > self._progress.reached:
                self._progress.reached, self._progress.version = number, report.version if report else held
        return report

    def _admit(self, replica: Replica) -> None:
        """A newcomer takes no call until it holds what the others do, however many refits begin meanwhile."""
        replica.stopped.add_done_callback(lambda _: replica.name in self.evicted and self._on_evicted(replica.name))
        progress = self._progress
        while True:
            with self._lock:
                begun, under_way = progress.begun, progress.under_way
            for _, future in under_way.as_completed():
                if future.exception() is None:
                    break
            try:
                self._catch_up(replica, progress.version)
            except (StoreError, DeadlineError) as error:
                if isinstance(error, MissingError) and not progress.begun:  # it went with an earlier trainer's memory
                    log.warning("%s will take calls after the first refit: %s", replica.name, error)
                elif begun == progress.begun:  # otherwise that version may be gone only because there is a newer goal
                    raise
            with self._lock:
                if begun == progress.begun:
                    return super()._admit(replica)

    def _catch_up(self, replica: Replica, version: str | None) -> None:
        try:
            self._refit(replica, version, nullcontext())
        except InstallError:  # the peer that it was reading from may have died; a second try avoids that one
            self._refit(replica, version, nullcontext())


def _served(ranks: list[tuple[str, Any]]) -> Served:
    return Served(ranks[0][0], [value for _, value in ranks])
