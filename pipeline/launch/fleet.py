"""A fleet: a mesh of generators that follow one history, and how it is opened from overrides."""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from refit.pipeline.config.build import needs_uri, open_store, open_subscriber
from refit.pipeline.config.compose import Override, compose, instantiate
from refit.pipeline.config.settings import run_name
from refit.pipeline.errors import (
    ConfigError,
    DeadlineError,
    InstallError,
    MissingError,
    NotReadyError,
    RefitError,
    StoreError,
)
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.launch.launcher import Launcher, check_count
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.launch.rank import Lane, Place, Rank, apply
from refit.pipeline.launch.replica import Futures, Replica, Supervision, mapped
from refit.pipeline.runtime.report import InstallReport

if TYPE_CHECKING:
    from refit.pipeline.graph.graph import Graph
    from refit.pipeline.subscribing.subscriber import Subscriber
    from refit.pipeline.subscribing.transaction import Update

log = logging.getLogger("refit")


class Generator:
    """`stage` runs in the staging lane; all else in the serving lane, so that a call sees one version throughout."""

    def __init__(
        self, factory: Callable[[Place], Any], subscribe: Callable[[Any, Place], "Subscriber"], place: Place
    ) -> None:
        self._target = factory(place)
        self._subscriber = subscribe(self._target, place)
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
            raise NotReadyError("it holds no proven version, so it does not serve. Publish one, then call refit().")
        return version, apply(self._target, function, args, kwargs)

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


def open_fleet(
    factory: Callable[[Place], Any],
    *overrides: Override,
    shape: Mapping[str, int] | None = None,
    within: str | Iterable[str] | None = None,
    target: Callable[[Any], Any] | None = None,
    launcher: Launcher | None = None,
    supervision: Supervision | None = None,
    graph: "Graph | None" = None,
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
    options = {"within": within, "supervision": supervision}
    return start_fleet(compose(overrides), factory, shape, target, launcher, graph, **options).__enter__()


def start_fleet(
    config: Any,
    factory: Callable[[Place], Any],
    shape: Mapping[str, int] | None,
    target: Callable[[Any], Any] | None = None,
    launcher: Launcher | None = None,
    graph: "Graph | None" = None,
    **options: Any,
) -> Fleet:
    """As `open_fleet`, from a composed configuration and without waiting."""
    anchor_paths(config)
    # Two fleets of one run must not answer to the same names on the control plane.
    suffix = "" if config.name else f"@{secrets.token_hex(3)}"
    run = config.run
    if config.uri is not None or needs_uri(config, graph):
        with closing(open_store(config)) as store:  # a bad uri is refused before any process starts
            run = run_name(run, store)
    with ExitStack() as resources:
        if config.control.address is not None:
            control = resources.enter_context(closing(instantiate(config.control)))
            options["on_evicted"] = partial(_forget, control, run_name(run, None), suffix)
        launcher = launcher or resources.enter_context(instantiate(config.launcher))
        subscribe = partial(_subscribe, config, suffix, target, graph)
        fleet = Fleet(launcher, factory, subscribe, shape, name=str(config.name or "generator"), **options)
        fleet.resources.enter_context(resources.pop_all())
    return fleet


def anchor_paths(config: Any) -> None:
    """Make paths absolute: a rank may have another working folder, or another home."""
    keys = [(config, key) for key in ("uri", "seed", "spill_dir", "model") if key in config]
    for node, key in [*keys, (config.control, "token_file"), (config.control, "ca_file")]:
        value = node[key]
        if isinstance(value, str) and value.strip() and "://" not in value:
            path = os.path.abspath(os.path.expanduser(value))
            if key == "uri" or os.path.exists(path):  # otherwise it may be a hub id
                node[key] = path.replace("${", "\\${")


def _subscribe(
    config: Any, suffix: str, target: Callable[[Any], Any] | None, graph: "Graph | None", worker: Any, place: Place
) -> "Subscriber":
    config.name = place.name + suffix
    return open_subscriber(target(worker) if target else worker, config, graph=graph, group=place.group)


def _forget(control: Any, run: str, suffix: str, name: str) -> None:
    try:
        control.forget(run, name + suffix)
    except RefitError as error:
        log.warning("%s is evicted, but publisher.wait will count it until the control plane drops it: %s", name, error)
