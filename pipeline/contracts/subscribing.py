"""The contracts of the generator's slots."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from refit.pipeline.contracts.engine import Engine
from refit.pipeline.contracts.stage import Stage
from refit.pipeline.geometry.schema import Schema
from refit.pipeline.history.entry import Entry

if TYPE_CHECKING:
    from collections.abc import Sequence

    from refit.pipeline.contracts.feed import Request, Route
    from refit.pipeline.geometry.shard import Shard
    from refit.pipeline.history.history import History
    from refit.pipeline.memory.memory import Memory
    from refit.pipeline.memory.rank_memory import RankMemory


class Transferer(Stage):
    """Finds ways to a version. Every rank calls each method, in the same order."""

    def __call__(self, request: "Request") -> Iterator["Route"]:
        """Routes, best first. The next is asked for when one fails on any rank, so all ranks must yield alike."""
        raise NotImplementedError

    def history(self, own: "History") -> "History":
        """The history to follow, given the one in the catalog."""
        return own

    def rewriting(self) -> AbstractContextManager[object]:
        """Surrounds every write to the live weights, and the pause with it."""
        return nullcontext()

    def serving(self, entry: Entry, site: "RankMemory") -> None:
        """The live weights are proven to be `entry`, after an install or an undo. Must not raise."""


class Installer(Stage):
    """Turns feeds into a `Patch` for one rank's memory."""

    def engine(self, target: Any) -> Engine:
        raise NotImplementedError

    def memory(self, schema: Schema, shards: "Sequence[Shard]") -> "Memory":
        raise NotImplementedError
