"""What runs in a benchmark's ranks: both ends of each contender, the two sides that time them, and the yardsticks."""

import ctypes
import gc
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
import zstandard
from omegaconf import DictConfig
from safetensors.torch import load_file, save_file

from refit.pipeline.cli.workloads import Figures, Hashes, Held, Specs, Workload
from refit.pipeline.config.build import build_graph, open_publisher, open_subscriber
from refit.pipeline.errors import InstallError
from refit.pipeline.geometry.tensors import Captured, Shard
from refit.pipeline.graph.graph import Graph
from refit.pipeline.launch.rank import Place
from refit.pipeline.memory.bits import integers, to_host
from refit.pipeline.memory.chunker import flattened, in_place
from refit.pipeline.publishing.chain import Snapshots
from refit.pipeline.runtime.group import Group
from refit.pipeline.runtime.report import Report
from refit.pipeline.runtime.threads import ThreadPools
from refit.pipeline.stage import Context
from refit.pipeline.store import Buffer, size_of
from refit.stages.backends.stores.directory import DirectoryStore

_QUIET_S, _PATIENCE_S = 0.02, 60.0
_PIECE_BYTES = 16 << 20  # so that threads share the copy of one large tensor

# Moves version number `n`, from 0 up. The caller times it, and then calls its result for more figures.
Move = Callable[[int], Callable[[], Figures]]


class Contender(Protocol):
    """A way of moving weights. It is sent to every rank, so it must pickle."""

    @property
    def name(self) -> str: ...

    def sending(self, held: Held, group: Group) -> AbstractContextManager[Move]:
        """Its figures include `stage_seconds` and `wire_bytes`; and `published`, its shards, if it may alter them."""

    def receiving(self, held: Held, group: Group) -> AbstractContextManager[Move]:
        """Its figures include `pause_seconds`."""


@dataclass(frozen=True)
class Refit:
    name: str
    config: DictConfig

    @contextmanager
    def sending(self, held: Held, group: Group) -> Iterator[Move]:
        weights = held.described()

        def send(number: int) -> Callable[[], Figures]:
            start = time.perf_counter()
            staged = publisher.stage(weights)
            blocked = time.perf_counter() - start
            report = staged.publish()
            written = report.wire_bytes
            if report.base is not None:
                written = with_snapshots(snapshots, report.wire_bytes, report.total_bytes)
            figures = {"stage_seconds": blocked, "wire_bytes": report.wire_bytes, "written_bytes": written}
            return lambda: figures | {"sending": _stages(report), "published": capture.shards}

        graph = build_graph(self.config)
        upload_mode = graph["upload"].snapshots if self.config.uri else "never"
        snapshots = Snapshots(self.config.snapshot.mode or upload_mode, self.config.snapshot.every)
        capture = _WatchedCapture(graph["capture"], weights, [])
        graph = Graph(wiring=graph.wiring, **{**graph.stages, "capture": capture})
        with open_publisher(self.config, graph=graph, group=group) as publisher:
            yield send

    @contextmanager
    def receiving(self, held: Held, group: Group) -> Iterator[Move]:
        def receive(number: int) -> Callable[[], Figures]:
            if (report := subscriber.sync()) is None:
                raise InstallError(f"bench: {self.name} published step {number}, and its subscriber found nothing new.")
            figures = {"pause_seconds": report.pause_seconds, "read_bytes": report.wire_bytes}
            return lambda: figures | {"wire_seconds": report.wire_seconds, "receiving": _stages(report)}

        with open_subscriber(held.described(), self.config, group=group) as subscriber:
            yield receive


def with_snapshots(snapshots: Snapshots, delta_bytes: int, full_bytes: int) -> int:
    """What each step writes in a long run of such steps. A benchmark's few steps seldom include a snapshot."""
    if snapshots.mode == "inline":
        return round(delta_bytes + (full_bytes - delta_bytes) / snapshots.most_hops)
    return round(delta_bytes + max(delta_bytes, full_bytes / snapshots.most_hops) * (snapshots.mode == "beside"))


class SlowFolder(DirectoryStore):
    """A folder behind a link that one rank's requests share. Sending and receiving each have the full rate."""

    def __init__(self, uri: str, fsync: bool, link_mbps: float) -> None:
        super().__init__(uri, fsync)
        self._bytes_per_s, self._lock = link_mbps * 1e6 / 8, threading.Lock()
        self._free_at = {"up": 0.0, "down": 0.0}

    def put(self, key: str, parts: Sequence[Buffer]) -> None:
        self._cross("up", size_of(*parts))
        super().put(key, parts)

    def get(self, key: str, limit: int) -> bytes:
        self._cross("down", len(data := super().get(key, limit)))
        return data

    def read_into(self, key: str, offset: int, out: np.ndarray) -> None:
        super().read_into(key, offset, out)
        self._cross("down", out.nbytes)

    def _cross(self, direction: str, nbytes: int) -> None:
        with self._lock:
            now = time.monotonic()
            arrival = self._free_at[direction] = max(self._free_at[direction], now) + nbytes / self._bytes_per_s
        time.sleep(arrival - now)


@dataclass(frozen=True)
class _WatchedCapture:
    """Notes the shards that a capture stage gives for `weights`. If it is lossy, generators must hold just these."""

    inner: Any
    weights: object
    shards: list[Shard]

    def bind(self, context: Context) -> Self:
        return replace(self, inner=self.inner.bind(context)) if hasattr(self.inner, "bind") else self

    def __call__(self, weights: object) -> Captured:
        captured = self.inner(weights)
        if weights is not self.weights:  # a seed
            return captured
        if not in_place(captured):  # an iterator may use one buffer for all its buckets
            copies = [shard._replace(tensor=shard.tensor.clone()) for bucket in captured.buckets for shard in bucket]
            captured = replace(captured, buckets=[copies])
        self.shards[:] = flattened(captured)
        return captured

    def close(self) -> None:
        if hasattr(self.inner, "close"):
            self.inner.close()


def _stages(report: Report) -> dict[str, float]:
    return {row["stage"]: row["seconds"] for row in report.metrics.to_pylist()}


@dataclass(frozen=True)
class PlainTorch:
    """A sparse sync that anyone can write in ten lines. It verifies nothing and syncs no file.

    Positions and values go through a file in `folder`. Each generator rank reads the like trainer rank's file.
    """

    folder: Path
    threads: int
    name: str = "plain torch"

    @contextmanager
    def sending(self, held: Held, group: Group) -> Iterator[Move]:
        def send(number: int) -> Callable[[], Figures]:
            start, patch = time.perf_counter(), {}
            for name, new in weights.items():
                if not number:  # the first version is full
                    patch[name] = base[name] = new.clone()
                    continue
                at = (new != base[name]).nonzero().view(-1)
                base[name][at] = patch[name] = new[at]
                patch[f"{name}/at"] = at.int()
            held.synchronize()
            blocked = time.perf_counter() - start
            save_file(patch, path)
            return lambda: {"stage_seconds": blocked, "wire_bytes": path.stat().st_size * held.ranks}

        path, weights = self._begin(held)
        base: dict[str, torch.Tensor] = {}
        yield send

    @contextmanager
    def receiving(self, held: Held, group: Group) -> Iterator[Move]:
        def receive(number: int) -> Callable[[], Figures]:
            patch = load_file(path, str(held.device) if number else "cpu")  # a full version may not fit there twice
            held.synchronize()
            start = time.perf_counter()
            for name, bits in weights.items():
                bits[patch.get(f"{name}/at", slice(None))] = patch[name]
            held.synchronize()
            pause = time.perf_counter() - start
            return partial(finish, pause)

        def finish(pause: float) -> Figures:
            path.unlink()  # outside the timing: the next step would pay for freeing this file
            return {"pause_seconds": pause}

        path, weights = self._begin(held)
        yield receive

    def _begin(self, held: Held) -> tuple[Path, dict[str, torch.Tensor]]:
        torch.set_num_threads(max(self.threads, 1))
        flat = {name: integers(tensor).view(-1) for name, tensor in held.tensors.items()}
        return self.folder / f"plain-{held.rank}.safetensors", flat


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
        self._stack.callback(vars(self).update, _steps=None, yardsticks=None)
        self._steps = workload.steps(held)
        self.step()
        self.yardsticks = Yardsticks(held, workers)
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
