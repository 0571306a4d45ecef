"""Comparing live weights with a version's digests, whoever put the weights there."""

import itertools
from collections.abc import Callable

import numpy as np

from refit.pipeline.errors import IntegrityError, MissingError
from refit.pipeline.graph.runner import Session
from refit.pipeline.history.format import Version
from refit.pipeline.history.history import History
from refit.pipeline.patching import PatchBuilder
from refit.pipeline.runtime.report import CheckReport, Metrics
from refit.pipeline.subscribing.transaction import LiveWeights

_LOOK_BACK = 32  # earlier versions in which a tensor that differs is looked for; each costs one manifest


class Auditor:
    """Every rank calls `check` together, and all get one report."""

    def __init__(self, live: LiveWeights, session: Session) -> None:
        self._live = self._reading = live
        self._session, self._builder = session, PatchBuilder(session, live.history)

    def check(self, read: Callable[[], Version]) -> CheckReport:
        group, history = self._session.context.group, self._live.history
        reader = group.each("check", self._live.engine.engine_to_check)
        if reader is self._live.engine:
            self._reading = self._live
        elif reader is not self._reading.engine:
            self._reading = LiveWeights(reader, self._session, history, incomplete=True)
        version, memory = self._reading.fit(read, partial=True)
        _, digests = self._builder.measure(memory, Metrics())
        self._reading.notice_drift(memory, digests)
        unequal = memory.names(digests != version.digests)

        def report(transformed: list[list[str]]) -> CheckReport:
            names = memory.schema.names
            skipped = {*itertools.compress(names, memory.ignored), *itertools.chain(*transformed)}
            checked = np.array([name not in skipped for name in names], bool)
            differing = checked & (digests != version.digests)
            return CheckReport(
                version=version.entry.version,
                matches=bool(checked.any() and not differing.any()),
                differing=memory.names(differing),
                stale=_earlier_matches(history, version, digests, differing),
                unchecked=(*itertools.compress(names, ~checked), *memory.extra),
                checked=int(checked.sum()),
            )

        return group.agree("check", lambda: list(reader.transformed_among(unequal)), report)


def _earlier_matches(history: History, version: Version, digests: np.ndarray, differing: np.ndarray) -> dict[str, str]:
    """For each differing tensor that has one, the latest earlier version whose bits it holds."""
    schema, left, found = version.layout.schema, differing.copy(), dict[str, str]()
    if not left.any() or version.entry.foreign:
        return found
    for entry in itertools.islice(history.entries(version.entry), 1, 1 + _LOOK_BACK):
        try:
            earlier = history.version(entry)
        except (MissingError, IntegrityError):
            continue
        if earlier.layout.schema.names == schema.names:
            same = left & (digests == earlier.digests)
            found |= dict.fromkeys(itertools.compress(schema.names, same), entry.version)
            left &= ~same
        if not left.any():
            break
    return found
