"""What an operator does to a history: hold its followers at an older version, and keep versions from clean-up."""

import logging
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from refit.pipeline.errors import IntegrityError, MissingError
from refit.pipeline.history import keys
from refit.pipeline.history.format import DIGESTS, Entry, no_weights
from refit.pipeline.history.history import History
from refit.pipeline.history.log import Marked, Marks
from refit.pipeline.history.route import Router

log = logging.getLogger("refit")


def hold(history: History, version: str) -> Entry:
    """Have whoever follows the newest version serve this one, until `release`."""
    entry = _find(history, version)
    target = history.version(entry)
    if target.manifest.encoding == DIGESTS:
        raise no_weights(entry.version, history.uri)
    Router(
        history, target, None, np.ones(len(target.layout.schema), bool)
    ).stretches()  # a new generator must get there
    before = None

    def edit(marked: Marked) -> Marked:
        nonlocal before
        before = marked.hold
        return replace(marked, hold=entry)

    _keep(history, entry, edit, lambda marked: replace(marked, hold=before))
    log.info("Followers of %s are held at %s", history.uri, entry.version)
    return entry


def release(history: History) -> Entry | None:
    """Let followers go to the newest version again. Gives the entry at which they were held, if they were."""
    with suppress(IntegrityError):  # this only checks the uri, and a damaged entry also shows that a history is there
        _newest(history)
    held = None

    def edit(marked: Marked) -> Marked:
        nonlocal held
        held = marked.hold
        return replace(marked, hold=None)

    Marks(history.log).change(edit)
    log.info("Followers of %s go to the newest version", history.uri)
    return held


def pin(history: History, version: str) -> Entry:
    entry = _find(history, version)

    def without(marked: Marked) -> Marked:
        return replace(marked, pins=tuple(pinned for pinned in marked.pins if pinned != entry))

    _keep(history, entry, lambda marked: replace(marked, pins=tuple(dict.fromkeys([*marked.pins, entry]))), without)
    return entry


def unpin(history: History, version: str) -> Entry:
    """The version need not be readable any more. If several of that name are pinned, all go."""
    name, pins = keys.version_name(version, history.uri), Marks(history.log).read().pins
    if not (found := [pinned for pinned in pins if pinned.version == name]):
        others = f"the pinned versions are {', '.join(pinned.version for pinned in pins)}" if pins else "nothing is"
        raise MissingError(f"pin: {name} is not pinned in {history.uri}; {others}.")
    Marks(history.log).change(lambda marked: replace(marked, pins=tuple(p for p in marked.pins if p.version != name)))
    return found[-1]


def _newest(history: History) -> Entry:
    if newest := history.newest():
        return newest
    raise MissingError(f"Nothing is published in {history.uri} by Refit. Check the uri.")


def _find(history: History, version: str) -> Entry:
    name, newest = keys.version_name(version, history.uri), _newest(history)
    if entry := history.find(name, newest):
        return entry
    raise MissingError(f"{history.uri} has no version {name!r}; its newest is {newest.version}. See `refit inspect`.")


def _keep(history: History, entry: Entry, edit: Callable[[Marked], Marked], undo: Callable[[Marked], Marked]) -> None:
    """Mark `entry`, unless a clean-up that is under way has already decided to remove it."""
    marks = Marks(history.log)
    if not marks.doomed(entry.number):
        marks.change(edit)
        if not marks.doomed(entry.number):
            return
        marks.change(undo)
    raise MissingError(f"{entry.version} is being removed from {history.uri} by clean-up. Choose a later version.")
