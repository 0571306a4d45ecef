"""From a configuration to objects. Importing this loads neither torch nor any stage."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from refit.pipeline.errors import ConfigError

if TYPE_CHECKING:
    from refit.pipeline.graph.graph import Graph
    from refit.pipeline.graph.runner import Session
    from refit.pipeline.history.history import History
    from refit.pipeline.publishing.publisher import Publisher
    from refit.pipeline.stage import Context, Progress
    from refit.pipeline.store import Store
    from refit.pipeline.subscribing.subscriber import Subscriber

from refit.pipeline.config.compose import instantiate, resolved

_SETTINGS = (
    "run",
    "name",
    "seed",
    "timeout_s",
    "workers",
    "chunk_bytes",
    "memory_bytes",
    "device_bytes",
    "spill_dir",
    "layout",
)


def build_graph(config: DictConfig) -> "Graph":
    from refit.pipeline.graph.graph import SLOTS, Graph

    nodes = {**{slot: config[slot] for slot in SLOTS}, **{str(name): node for name, node in config.branches.items()}}
    for name, node in nodes.items():
        if not isinstance(node, Mapping) or "_target_" not in node:
            raise ConfigError(f"config: the stage {name} needs a `_target_`, the dotted path of its class.")
    stages = {name: instantiate(node) for name, node in nodes.items()}
    return Graph(wiring=resolved(config, "wiring"), **stages)


def needs_uri(config: DictConfig, graph: "Graph | None" = None) -> bool:
    """False for a graph that moves weights without a store."""
    return bool((graph or build_graph(config))["upload"].uses_store)


def open_store(config: DictConfig, uri: str | None = None) -> "Store":
    """The store that the scheme of `uri` picks."""
    uri = resolved(config, "uri") if uri is None else uri
    if not isinstance(uri, str) or not uri.strip():
        raise ConfigError(f"config: uri is {uri!r}. Give uri=DIRECTORY or uri=s3://bucket/prefix.")
    found = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", uri)
    scheme = found[1].lower() if found else "file"
    if scheme not in config.store.schemes:
        raise ConfigError(
            f"config: the scheme of uri={uri} is unknown; the schemes are {', '.join(config.store.schemes)}."
        )
    # The uri goes in after Hydra has resolved the node, so that nothing in a path is read as an interpolation.
    return instantiate(config.store.schemes[scheme], _partial_=True)(uri=uri)


def open_session(
    config: DictConfig,
    role: str,
    graph: "Graph",
    group: Any = None,
    progress: "Progress | None" = None,
    shares_reads: bool = False,
) -> "Session":
    """Connects to nothing that a stage does not connect to, and closes what it opened if it fails.

    Only with `shares_reads` are a cache and a relay used: whoever writes, checks or cleans must see the store itself.
    """
    from refit.pipeline.graph.runner import Session
    from refit.pipeline.runtime.report import Timeline

    known = [*map(instantiate, config.decoders.values()), *map(instantiate, config.checksums.values())]
    with ExitStack() as resources:
        stages = [*known, *graph.stages.values()]
        context = _open_context(config, role, stages, graph["upload"], group, resources, progress, shares_reads)
        session = Session(graph, context, resources)
        if (path := resolved(config, "trace")) is not None:
            session.trace = Timeline(str(path), f"{role} {context.name}, rank {context.group.rank}").add
        session.resources = resources.pop_all()
        return session


def _open_context(
    config: DictConfig,
    role: str,
    stages: list[Any],
    upload: Any,
    group: Any,
    resources: ExitStack,
    progress: "Progress | None" = None,
    shares_reads: bool = False,
) -> "Context":
    from refit.pipeline.config.settings import open_context

    settings = {key: resolved(config, key) for key in _SETTINGS} | {"open_store": partial(open_store, config)}
    control = store = None
    if resolved(config, "control.address") is not None:
        control = instantiate(config.control)
        resources.callback(control.close)
    if resolved(config, "uri") is not None or upload.uses_store:
        store = open_store(config)
        if shares_reads and any(resolved(config, key) is not None for key in ("relay.address", "relay.cache_dir")):
            store = instantiate(config.relay, _partial_=True)(store)  # neither has connected, if this fails
        resources.callback(store.close)
    return open_context(role, settings, store, control, stages, group, progress, resources)


def _graph(config: DictConfig, graph: Any) -> "Graph":
    from refit.pipeline.graph.graph import Graph

    if graph is not None and not isinstance(graph, Graph):
        raise ConfigError(f"graph= takes a refit.Graph; to choose one by name, pass the override 'graph={graph}'.")
    return graph or build_graph(config)


def _serve_metrics(config: DictConfig, session: "Session") -> None:
    from refit.pipeline.runtime.prometheus import Exporter

    if session.context.group.rank == 0 and (address := resolved(config, "metrics_address")) is not None:
        session.exporter = Exporter(address)
        session.resources.callback(session.exporter.close)


def open_publisher(
    config: DictConfig, *, graph: "Graph | None" = None, group: Any = None, progress: "Progress | None" = None
) -> "Publisher":
    from refit.pipeline.history.retention import Retention
    from refit.pipeline.publishing.chain import Snapshots
    from refit.pipeline.publishing.publisher import Publisher

    graph, retention = _graph(config, graph), Retention(**resolved(config, "retention"))
    snapshots = resolved(config, "snapshot")
    with ExitStack() as failing:
        session = open_session(config, "publisher", graph, group, progress)
        failing.callback(session.close)
        snapshots["mode"] = snapshots["mode"] or session.stages["upload"].snapshots
        _serve_metrics(config, session)
        publisher = Publisher(graph, session, retention, Snapshots(**snapshots))
        failing.pop_all()
        return publisher


def open_subscriber(
    target: Any,
    config: DictConfig,
    *,
    graph: "Graph | None" = None,
    group: Any = None,
    progress: "Progress | None" = None,
) -> "Subscriber":
    from refit.pipeline.subscribing.subscriber import Subscriber

    with ExitStack() as failing:
        session = open_session(config, "subscriber", _graph(config, graph), group, progress, shares_reads=True)
        failing.callback(session.close)
        _serve_metrics(config, session)
        subscriber = Subscriber(target, session)
        failing.pop_all()
        return subscriber


@contextmanager
def open_history(config: DictConfig) -> Iterator["Session"]:
    """For commands that read or clean a history: `.history`, `.context.store` and `.announcer`."""
    from refit.pipeline.runtime.group import ALONE

    session = open_session(config, "subscriber", build_graph(config), ALONE)
    try:
        yield session
    finally:
        session.close()


class OpenLog(ExitStack):
    """A history for the commands that touch no tensor. Only its index, upload and checksum stages are built.

    Unlike `open_history`, it imports neither torch nor numba until `session` is asked for.
    """

    def __init__(self, config: DictConfig) -> None:
        from refit.pipeline.history.history import History
        from refit.pipeline.runtime.group import ALONE

        super().__init__()
        self._config, self.upload, self.closed = config, instantiate(config.upload), False
        self.callback(setattr, self, "closed", True)
        stages = [*map(instantiate, [*config.checksums.values(), config.checksum, config.index])]
        with ExitStack() as failing:
            self.context = _open_context(config, "subscriber", stages, self.upload, ALONE, failing)
            self.history = History(self.context.catalog, self.context.workers)
            self.push(failing.pop_all())

    @cached_property
    def session(self) -> "Session":
        return self.enter_context(open_history(self._config))

    @cached_property
    def followed(self) -> "History":
        """The history that a subscriber would follow, which is another tool's if there is no log of ours."""
        return self.history if self.history.newest() else self.session.transferer.history(self.session.history)
