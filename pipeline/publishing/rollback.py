"""What an operator does to a history: hold its followers at an older version, and keep versions from clean-up."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from refit.pipeline.errors import IntegrityError, MissingError, log
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.history import keys
from refit.pipeline.history.format import DIGESTS, Entry, no_weights
from refit.pipeline.history.history import History
from refit.pipeline.history.log import Pin
from refit.pipeline.history.retention import milestones_below_floor
from refit.pipeline.history.route import Router

T = TypeVar("T")


def hold(history: History, version: str) -> Entry:
    """Have whoever follows the newest version serve this one, until `release`."""
    entry = _find(history, version)
    target = history.version(entry)
    if target.manifest.encoding == DIGESTS:
        raise no_weights(entry.version, history.uri)
    every_tensor = np.ones(len(target.layout.schema), bool)
    Router(history, target, None, every_tensor).stretches()  # raises unless a new generator can get there
    marks, held = history.marks, partial(replace, hold=entry, held_after=_newest(history).number, copied=False)
    _keep(history, entry, lambda: marks.change(held), undo=lambda before: marks.change(lambda _: before))
    log.info("Followers of %s are held at %s", history.uri, entry.version)
    return entry


def release(history: History) -> Entry | None:
    """Let followers go to the newest version again. Gives the entry at which they were held, if they were."""
    with suppress(IntegrityError):  # this only checks the uri, and a damaged entry also shows that a history is there
        _newest(history)
    held = history.marks.change(partial(replace, hold=None)).hold
    log.info("Followers of %s go to the newest version", history.uri)
    return held


def pin(history: History, version: str, only: bool = False) -> Entry:
    """Keep `version` from clean-up; and all later ones too, unless `only`."""
    entry, marks = _find(history, version), history.marks
    if only:
        # It is never taken back, since `retention.keep_every` may have made the same pin, in time.
        _keep(history, entry, lambda: marks.pin(Pin(entry, only)), undo=lambda _: None)
        marks.remove([Pin(entry)])
    elif entry.number < history.log.floor:
        raise MissingError(f"pin: {entry.version} is a milestone already, and versions after it have been deleted.")
    else:
        _keep(history, entry, lambda: marks.pin(Pin(entry)), undo=lambda _: marks.remove([Pin(entry)]))
    return entry


def unpin(history: History, version: str) -> Entry:
    """The version need not be readable any more. If several of that name are pinned, all go."""
    name, pins = keys.version_name(version, history.uri), history.marks.pins()
    if not (found := [pin for pin in pins if name in (pin.entry.version, pin.entry.unique_name)]):
        others = f"the pinned versions are {listed(pin.entry.label for pin in pins)}" if pins else "nothing is"
        raise MissingError(f"pin: {name} is not pinned in {history.uri}; {others}.")
    history.marks.remove(found)
    return found[-1].entry


def _newest(history: History) -> Entry:
    if newest := history.newest():
        return newest
    raise MissingError(f"Nothing is published in {history.uri} by Refit. Check the uri.")


def _find(history: History, version: str) -> Entry:
    name, newest = keys.version_name(version, history.uri), _newest(history)
    if entry := history.find(name, newest):
        return entry
    advice = history.superseded_note(name) or "See `refit inspect`."
    raise MissingError(f"{history.uri} has no version {name!r}; its newest is {newest.version}. {advice}")


def _keep(history: History, entry: Entry, mark: Callable[[], T], undo: Callable[[T], object]) -> None:
    """Mark `entry`, unless a clean-up that is under way has already decided to remove it.

    If that shows only after the mark was made, `undo` is called with what `mark` gave.
    """
    marks = history.marks
    if entry.number < history.log.floor and entry.number in milestones_below_floor(history):
        mark()
        return
    if not marks.doomed(entry.number):
        result = mark()
        if not marks.doomed(entry.number):
            return
        undo(result)
    raise MissingError(f"{entry.version} is being removed from {history.uri} by clean-up. Choose a later version.")
