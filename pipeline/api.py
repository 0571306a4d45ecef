"""The functions that `import refit` offers. Positional arguments are Hydra overrides, as strings or mappings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from refit.pipeline.config.build import build_graph, open_publisher, open_reader, open_store, open_subscriber
from refit.pipeline.config.compose import Override, as_strings, compose, instantiate
from refit.pipeline.errors import ConfigError
from refit.pipeline.history.format import Entry
from refit.pipeline.publishing import rollback as marking
from refit.pipeline.reading.reader import HistoryReader

if TYPE_CHECKING:  # so that a look at a history does not import torch
    from refit.pipeline.graph.graph import Graph
    from refit.pipeline.publishing.publisher import Publisher
    from refit.pipeline.subscribing.subscriber import Subscriber


def publisher(*overrides: Override, graph: Graph | None = None, group: Any = None) -> Publisher:
    """Open the trainer's side, for example `refit.publisher("uri=s3://bucket/run1")`.

    `graph` replaces the configured stages. `group` is the ranks that publish together: by default all of
    `torch.distributed`, if it is initialised; otherwise a process group, a `refit.Group`, or `refit.ALONE`.
    """
    return open_publisher(compose(overrides), graph=graph, group=group)


def subscriber(target: Any, *overrides: Override, graph: Graph | None = None, group: Any = None) -> Subscriber:
    """Open a generator's side on a module, a mapping of tensors, a list of `Shard` or an `Engine`, written in place.

    `graph` and `group` are as for `publisher`; the group is the ranks of one engine. `target` may also be vLLM's
    offline `LLM`, whose own workers are the ranks.
    """
    if isinstance(target, str):
        raise ConfigError("subscriber: the first argument is the model to write into; the overrides come after it.")
    if any(kind.__name__ == "LLM" and kind.__module__.startswith("vllm.") for kind in type(target).__mro__):
        if graph is not None or group is not None:
            raise ConfigError(
                "subscriber: an LLM's workers open the subscribers, so give overrides, not graph= or group=."
            )
        from refit.stages.engines.servers.offline import LlmSubscriber

        return cast("Subscriber", LlmSubscriber(target, as_strings(overrides)))  # it has the same methods
    return open_subscriber(target, compose(overrides), graph=graph, group=group)


def history(*overrides: Override) -> HistoryReader:
    """Open a history to look at it: tables of versions and of changes, single versions, bisection and a report."""
    return open_reader(compose(overrides))


def graph(*overrides: Override) -> Graph:
    """The graph that the overrides describe, to look at, or to change and pass as `graph=`."""
    return build_graph(compose(overrides))


def tensors(*overrides: Override) -> Any:
    """Single tensors by key, in the store that `uri` names: put, get, remove, save and load."""
    config = compose(overrides)
    return instantiate(config.tensors, _partial_=True)(open_store(config))


def rollback(*overrides: Override, version: str | None = None, release: bool = False) -> Entry | None:
    """Hold all who follow the newest version at `version`, while the trainer may go on; or with `release` let them go.

    Gives the entry that is, or was, held. Call it from one process.
    """
    return set_hold(compose(overrides), version, release)


def pin(*overrides: Override, version: str, remove: bool = False, only: bool = False) -> Entry:
    """Keep `version` from clean-up, and all later ones unless `only`; or with `remove` stop keeping it."""
    return set_pin(compose(overrides), version, remove, only)


def set_hold(config: Any, version: str | None, release: bool) -> Entry | None:
    """`rollback`, for the command too, which has composed its config already."""
    if not isinstance(release, bool) or release == (version is not None):
        raise ConfigError("rollback: give either version=NAME, to hold followers there, or release=true.")
    if version is not None and config.uri is None and instantiate(config.upload).serves_base:
        raise ConfigError("rollback: with no uri only the trainer's newest version exists. Give both sides a uri.")
    with open_reader(config) as reader:
        if version is None:
            return marking.release(reader.logged)
        return marking.hold(reader.logged, reader.by_metadata(version))


def set_pin(config: Any, version: str | None, remove: bool, only: bool) -> Entry:
    if version is None or not isinstance(remove, bool) or not isinstance(only, bool):
        raise ConfigError("pin: give version=NAME; only=true to keep just that one, or remove=true to unpin it.")
    with open_reader(config) as reader:
        version = reader.by_metadata(version)
        return marking.unpin(reader.logged, version) if remove else marking.pin(reader.logged, version, only)
