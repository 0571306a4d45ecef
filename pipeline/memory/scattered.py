"""A chunk whose pieces still lie apart, in the trainer's own tensors."""

from typing import TypeAlias

import numpy as np

from refit.pipeline.geometry.tiles import OFFSET
from refit.pipeline.memory.bits import Bits, scratch
from refit.pipeline.memory.host import READ, move
from refit.pipeline.memory.scanned import Scanned


class Scattered:
    """Kernels that can follow the spans do, so that joining many small tensors costs no copy.

    Each span is one run of host memory, and one run of the chunk. They are in the chunk's order.
    """

    def __init__(self, spans: np.ndarray, size: int, itemsize: int) -> None:
        self.spans, self.itemsize, self.nbytes = spans, itemsize, size * itemsize
        self._joined: np.ndarray | None = None

    def __len__(self) -> int:
        return self.nbytes // self.itemsize

    def by_piece(self, digests: np.ndarray, pieces: np.ndarray) -> np.ndarray:
        """From a digest for each span, one for each of the chunk's pieces."""
        if len(pieces) == len(digests):
            return digests
        return np.add.reduceat(digests, np.searchsorted(self.spans[:, OFFSET], pieces[:, OFFSET]))

    def joined(self) -> np.ndarray:
        if self._joined is None:
            self._joined = scratch(len(self), self.itemsize)
            move(self.spans, self._joined, READ)
        return self._joined


Content: TypeAlias = Bits | Scattered | Scanned  # the forms that a chunk's bits come in


def joined(content: Content) -> Bits:
    return content.joined() if isinstance(content, Scattered | Scanned) else content
