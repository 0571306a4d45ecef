"""Reading, holding and pinning a configured history, for the commands and for Python alike."""

import copy
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from refit.pipeline.config.build import OpenLog, open_subscriber
from refit.pipeline.config.compose import compose, instantiate
from refit.pipeline.errors import ConfigError, MissingError
from refit.pipeline.history.format import Entry
from refit.pipeline.publishing import rollback as marking
from refit.pipeline.reading.reader import HistoryReader
from refit.pipeline.runtime.group import ALONE

if TYPE_CHECKING:
    from refit.pipeline.subscribing.subscriber import Subscriber


def open_reader(config: DictConfig) -> HistoryReader:
    """Its subscribers only look at versions, so they announce nothing and serve no metrics."""

    def subscribe(target: Any) -> "Subscriber":
        quiet = copy.deepcopy(config)
        quiet.announce, quiet.metrics_address = compose([]).announce, None
        if config.uri and instantiate(config.upload).serves_base:  # old versions are in the store alone
            quiet.transfer = compose([]).transfer
        return open_subscriber(target, quiet, group=ALONE)

    return HistoryReader(OpenLog(config), subscribe)


def by_metadata(config: DictConfig, version: str) -> str:
    """The name of the version that "step=40" means. Any other text, and one that matches nothing, is a name."""
    if isinstance(version, str) and "=" in version:
        with suppress(MissingError), open_reader(config) as reader:
            return reader.name(reader.find(version))
    return version


def rollback(config: DictConfig, version: str | None, release: bool) -> Entry | None:
    if not isinstance(release, bool) or release == (version is not None):
        raise ConfigError("rollback: give either version=NAME, to hold followers there, or release=true.")
    if version is not None and config.uri is None and instantiate(config.upload).serves_base:
        raise ConfigError("rollback: with no uri only the trainer's newest version exists. Give both sides a uri.")
    with OpenLog(config) as opened:
        if version is None:
            return marking.release(opened.history)
        return marking.hold(opened.history, by_metadata(config, version))


def pin(config: DictConfig, version: str | None, remove: bool, only: bool) -> Entry:
    if version is None or not isinstance(remove, bool) or not isinstance(only, bool):
        raise ConfigError("pin: give version=NAME; only=true to keep just that one, or remove=true to unpin it.")
    version = by_metadata(config, version)
    with OpenLog(config) as opened:
        return marking.unpin(opened.history, version) if remove else marking.pin(opened.history, version, only)
