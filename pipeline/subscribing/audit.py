"""Comparing live weights with a version's digests, whoever put the weights there."""

import itertools
from collections import ChainMap
from collections.abc import Callable
from math import prod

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
        schema, checked = memory.schema, ~memory.ignored
        differing = checked & (digests != version.digests)

        def extra_bytes() -> dict[str, int]:
            """The full sizes of the tensors that this rank holds and the version lacks."""
            extra = set() if self._session.installer.partial else set(memory.extra)
            shards = [shard for shard in reader.shards(schema) if shard.name in extra] if extra else []
            return {shard.name: prod(shard.shape or shard.tensor.shape) * shard.tensor.itemsize for shard in shards}

        def report(ranks: list[dict[str, int]]) -> CheckReport:
            model_bytes = schema.total_bytes + sum(ChainMap(*ranks).values())
            read_most = 2 * int(schema.nbytes[checked].sum()) > model_bytes
            return CheckReport(
                version=version.entry.version,
                matches=read_most and not differing.any(),
                differing=memory.names(differing),
                stale=_earlier_matches(history, version, digests, differing),
                unchecked=(*itertools.compress(schema.names, memory.ignored), *memory.extra),
                checked=int(checked.sum()),
            )

        return group.agree("check", extra_bytes, report)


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
