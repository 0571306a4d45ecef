"""Waiting until generators serve a version, for on-policy training."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from refit.pipeline.errors import ConfigError, DeadlineError, MissingError, StoreError, log
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.graph.runner import Session
from refit.pipeline.history.format import Entry
from refit.pipeline.stage import GeneratorState

_LOOK_S = 0.5  # how often the store is asked why generators are late


@dataclass(frozen=True)
class GeneratorLag:
    """How one generator keeps up."""

    name: str
    version: str | None
    lag: int | None  # versions behind the newest; None while it serves none of this history
    pause_seconds: float | None  # of its last install


def generator_lags(session: Session, newest: Entry | None) -> list[GeneratorLag]:
    """Those that answer. Where no control plane does, there are none: this is for logs, and must not stop training."""
    try:
        states = [state for state in session.announcer.standings() if state.alive]
    except (ConfigError, StoreError):
        return []

    def lag(number: int | None) -> int | None:
        return newest.number - number if newest and number is not None and number <= newest.number else None

    return [GeneratorLag(state.generator, state.version, lag(state.number), state.pause_seconds) for state in states]


def await_generators(
    session: Session,
    newest: Entry | None,
    version: str | None,
    quorum: int | None,
    start: float,
    timeout_s: float,
    can_repair: Callable[[], bool],
) -> list[str] | None:
    """The generators that got there. None if some have failed, and `can_repair` says that a snapshot would help."""
    if quorum is not None and (type(quorum) is not int or quorum < 1):
        raise ConfigError(f"wait: quorum is {quorum!r}; it must be a number of generators from 1 up, or None for all.")
    entry = session.history.find(version, newest) if version is not None else newest or session.history.newest()
    if entry is None:
        found = f"{version} has not" if version else "nothing has"
        note = session.history.superseded_note(version) if version else ""
        raise MissingError(f"wait: {found} been published to {session.history.uri}. {note}".rstrip())
    held: Entry | None = None
    marks, looked_at = session.history.marks, -math.inf

    def serves(state: GeneratorState) -> bool:
        """An earlier history under the same name had these numbers too, so the weights must be this log's."""
        if held and (state.number, state.fingerprint) == (held.number, held.fingerprint):
            return True
        if state.number is None or state.number < entry.number:
            return False
        logged = entry if state.number == entry.number else session.history.log.sound_entry(state.number)
        return logged is not None and state.fingerprint == logged.fingerprint

    while True:
        try:
            states = session.announcer.standings()
        except StoreError as error:  # the control plane may be restarting
            found = str(error)
        else:
            # Only live generators count. But with no `quorum` and none left to wait for, a job's last install will do.
            all_gone = not quorum and not any(state.alive for state in states)
            there = {state.generator: state for state in states if (state.alive or all_gone) and serves(state)}
            late = sorted((state for state in states if state.generator not in there), key=lambda each: not each.alive)
            enough = len(there) >= quorum if quorum else there and not any(state.alive for state in late)
            if enough:
                if late and not quorum:
                    names = listed(state.generator for state in late)
                    log.warning("Did not wait for generators that have stopped answering: %s.", names)
                if held and held.number < entry.number:
                    log.warning("Generators are held at %s by a rollback, and not at %s.", held.version, entry.version)
                return list(there)
            if time.monotonic() - looked_at >= _LOOK_S:
                with contextlib.suppress(StoreError):
                    held = marks.read().hold
                if held:
                    session.history.refuse_outdated_hold("wait", entry)
                if any(state.error for state in late) and can_repair():
                    return None
                looked_at = time.monotonic()
                continue
            found = f"{len(there)} of {len(states)} known generators got there"
            if late:
                found += f", but not {listed((_described(state, entry) for state in late), most=32)}"
            if not states:
                found += f". Each needs announce=grpc, and the same uri or run={session.context.run}"
        if (waited := time.monotonic() - start) >= timeout_s:
            wanted = f"{held.version}, at which a rollback holds them," if held else entry.version
            raise DeadlineError(f"wait: {wanted} is not served by {quorum or 'all'} after {timeout_s:g} s: {found}.")
        time.sleep(min(max(waited / 10, 0.002), 0.25))


def _described(state: GeneratorState, entry: Entry) -> str:
    other = " of another history" * (state.alive and state.number is not None and state.number >= entry.number)
    notes = [f"at {state.version or 'no version'}{other}", "" if state.alive else "not answering", state.error]
    return f"{state.generator} ({', '.join(filter(None, notes))})"
