"""From a configuration to objects. Whatever loads torch is imported only where it is needed."""

import copy
import os
import secrets
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from refit.pipeline.addresses import scheme_of
from refit.pipeline.config.compose import compose, instantiate, resolved
from refit.pipeline.errors import ConfigError, log, seconds, whole_number
from refit.pipeline.geometry.layout import BandSettings
from refit.pipeline.history.format import MAX_CHUNK_BYTES, MIN_CHUNK_BYTES
from refit.pipeline.history.retention import Retention
from refit.pipeline.reading.reader import HistoryReader
from refit.pipeline.runtime.group import ALONE, Group
from refit.pipeline.runtime.report import Timeline
from refit.pipeline.runtime.spool import LEAST_DEVICE_BYTES
from refit.pipeline.runtime.threads import ThreadPools, default_count
from refit.pipeline.stage import Context, Progress, slot_of
from refit.pipeline.store import Store

if TYPE_CHECKING:
    from refit.pipeline.graph.graph import Graph
    from refit.pipeline.graph.runner import Session
    from refit.pipeline.publishing.publisher import Publisher
    from refit.pipeline.subscribing.subscriber import Subscriber


_CHUNKS_IN_BUDGET = 8


def build_graph(config: DictConfig, given: "Graph | None" = None) -> "Graph":
    """The configured graph, unless the user has `given` one."""
    from refit.pipeline.graph.graph import SLOTS, Graph

    if isinstance(given, Graph):
        return given
    if given is not None:
        raise ConfigError(f"graph= takes a refit.Graph; to choose one by name, pass the override 'graph={given}'.")
    nodes = {**{slot: config[slot] for slot in SLOTS}, **{str(name): node for name, node in config.branches.items()}}
    for name, node in nodes.items():
        if not isinstance(node, Mapping) or "_target_" not in node:
            raise ConfigError(f"config: the stage {name} needs a `_target_`, the dotted path of its class.")
    stages = {name: instantiate(node) for name, node in nodes.items()}
    return Graph(wiring=resolved(config, "wiring"), **stages)


def needs_uri(config: DictConfig) -> bool:
    """False for a graph that moves weights without a store."""
    return bool(build_graph(config)["upload"].uses_store)


def open_store(config: DictConfig, uri: str | None = None) -> Store:
    """The store that the scheme of `uri` picks."""
    uri = resolved(config, "uri") if uri is None else uri
    if not isinstance(uri, str) or not uri.strip():
        raise ConfigError(f"config: uri is {uri!r}. Give uri=DIRECTORY or uri=s3://bucket/prefix.")
    scheme = scheme_of(uri)
    if scheme not in config.store.schemes:
        raise ConfigError(
            f"config: the scheme of uri={uri} is unknown; the schemes are {', '.join(config.store.schemes)}."
        )
    # The uri goes in after Hydra has resolved the node, so that nothing in a path is read as an interpolation.
    return instantiate(config.store.schemes[scheme], _partial_=True)(uri=uri)


def connect(config: DictConfig, upload: Any, resources: ExitStack, shares_reads: bool) -> tuple[Store | None, Any]:
    """The store and the control plane's client, where there is one."""
    store = control = None
    if resolved(config, "control.address") is not None:
        control = resources.enter_context(closing(instantiate(config.control)))
    if resolved(config, "uri") is not None or upload.uses_store:
        store = open_store(config)
        if shares_reads and any(resolved(config, key) is not None for key in ("relay.address", "relay.cache_dir")):
            store = instantiate(config.relay, _partial_=True)(store)  # neither has connected, if this fails
        resources.callback(store.close)
    return store, control


def open_context(
    role: Any,
    config: DictConfig,
    store: Store | None,
    control: Any,
    stages: Sequence[Any],
    group: Any,
    progress: Progress | None,
    resources: ExitStack,
) -> Context:
    """Check the top-level settings. Among `stages`, a later decoder or checksum replaces an earlier of its name."""

    def whole(key: str, least: int, most: int = 1 << 60) -> int:
        return whole_number(f"config: {key}", setting(key), least, most)

    setting = partial(resolved, config)
    timeout_s = seconds("config: timeout_s", setting("timeout_s"))
    group = Group.of(group, role, timeout_s)  # first, so that a rank which fails below stays in step with the others
    resources.callback(group.close)
    threads = default_count() if setting("workers") is None else whole("workers", 0, 1024)
    memory_bytes = whole("memory_bytes", MIN_CHUNK_BYTES * _CHUNKS_IN_BUDGET)
    spill_dir = setting("spill_dir") and os.path.expanduser(setting("spill_dir"))
    if spill_dir and not os.path.isdir(spill_dir):
        raise ConfigError(f"config: spill_dir={spill_dir} is not a folder.")
    run = run_name(setting("run"), store)
    catalog = next((stage.catalog(run) for stage in stages if slot_of(stage) == "index"), None)
    if catalog:
        resources.callback(catalog.close)
    elif role == "publisher" and store is None and setting("run") is None and control is not None:
        log.warning("With no uri and no run=, every such job on this control plane shares one history.")
    catalog = _able_to_commit(catalog or store, control, run)
    return Context(
        role=role,
        store=store or catalog,
        catalog=catalog,
        open_store=partial(open_store, config),
        control=control,
        run=run,
        name=str(setting("name") or f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"),
        seed=setting("seed") and str(setting("seed")),
        timeout_s=timeout_s,
        group=group,
        workers=resources.enter_context(closing(ThreadPools(threads, timeout_s))),
        chunk_bytes=min(whole("chunk_bytes", MIN_CHUNK_BYTES, MAX_CHUNK_BYTES), memory_bytes // _CHUNKS_IN_BUDGET),
        memory_bytes=memory_bytes,
        device_bytes=whole("device_bytes", LEAST_DEVICE_BYTES),
        spill_dir=spill_dir,
        band_settings=BandSettings(**setting("layout")),
        decoders={stage.name: stage for stage in stages if slot_of(stage) == "encode"},
        checksums={stage.name: stage for stage in stages if slot_of(stage) == "checksum"},
        progress=progress or Context.progress,
    )


def _able_to_commit(catalog: Store | None, control: Any, run: str) -> Store:
    if catalog is not None and catalog.can_commit:
        return catalog
    if control is None:
        reason = f"{catalog.uri} cannot commit safely" if catalog else "this graph has no uri"
        raise ConfigError(f"config: {reason}, so its log lives in the control plane. Give control.address=HOST:PORT.")
    return control.store(run)


def run_name(run: object, store: Store | None) -> str:
    """By default the uri names the history, so that two on one control plane stay apart."""
    return str(run) if run is not None else store.uri if store else "default"


def open_session(
    config: DictConfig,
    role: str,
    graph: "Graph",
    group: Any = None,
    progress: Progress | None = None,
    shares_reads: bool = False,
) -> "Session":
    """Connects to nothing that a stage does not connect to, and closes what it opened if it fails.

    Only with `shares_reads` are a cache and a relay used: whoever writes, checks or cleans must see the store itself.
    """
    from refit.pipeline.graph.runner import Session

    known = [*map(instantiate, config.decoders.values()), *map(instantiate, config.checksums.values())]
    with ExitStack() as resources:
        store, control = connect(config, graph["upload"], resources, shares_reads)
        stages = [*known, *graph.stages.values()]
        context = open_context(role, config, store, control, stages, group, progress, resources)
        session = Session(graph, context, resources)
        if (path := resolved(config, "trace")) is not None:
            session.trace = Timeline(str(path), f"{role} {context.name}, rank {context.group.rank}").add
        session.resources = resources.pop_all()
        return session


@contextmanager
def _opening(config: DictConfig, session: "Session") -> Iterator["Session"]:
    """Serve the session's metrics, and close it if the block fails."""
    from refit.pipeline.runtime.prometheus import Exporter

    with ExitStack() as failing:
        failing.callback(session.close)
        if session.context.group.rank == 0 and (address := resolved(config, "metrics_address")) is not None:
            session.exporter = session.resources.enter_context(closing(Exporter(address)))
        yield session
        failing.pop_all()


def open_publisher(
    config: DictConfig, *, graph: "Graph | None" = None, group: Any = None, progress: Progress | None = None
) -> "Publisher":
    from refit.pipeline.publishing.chain import Snapshots
    from refit.pipeline.publishing.publisher import Publisher

    graph, retention = build_graph(config, graph), Retention(**resolved(config, "retention"))
    snapshots = resolved(config, "snapshot")
    with _opening(config, open_session(config, "publisher", graph, group, progress)) as session:
        snapshots["mode"] = snapshots["mode"] or session.stages["upload"].snapshots
        return Publisher(graph, session, retention, Snapshots(**snapshots))


def open_subscriber(
    target: Any, config: DictConfig, graph: "Graph | None" = None, group: Any = None, progress: Progress | None = None
) -> "Subscriber":
    from refit.pipeline.subscribing.subscriber import Subscriber

    graph = build_graph(config, graph)
    with _opening(config, open_session(config, "subscriber", graph, group, progress, shares_reads=True)) as session:
        return Subscriber(target, session)


def open_history(config: DictConfig) -> "closing[Session]":
    """A subscriber's stages with no weights: `.history`, `.context.store` and `.announcer`."""
    return closing(open_session(config, "subscriber", build_graph(config), ALONE))


def open_reader(config: DictConfig) -> HistoryReader:
    """Only the index, upload and checksum stages are built at first, as the others load torch."""

    def subscribe(target: Any) -> "Subscriber":
        quiet = copy.deepcopy(config)  # it only looks at versions, so it announces nothing and serves no metrics
        quiet.announce, quiet.metrics_address = compose([]).announce, None
        if config.uri and upload.serves_base:  # old versions are in the store alone
            quiet.transfer = compose([]).transfer
        return open_subscriber(target, quiet, group=ALONE)

    upload = instantiate(config.upload)
    stages = [*map(instantiate, [*config.checksums.values(), config.checksum, config.index])]
    with ExitStack() as resources:
        store, control = connect(config, upload, resources, shares_reads=False)
        context = open_context("subscriber", config, store, control, stages, ALONE, None, resources)
        return HistoryReader(context, resources.pop_all(), partial(open_history, config), subscribe)
