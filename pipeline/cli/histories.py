"""What the commands that read a history share."""

from omegaconf import DictConfig

from refit.pipeline.errors import MissingError
from refit.pipeline.graph.session import Session
from refit.pipeline.history import keys
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.history import History


def followed(session: Session) -> History:
    """The history that a subscriber would follow, which may be another tool's."""
    return session.stages["transfer"].history(session.history)


def chosen(history: History, config: DictConfig) -> Entry:
    """The entry that `version` names, or the newest. Nothing is waited for."""
    newest = history.newest()
    if newest is None:
        raise MissingError(f"Nothing is published in {history.uri}. Check the uri.")
    if config.get("version") is None:
        return newest
    name = keys.version_name(str(config.version), history.uri)
    if found := history.find(name, newest):
        return found
    raise MissingError(f"{history.uri} has no version {name!r}; its newest is {newest.version}. See `refit inspect`.")
