"""A fleet: a mesh of generators that follow one history, and how it is opened from overrides."""

import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from refit.pipeline.config.build import build_graph, connect, open_subscriber, run_name
from refit.pipeline.config.compose import Override, anchor_paths, compose, instantiate
from refit.pipeline.errors import (
    ConfigError,
    DeadlineError,
    InstallError,
    MissingError,
    NotReadyError,
    RefitError,
    StoreError,
    log,
    whole_number,
)
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.graph.graph import Graph
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.launch.rank import Lane, Launcher, Place, Rank, apply, request
from refit.pipeline.launch.replica import Futures, Replica, Supervision
from refit.pipeline.runtime.report import InstallReport
from refit.pipeline.subscribing.transaction import Update

_Factory = Callable[[Place], Any]
_Target = Callable[[Any], Any]


class Generator:
    """`stage` runs in the staging lane; all else in the serving lane, so that a call sees one version throughout."""

    def __init__(
        self, config: Any, graph: Graph | None, factory: _Factory, target: _Target | None, suffix: str, place: Place
    ) -> None:
        config.name = place.name + suffix
        self._worker = factory(place)
        weights = target(self._worker) if target else self._worker
        self._subscriber = open_subscriber(weights, config, graph=graph, group=place.group)
        self._update: Update | None = None

    def stage(self, version: str | None) -> tuple[bool, str | None]:
        """Whether there is something to install, and the unique name of the version that this rank then holds."""
        self._update = None
        self._update = self._subscriber.stage(version)
        entry = self._update.entry if self._update else self._subscriber.entry
        return self._update is not None, entry.unique_name if entry else None

    def install(self) -> Any:
        update, self._update = self._update, None
        assert update is not None
        return update.install()

    def serve(self, function: str | Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> tuple[str, Any]:
        version = self._subscriber.version
        if version is None:
            raise NotReadyError("it holds no verified version, so it does not serve. Publish one, then call refit().")
        return version, apply(self._worker, function, args, kwargs)

    def close(self) -> None:
        self._subscriber.close()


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
    under_way: Futures = field(default_factory=Futures)  # the last one begun


class Fleet(Mesh):
    """Made by `refit.fleet`, which describes the arguments. As with any mesh, only `with` waits for the start."""

    def __init__(
        self,
        config: Any,
        factory: _Factory,
        shape: Mapping[str, int] | None,
        target: _Target | None,
        launcher: Launcher | None,
        graph: Graph | None = None,
        **mesh_options: Any,
    ) -> None:
        anchor_paths(config)
        self._progress, upload = _Progress(), build_graph(config, graph)["upload"]
        # Two fleets of one run must not answer to the same names on the control plane.
        self._suffix = "" if config.name else f"@{secrets.token_hex(3)}"
        with ExitStack() as resources:  # a bad graph or uri is refused before any process starts
            store, self._control = connect(config, upload, resources, shares_reads=False)
            self._run = run_name(config.run, store)
            launcher = launcher or resources.enter_context(instantiate(config.launcher))
            generator = partial(Generator, config, graph, factory, target, self._suffix)
            super().__init__(launcher, generator, shape, name=str(config.name or "generator"), **mesh_options)
            self._resources = resources.pop_all()  # closed after the replicas

    def refit(self, version: str | None = None, *, at_once: int | None = None) -> Futures[InstallReport | None]:
        """Bring each replica to `version`, or to the newest. Its result is the install's report; None if it was there.

        Replicas stage while they serve. With `at_once`, no more than that many pause for the install at one time.
        """
        turns = nullcontext() if at_once is None else threading.Semaphore(whole_number("at_once", at_once))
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
        return self._send(request(Lane.SERVE, Rank.call, Generator.serve, function, args, kwargs), _served)

    def close(self) -> None:
        with self._resources:
            super().close()

    def _refit(self, replica: Replica, version: str | None, turns: AbstractContextManager, number: int = 0) -> Any:
        staged, reached = replica.run(Lane.STAGE, Rank.call, Generator.stage, version)[0]
        report = None
        if staged:
            with turns:
                report = replica.run(Lane.SERVE, Rank.call, Generator.install)[0]
        with self._lock:
            if number > self._progress.reached:
                self._progress.reached, self._progress.version = number, reached
        return report

    def _admit(self, replica: Replica) -> None:
        """A newcomer takes no call until it holds what the others do, however many refits begin meanwhile."""
        replica.stopped.add_done_callback(lambda _: self._forget_if_evicted(replica.name))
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

    def _forget_if_evicted(self, name: str) -> None:
        try:
            if self._control and name in self.evicted:
                self._control.forget(self._run, name + self._suffix)
        except RefitError as error:
            log.warning("%s is evicted, but publisher.wait counts it until the control plane drops it: %s", name, error)


def _served(ranks: list[tuple[str, Any]]) -> Served:
    return Served(ranks[0][0], [value for _, value in ranks])


def open_fleet(
    factory: _Factory,
    *overrides: Override,
    shape: Mapping[str, int] | None = None,
    within: str | Iterable[str] | None = None,
    target: _Target | None = None,
    launcher: Launcher | None = None,
    supervision: Supervision | None = None,
    graph: Graph | None = None,
) -> Fleet:
    """Start generators, and return once each holds the newest version, if there is one.

    Args:
        factory: runs in every rank, and returns its worker: a model, a mapping of tensors or an engine.
        overrides: those of `refit.subscriber`, and `launcher=local|torchrun|monarch|ray`.
        shape: named dimensions, such as `{"replica": 3, "tp": 2}`. One replica by default.
        within: the dimensions that span the ranks of one replica; "tp" by default.
        target: given a worker that is not itself a subscriber's target, returns the part that is.
        launcher: one that you made, and will close, in place of the override.
    """
    if not callable(factory):
        raise ConfigError(f"A fleet's first argument is a function that builds a rank's model; found {factory!r:.60}.")
    fleet = Fleet(compose(overrides), factory, shape, target, launcher, graph, within=within, supervision=supervision)
    return fleet.__enter__()
