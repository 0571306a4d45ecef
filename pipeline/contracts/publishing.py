"""The contracts of the publisher's slots. The announce stage's is in `announcer`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np
import torch

from refit.pipeline.contracts.stage import Stage
from refit.pipeline.history.entry import Entry
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.store import Buffer

if TYPE_CHECKING:
    from refit.pipeline.history.draft import Draft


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
