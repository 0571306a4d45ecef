"""Looking for lost or damaged objects among those that generators still need.

One lost delta would block every generator behind it until the next snapshot. Found early, it costs one snapshot.
"""

import contextlib
import logging
from functools import partial

from refit.pipeline.errors import IntegrityError, MissingError, RefitError
from refit.pipeline.graph.session import Session
from refit.pipeline.history import keys
from refit.pipeline.history.entry import Ref
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Manifest
from refit.pipeline.history.readback import read_back
from refit.pipeline.publishing.tip import Tip

log = logging.getLogger("refit")

# Read back from each version as a matter of course. Behind a relay, generators draw only one delta from the store, so
# beyond a trifle this is also at most a share of the version.
_SAMPLE_BYTES, _TRIFLE_BYTES, _SAMPLE_SHARE = 16 << 20, 64 << 10, 8
_COMPLAINT_BYTES = 8 << 30  # read back from a version that a generator has failed to install


class LossFinder:
    """Runs on the leader's maintenance thread."""

    def __init__(self, session: Session, history: History) -> None:
        self._session, self._history = session, history
        self._lost: int | None = None  # the latest entry that was found unreadable
        self._snapshot: int | None = None  # the entry of the last snapshot, which may replace a whole version
        self._older = 0  # goes down the chain, one entry at each look, and then begins again
        self._complaints: set[int] = set()  # the entries that have been read back for a generator that still fails

    def breaks(self, tip: Tip) -> bool:
        """Whether a late joiner would need something that is lost."""
        return self._lost is not None and self._lost >= tip.start

    def forget(self, snapshot: int | None = None) -> None:
        """Nothing that is needed is lost, now that there is this `snapshot` or another history."""
        self._lost, self._snapshot = None, snapshot

    def look(self, tip: Tip) -> None:
        """Check the three newest versions, one older one in turn, and any that generators fail on."""
        if tip.entry is None or self.breaks(tip):
            return
        newest = tip.entry.number
        self._older = self._older - 1 if tip.start < self._older <= newest else newest - 3
        sample = min(max(tip.entry.wire_bytes // _SAMPLE_SHARE, _TRIFLE_BYTES), _SAMPLE_BYTES)
        budgets = {self._older: 0, newest - 2: 0, newest - 1: sample, newest: 0}  # bytes to read back from each
        budgets |= dict.fromkeys(self._complained_of(tip), _COMPLAINT_BYTES)
        for number in sorted((number for number in budgets if number >= tip.start), reverse=True):
            try:
                self._check(number, tip, budgets[number])
            except (MissingError, IntegrityError) as error:
                log.warning("Generators cannot get past entry %d until there is a whole copy: %s", number, error)
                self._lost = number
                return

    def _complained_of(self, tip: Tip) -> set[int]:
        """The entries that lie ahead of generators which report an error. Only a control plane knows of any."""
        assert tip.entry is not None
        newest, numbers = tip.entry.number, set[int]()
        with contextlib.suppress(RefitError):
            for state in self._session.announcer.standings():
                if state.error and state.alive:
                    numbers.update(range(max(tip.start, 0 if state.number is None else state.number + 1), newest + 1))
        fresh, self._complaints = numbers - self._complaints, numbers
        return fresh

    def _check(self, number: int, tip: Tip, most_bytes: int) -> None:
        history, context = self._history, self._session.context
        entry = history.log.read(keys.LOG, number)
        if number == tip.start and (entry.parent is not None or number == self._snapshot):
            entry = history.snapshot(number)
        manifest = history.manifest(entry)
        if entry == tip.entry:
            history.workers.map_io(partial(self._check_shared, manifest), [manifest.layout, *manifest.files.values()])
        read_back(history, context.store, manifest, context.checksums, most_bytes)

    def _check_shared(self, manifest: Manifest, ref: Ref) -> None:
        """Every later version refers to these objects again, so damage to one would never pass by itself."""
        if ref == manifest.layout or ref.size <= _TRIFLE_BYTES:
            self._history.read(ref)
        else:
            self._history.catalog.size(ref.key)
