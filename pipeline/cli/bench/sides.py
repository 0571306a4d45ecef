"""The two sides of a benchmark, each in processes of its own. Every figure is taken where the work is done."""

import ctypes
import gc
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from refit.pipeline.cli.bench.contender import Contender, Figures, Move
from refit.pipeline.cli.bench.workload import Hashes, Held, Specs, Workload
from refit.pipeline.cli.bench.yardsticks import Yardsticks
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.launch.rank import Place
from refit.pipeline.runtime.pools import ThreadPools

_QUIET_S, _PATIENCE_S = 0.02, 60.0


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
        for own in contenders:
            self._moves[own.name] = held, self._stack.enter_context(own.sending(held, self._place.group))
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
        for own, held in zip(contenders, helds, strict=True):
            self._moves[own.name] = held, self._stack.enter_context(own.receiving(held, self._place.group))

    def hashes(self, name: str, parts: int) -> Hashes:
        return self._moves[name][0].hashes(parts)


def _memory(field: str) -> int | None:
    """Bytes, where Linux tells them."""
    with suppress(OSError):
        if found := re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return None
