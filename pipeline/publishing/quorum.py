"""Waiting until generators serve a version, for on-policy training."""

import logging
import time

from refit.pipeline.contracts.announcer import GeneratorState
from refit.pipeline.errors import ConfigError, DeadlineError, IntegrityError, MissingError, StoreError
from refit.pipeline.geometry.schema import listed
from refit.pipeline.graph.session import Session
from refit.pipeline.history.entry import Entry

log = logging.getLogger("refit")


def await_generators(
    session: Session, newest: Entry | None, version: str | None, quorum: int | None, timeout_s: float
) -> list[str]:
    if quorum is not None and (type(quorum) is not int or quorum < 1):
        raise ConfigError(f"wait: quorum is {quorum!r}; it must be a number of generators from 1 up, or None for all.")
    entry = session.history.find(version, newest) if version is not None else newest or session.history.newest()
    if entry is None:
        raise MissingError(
            f"wait: {version or 'nothing'} has {'not ' if version else ''}been published to {session.history.uri}."
        )
    start = time.monotonic()

    def serves(own: GeneratorState) -> bool:
        """An earlier history under the same name had these numbers too, so the weights must be this log's."""
        if own.number is None or own.number < entry.number:
            return False
        try:
            logged = entry if own.number == entry.number else session.history.entry(own.number)
        except (MissingError, IntegrityError):
            return False
        return own.fingerprint == logged.fingerprint

    while True:
        try:
            standings = session.announcer.standings()
            there = [own.generator for own in standings if serves(own)]
        except StoreError as error:  # the control plane may be restarting
            found = str(error)
        else:
            silent = [state.generator for state in standings if not state.alive and state.generator not in there]
            if len(there) >= (quorum or max(len(standings) - len(silent), 1)):
                if silent and not quorum:
                    log.warning("Did not wait for generators that have stopped answering: %s.", listed(silent))
                return there
            behind = listed((_described(own, entry) for own in standings if own.generator not in there), most=32)
            found = f"{len(there)} of {len(standings)} known generators got there" + (
                f", but not {behind}" if behind else ""
            )
            if not standings:
                found += f". Each needs announce=grpc, and the same uri or run={session.context.run}"
        if (waited := time.monotonic() - start) >= timeout_s:
            raise DeadlineError(
                f"wait: {entry.version} is not served by {quorum or 'all'} after {timeout_s:g} s: {found}."
            )
        time.sleep(min(max(waited / 10, 0.002), 0.25))


def _described(standing: GeneratorState, entry: Entry) -> str:
    held = standing.version or "no version"
    other = " of another history" * (standing.number is not None and standing.number >= entry.number)
    notes = [f"at {held}{other}", "" if standing.alive else "not answering", standing.error]
    return f"{standing.generator} ({', '.join(filter(None, notes))})"
