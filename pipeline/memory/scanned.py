"""A chunk that a kernel on a device has already digested, and perhaps compared with the base."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from refit.pipeline.memory.bits import Bits, to_torch


class Changes(NamedTuple):
    """The elements of a chunk whose bits differ from the base's. All three arrays are on the host."""

    positions: np.ndarray  # ascending uint32
    old: np.ndarray
    new: np.ndarray


@dataclass(eq=False)
class Scanned:
    """The built-in stages need only `digests` and `changes`. The bits are fetched when some stage asks for them."""

    size: int
    itemsize: int
    digests: np.ndarray  # of each piece of the captured bits
    fetch: Callable[[], np.ndarray]
    device: torch.device | None  # where the base is, and so where stages expect the bits; None for numpy arrays
    base: Bits | None = None  # what the chunk was compared with
    changes: Changes | None = None  # None with no base, or if too much changed
    _bits: np.ndarray | None = None

    def __len__(self) -> int:
        return self.size

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def on_host(self) -> np.ndarray:
        if self._bits is None:
            self._bits = self.fetch()
        return self._bits

    def joined(self) -> Bits:
        return self.on_host() if self.device is None else to_torch(self.on_host()).to(self.device)
