"""From overrides to a running fleet."""

import logging
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any

from refit.pipeline.config.build import needs_uri, open_store, open_subscriber
from refit.pipeline.config.compose import compose, instantiate
from refit.pipeline.config.settings import run_name
from refit.pipeline.errors import ConfigError, RefitError
from refit.pipeline.launch.fleet import Fleet
from refit.pipeline.launch.launcher import Launcher
from refit.pipeline.launch.rank import Place
from refit.pipeline.launch.replica import Supervision

if TYPE_CHECKING:
    from refit.pipeline.graph.graph import Graph
    from refit.pipeline.subscribing.subscriber import Subscriber

log = logging.getLogger("refit")


def open_fleet(
    factory: Callable[[Place], Any],
    *overrides: str,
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
