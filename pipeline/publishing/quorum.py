"""Waiting until generators serve a version, for on-policy training."""

import time

from refit.pipeline.announcer import Standing
from refit.pipeline.entry import Entry
from refit.pipeline.errors import ConfigError, DeadlineError, MissingError, StoreError
from refit.pipeline.schema import listed
from refit.pipeline.session import Session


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
    # A number above the log's newest is of an earlier history under the same name, and does not count.
    start, top = time.monotonic(), (newest or entry).number
    while True:
        try:
            standings = session.announcer.standings()
            if any((own.number or 0) > top for own in standings):
                top = (session.history.newest() or entry).number
        except StoreError as error:  # the control plane may be restarting
            found = str(error)
        else:
            there = [own.generator for own in standings if own.number is not None and entry.number <= own.number <= top]
            if len(there) >= (quorum or max(len(standings), 1)):
                return there
            behind = listed((_described(own) for own in standings if own.generator not in there), most=32)
            found = f"{len(there)} of {len(standings)} known generators got there" + (
                f", but not {behind}" if behind else ""
            )
        if (waited := time.monotonic() - start) >= timeout_s:
            raise DeadlineError(
                f"wait: {entry.version} is not served by {quorum or 'all'} after {timeout_s:g} s: {found}."
            )
        time.sleep(min(max(waited / 10, 0.002), 0.25))


def _described(standing: Standing) -> str:
    notes = [f"at {standing.version or 'no version'}", "" if standing.alive else "not answering", standing.error]
    return f"{standing.generator} ({', '.join(filter(None, notes))})"
