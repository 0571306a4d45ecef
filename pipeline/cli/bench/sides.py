"""What runs in a benchmark's ranks: the trainer and the generator, which time each move, and the yardsticks."""

import ctypes
import gc
import re
import time
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch
import zstandard

from refit.pipeline.cli.bench.contender import Contender, Move
from refit.pipeline.cli.bench.workload import Figures, Hashes, Held, Specs, Workload
from refit.pipeline.geometry.tensors import Shard
from refit.pipeline.launch.rank import Place
from refit.pipeline.memory.bits import integers, to_host
from refit.pipeline.runtime.threads import ThreadPools

_QUIET_S, _PATIENCE_S = 0.02, 60.0
_PIECE_BYTES = 16 << 20  # so that threads share the copy of one large tensor


class _Side:
    def __init__(self, place: Place, device: str) -> None:
        self._place, self._device = place, device
        self._stack = ExitStack()
        self._moves: dict[str, tuple[Held, Move]] = {}
        self._resident: int | None = None

    def move(self, name: str, number: int) -> Figures:
        held, move = self._moves[name]
        held.synchronize()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        cpu, start = time.process_time(), time.perf_counter()
        figures = move(number)
        held.synchronize()
        seconds, cpu, peak = time.perf_counter() - start, time.process_time() - cpu, _memory("VmHWM")
        extra = None if peak is None or self._resident is None else max(peak - self._resident, 0)
        return {"seconds": seconds, "cpu_seconds": cpu, "memory_bytes": extra, "shard_bytes": held.nbytes, **figures()}

    def settle(self) -> None:
        """Wait for background work, such as a snapshot, so that it is not charged to whatever is timed next."""
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            cpu = time.process_time()
            time.sleep(_QUIET_S)
            if time.process_time() - cpu < _QUIET_S / 10:
                return

    def trim(self) -> None:
        """Give freed memory back, so that what stays resident is what is in use."""
        gc.collect()
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)

    def close(self) -> None:
        self._moves.clear()
        self._stack.close()

    def _held(self) -> Held:
        return Held(self._place.rank, self._place.size, self._device)

    def _start_counting(self) -> None:
        self.trim()
        self._resident = _memory("VmRSS")


class Trainer(_Side):
    def open(self, workload: Workload, contenders: Sequence[Contender], threads: int) -> Specs:
        held, workers = self._held(), ThreadPools(threads, _PATIENCE_S * 10)
        self._stack.callback(workers.close)
        self._stack.callback(vars(self).update, _steps=None, _yardsticks=None)
        self._steps = workload.steps(held)
        self.step()
        self._yardsticks = Yardsticks(held, workers)
        self._start_counting()
        for contender in contenders:
            self._moves[contender.name] = held, self._stack.enter_context(contender.sending(held, self._place.group))
        return held.specs

    def step(self) -> None:
        next(self._steps)
        self._true_hashes: Hashes | None = None

    def move(self, name: str, number: int) -> Figures:
        figures = super().move(name, number)
        self._published: list[Shard] | None = figures.pop("published", None)
        return figures

    def published(self, name: str, parts: int) -> tuple[Hashes, Figures]:
        """What the generator must hold after the last move, and how far that is from the true weights."""
        held = self._moves[name][0]
        sent = held if self._published is None else held.as_published(self._published)
        self._published, self._true_hashes = None, self._true_hashes or held.hashes(parts)
        return self._true_hashes if sent is held else sent.hashes(parts), sent.error_from(held)

    def yardsticks(self) -> Figures:
        return self._yardsticks.measure()


class Generator(_Side):
    def open(self, specs: Specs, contenders: Sequence[Contender]) -> None:
        """Each contender gets weights of its own, all zeros, so that none passes on another's work."""
        helds = [self._held() for _ in contenders]
        for held in helds:
            held.add_zeros(specs)
        self._start_counting()
        for contender, held in zip(contenders, helds, strict=True):
            self._moves[contender.name] = held, self._stack.enter_context(contender.receiving(held, self._place.group))

    def hashes(self, name: str, parts: int) -> Hashes:
        return self._moves[name][0].hashes(parts)


def _memory(field: str) -> int | None:
    """Bytes, where Linux tells them."""
    with suppress(OSError):
        if found := re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return None


class Yardsticks:
    """What each step is compared with: an in-memory copy, and XOR with the step before.

    Both work in memory that exists, so neither is slowed by page faults.
    """

    def __init__(self, held: Held, workers: ThreadPools) -> None:
        self._held, self._workers = held, workers
        self._live = [integers(tensor).view(-1) for tensor in held.tensors.values() if tensor.ndim or not held.rank]
        self._on_host = held.device.type == "cpu"
        self._staged = self._live if self._on_host else [bits.to("cpu", non_blocking=True) for bits in self._live]
        self._spare = [] if self._on_host else [bits.clone() for bits in self._live]
        held.synchronize()  # a copy that does not block goes to pinned memory
        self._pairs = workers.map(lambda bits: (to_host(bits).copy(), to_host(bits)), self._staged)
        self._pieces = [
            (old.view(np.uint8)[at : at + _PIECE_BYTES], new.view(np.uint8)[at : at + _PIECE_BYTES])
            for old, new in self._pairs
            for at in range(0, new.nbytes, _PIECE_BYTES)
        ]

    def measure(self) -> Figures:
        """Once after each step. `xor_seconds` is added over threads, as the times of our stages are."""
        figures = {} if self._on_host else {"to_host_seconds": self._device_copy(self._staged)}
        seconds, sizes, changed = map(sum, zip(*self._workers.map(_xor, self._pairs), strict=True))
        start = time.perf_counter()
        self._workers.map(lambda pair: np.copyto(*pair), self._pieces)
        copy_seconds = time.perf_counter() - start if self._on_host else self._device_copy(self._spare)
        totals = {"xor_seconds": seconds, "xor_bytes": sizes, "changed_bytes": changed}
        return figures | totals | {"copy_seconds": copy_seconds}

    def _device_copy(self, targets: list[torch.Tensor]) -> float:
        self._held.synchronize()
        start = time.perf_counter()
        for target, source in zip(targets, self._live, strict=True):
            target.copy_(source, non_blocking=True)
        self._held.synchronize()
        return time.perf_counter() - start


def _xor(pair: tuple[np.ndarray, np.ndarray]) -> tuple[float, int, int]:
    (old, new), start = pair, time.perf_counter()
    size = len(zstandard.compress(np.bitwise_xor(old, new, out=old).data, 1))
    zlib.adler32(new.data)
    return time.perf_counter() - start, size, int(np.count_nonzero(old)) * old.itemsize
