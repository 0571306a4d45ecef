"""The ways of moving weights that a benchmark compares. Each has a sending and a receiving end."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from omegaconf import DictConfig
from safetensors.torch import load_file, save_file

from refit.pipeline.cli.bench.workload import Figures, Held
from refit.pipeline.config.build import build_graph, open_publisher, open_subscriber
from refit.pipeline.errors import InstallError
from refit.pipeline.geometry.tensors import Captured, Shard
from refit.pipeline.graph.graph import Graph
from refit.pipeline.memory.bits import integers
from refit.pipeline.memory.chunker import flattened, in_place
from refit.pipeline.publishing.chain import Snapshots
from refit.pipeline.runtime.group import Group
from refit.pipeline.runtime.report import Report
from refit.pipeline.stage import Context
from refit.pipeline.store import Buffer, size_of
from refit.stages.backends.stores.directory import DirectoryStore

# Moves version number `n`, from 0 up. The caller times it, and then calls its result for more figures.
Move = Callable[[int], Callable[[], Figures]]


class Contender(Protocol):
    """Sent to every rank, so it must pickle."""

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
