"""What stages in particular slots offer beside `__call__`. The announce stage's is in `announcer`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from refit.pipeline.contracts.engine import Engine
from refit.pipeline.contracts.stage import Stage
from refit.pipeline.geometry.schema import Schema
from refit.pipeline.history.entry import Entry
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.store import Buffer

if TYPE_CHECKING:
    from collections.abc import Sequence

    from refit.pipeline.contracts.feed import Request, Route
    from refit.pipeline.geometry.shard import Shard
    from refit.pipeline.history.draft import Draft
    from refit.pipeline.history.history import History
    from refit.pipeline.memory.memory import Memory
    from refit.pipeline.memory.rank_memory import RankMemory


class Encoder(Stage):
    """Turns a `Delta` into a `Record`, and back. A subscriber needs a stage of the same `name` in its graph."""

    name: str  # stored in manifests
    needs_base = False  # whether `decode` calls `base`

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> Delta:
        """The delta in a record of a chunk with `size` elements of `width` bytes. `data` is not trusted.

        `base` gives the chunk's bits before the change, and is None in a whole version.
        """
        raise NotImplementedError


class Checksummer(Stage):
    """Gives a chunk's `Sums`, and seals stored records so that a damaged one is named before it is decoded."""

    name: str  # stored in manifests

    def seal(self, data: Buffer) -> int:
        """32 bits; always 0 for no seal."""
        return 0


class Uploader(Stage):
    """Puts one rank's records where generators can read them, and gives a `Receipt`."""

    whole_tensors = False  # whether each tensor must be whole on one rank, in chunks of its own
    snapshots = "beside"  # the `snapshot.mode` that suits this format
    serves_base = False  # whether readers read the publisher's base, which is then kept under any diff

    def check(self, draft: "Draft") -> None:
        """Refuse a version that this format cannot hold. Called on the leader, before any upload."""

    def allocate(self, nbytes: int, device: torch.device) -> torch.Tensor:
        """The flat uint8 memory of this rank's base; `Grid.offsets` says where each chunk lies in it."""
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    def rewriting(self, entry: Entry | None) -> AbstractContextManager[object]:
        """Surrounds every write to the base. If the block ends well the base holds `entry`, or with None no version."""
        return nullcontext()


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
