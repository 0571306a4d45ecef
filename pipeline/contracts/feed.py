"""What passes between the subscriber, its transfer stage and its install stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import numpy as np

from refit.pipeline.contracts.context import Context
from refit.pipeline.errors import RefitError
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.geometry.plan import Window
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.memory.memory import Write
from refit.pipeline.memory.rank_memory import RankMemory
from refit.pipeline.runtime.metrics import Metrics
from refit.pipeline.runtime.spool import Spool


class Feed(Protocol):
    """One version's chunks."""

    layout: Layout
    whole: bool
    needs_base: bool  # whether `delta` calls `base`

    def fetch(self, windows: Sequence[Window]) -> None:
        """Called once, with every chunk that will be asked for."""

    def changes(self, window: Window) -> bool: ...

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        """Called once for each chunk that changes, from several threads.

        The caller takes over the arrays. If they are writable views on memory from `Request.spool`, they are not
        copied again.
        """


@dataclass(frozen=True, eq=False)
class Leg:
    """Feeds to apply in order, to the flagged tensors. Only the first may be whole."""

    feeds: Sequence[Feed]
    tensors: np.ndarray


@dataclass(eq=False)
class Patch:
    """An install, ready but not begun."""

    writes: list[Write]
    changes: np.ndarray | None  # what it adds to each tile's digest; with None, all is measured after the write
    changed_bytes: int
    close: Callable[[], None] = lambda: None  # called once, whether or not it was installed


@dataclass(kw_only=True, eq=False)
class Request:
    """One rank's need to get from the weights that it has to `target`."""

    context: Context
    history: History
    site: RankMemory
    target: Version
    held: Version | None  # what the weights were last proven to be
    live: np.ndarray | None  # their digests now, over all ranks; None if they are not worth looking at
    wanted: np.ndarray  # flags the tensors that the engine holds and that differ from the target's
    spool: Spool
    metrics: Metrics
    read_seed: Callable[[Version], Feed]  # for a manifest whose encoding is "seed"
    failures: list[RefitError] = field(default_factory=list)  # of the routes so far, the same on all ranks
    wire_bytes: int = 0  # routes add to these two
    wire_seconds: float = 0


# A route is given the install stage, as a function of legs. It may also make a patch without it.
Route: TypeAlias = Callable[[Callable[[Sequence[Leg]], Patch]], Patch]
