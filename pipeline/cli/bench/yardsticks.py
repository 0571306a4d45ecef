"""What each step is compared with: an in-memory copy, whole-model XOR, and a sparse sync in plain torch.

The last is what anyone can write in ten lines. It verifies nothing and syncs no file.
"""

import time
import zlib

import numpy as np
import torch
import zstandard

from refit.pipeline.cli.bench.workload import Figures, Held
from refit.pipeline.memory.bits import integers, to_host
from refit.pipeline.runtime.threads import ThreadPools

_PIECE_BYTES = 16 << 20  # so that threads share one large tensor


class Yardsticks:
    """Keeps the step before. Both work in memory that exists, so neither is slowed by page faults."""

    def __init__(self, held: Held, workers: ThreadPools) -> None:
        self._held, self._workers = held, workers
        self._live = [integers(tensor).view(-1) for tensor in held.tensors.values() if tensor.ndim or not held.rank]
        self._on_host = held.device.type == "cpu"
        self._staged = self._live if self._on_host else [bits.cpu().pin_memory() for bits in self._live]
        self._spare = [] if self._on_host else [bits.clone() for bits in self._live]
        self._pairs = [(to_host(bits).copy(), to_host(bits)) for bits in self._staged]
        self._pieces = [
            (old.view(np.uint8)[at : at + _PIECE_BYTES], new.view(np.uint8)[at : at + _PIECE_BYTES])
            for old, new in self._pairs
            for at in range(0, new.nbytes, _PIECE_BYTES)
        ]

    def measure(self) -> Figures:
        """Once after each step. `xor_seconds` is added over threads, as the times of our stages are."""
        figures = {} if self._on_host else {"to_host_seconds": self._device_copy(self._staged)}
        seconds, sizes = zip(*self._workers.map(_xor, self._pairs), strict=True)
        changed = sum(np.count_nonzero(xor) * xor.itemsize for xor, _ in self._pairs)
        start = time.perf_counter()
        self._workers.map(lambda pair: np.copyto(*pair), self._pieces)
        copy_seconds = time.perf_counter() - start if self._on_host else self._device_copy(self._spare)
        totals = {"xor_seconds": sum(seconds), "xor_bytes": sum(sizes), "changed_bytes": int(changed)}
        return figures | totals | {"copy_seconds": copy_seconds}

    def _device_copy(self, targets: list[torch.Tensor]) -> float:
        self._held.synchronize()
        start = time.perf_counter()
        for target, source in zip(targets, self._live, strict=True):
            target.copy_(source, non_blocking=True)
        self._held.synchronize()
        return time.perf_counter() - start


def _xor(pair: tuple[np.ndarray, np.ndarray]) -> tuple[float, int]:
    (old, new), start = pair, time.perf_counter()
    size = len(zstandard.compress(np.bitwise_xor(old, new, out=old).data, 1))
    zlib.adler32(new.data)
    return time.perf_counter() - start, size
