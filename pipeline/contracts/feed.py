"""The data that passes from the subscriber through its transfer stage to its install stage.

A `Request` says what one rank needs. The transfer stage answers with a `Route`, whose `Leg`s hold one `Feed` for each
version on the way. The install stage turns those into a `Patch`, and later writes it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from refit.pipeline.contracts.context import Context
from refit.pipeline.errors import DeadlineError, IntegrityError, MissingError, RefitError, StoreError
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.geometry.plan import Window
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.chunk import Delta, Op
from refit.pipeline.memory.memory import Write
from refit.pipeline.memory.rank_memory import RankMemory
from refit.pipeline.runtime.metrics import Metrics
from refit.pipeline.runtime.spool import Spool

ROUTE_ERRORS = (StoreError, IntegrityError, DeadlineError)  # after one of these, another route may still work


class Feed:
    """One version's chunks. The calls are `fetch`, then `changes` and `delta` for each chunk, then `close`.

    A `Window` names a chunk of the trainer that overlaps this rank, by `.rank` and `.chunk`, with its `.size` in
    elements and their `.width` in bytes.
    """

    layout: Layout  # how the trainer cut this version into chunks
    whole: bool  # whether the deltas hold every element, and so need no earlier version
    needs_base = False  # whether `delta` calls `base`

    def fetch(self, windows: Sequence[Window]) -> None:
        """Start to fetch. Called once, with every chunk that will be asked for."""

    def changes(self, window: Window) -> bool:
        """Whether this version changes that chunk."""
        return True

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        """Called once for each chunk that changes, from several threads. `base` gives the chunk's old bits.

        The caller takes over the arrays. If they are writable views on memory from `Request.spool`, they are not
        copied again.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Stop any read that is still running. The deltas that were given out stay valid."""


class UndoneFeed(Feed):
    """A delta in reverse, from its version to the one before. Differences can be reversed, and plain values cannot."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self.layout, self.whole = feed, feed.layout, False

    def fetch(self, windows: Sequence[Window]) -> None:
        self._feed.fetch(windows)

    def changes(self, window: Window) -> bool:
        return self._feed.changes(window)

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        delta = self._feed.delta(window, base)
        if delta.op is Op.SET:
            raise MissingError("A delta on the way back replaced some values, so it cannot be undone.")
        return replace(delta, values=np.negative(delta.values)) if delta.op is Op.ADD else delta

    def close(self) -> None:
        self._feed.close()


@dataclass(frozen=True, eq=False)
class Leg:
    """Versions to apply in order, to some of the tensors. Only the first may be a full version."""

    feeds: Sequence[Feed]
    tensors: np.ndarray  # a flag for each tensor of the version, like `Request.wanted`


@dataclass(eq=False)
class Patch:
    """One rank's part of an install, ready to be written."""

    writes: list[Write]  # each has `apply()` and `undo()`; no two touch the same element
    changes: np.ndarray | None  # what it adds to each tile's digest; with None, all is measured after the write
    changed_bytes: int
    close: Callable[[], None] = lambda: None  # called once, whether or not it was installed


@dataclass(frozen=True, eq=False)
class Route:
    """One way to reach a version: from the live weights or from a snapshot, then through the deltas after it.

    Most routes have one leg. Tensors that have drifted start elsewhere than the rest, and get a leg of their own.
    """

    legs: Sequence[Leg] = ()
    patch: Patch | None = None  # in place of legs, from a transport that reads straight into live memory in the pause
    failure: RefitError | None = None  # in place of both, if this rank could not plan the route

    @classmethod
    def planned(cls, plan: Callable[..., Self], *arguments: Any) -> Self:
        """`plan(*arguments)`, or a failed route if that raises an error which another route may avoid."""
        try:
            return plan(*arguments)
        except ROUTE_ERRORS as error:
            return cls(failure=error)

    def __call__(self, resolve: Callable[[Sequence[Leg]], Patch]) -> Patch:
        """The patch at the end of this route, given the install stage's way of resolving legs. Closes the feeds."""
        if self.failure:
            raise self.failure
        with ExitStack() as stack:
            for feed in (feed for leg in self.legs for feed in leg.feeds):
                stack.callback(feed.close)
            return self.patch or resolve(self.legs)


@dataclass(kw_only=True, eq=False)
class Request:
    """What one rank needs, to get from the weights that it has to `target`."""

    context: Context
    history: History
    rank_memory: RankMemory  # where this rank's weights lie
    target: Version
    held: Version | None  # what the weights were last proven to be
    live: np.ndarray | None  # their digests now, over all ranks; None if they are not worth looking at
    wanted: np.ndarray  # flags the tensors that the engine holds and that differ from the target's
    spool: Spool  # memory for what is fetched, which spills to disk past `memory_bytes`
    metrics: Metrics
    read_seed: Callable[[Version], Feed]  # for a manifest whose encoding is "seed"
    failures: list[RefitError] = field(default_factory=list)  # of the routes so far, the same on all ranks
    wire_bytes: int = 0  # feeds add what they fetch to these two
    wire_seconds: float = 0

    @property
    def version(self) -> str:
        """The name of the target."""
        return self.target.entry.version

    @property
    def shards(self) -> list[Shard]:
        """This rank's live shards of the tensors that the install will change."""
        index = self.rank_memory.schema.index
        return [shard for shard in self.rank_memory.memory.shards if self.wanted[index[shard.name]]]

    @property
    def site(self) -> RankMemory:
        """The name that `rank_memory` has in stages written for release 0.1."""
        return self.rank_memory
