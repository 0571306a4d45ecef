"""The parts given to `put`, read as one run of bytes without joining them."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from refit.pipeline.store import Buffer, Store

_COMPARE_BYTES = 16 << 20


class Joined:
    def __init__(self, parts: Sequence[Buffer]) -> None:
        views = (part.data if isinstance(part, np.ndarray) else memoryview(part) for part in parts)
        self.views = [view.cast("B") for view in views if view.nbytes]
        self._starts = [0, *accumulate(view.nbytes for view in self.views)]
        self.size = self._starts[-1]

    def between(self, start: int, stop: int) -> list[memoryview]:
        """Views of the bytes from `start` up to `stop`, or to the end."""
        pieces, index = [], bisect_right(self._starts, start) - 1
        while index < len(self.views) and self._starts[index] < stop:
            first = self._starts[index]
            pieces.append(self.views[index][max(start - first, 0) : stop - first])
            index += 1
        return pieces

    def equals(self, store: Store, key: str) -> bool:
        """Whether the object `key` holds just these bytes, compared in bounded memory."""
        if store.size(key) != self.size:
            return False
        scratch = np.empty(min(self.size, _COMPARE_BYTES), np.uint8)
        for start in range(0, self.size, _COMPARE_BYTES):
            stored = scratch[: self.size - start]
            store.read_into(key, start, stored)
            if b"".join(self.between(start, start + stored.size)) != stored.tobytes():
                return False
        return True
