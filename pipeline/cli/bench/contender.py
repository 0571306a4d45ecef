"""A way of moving weights, as a benchmark drives it. Ours is here; `make bench` brings the others."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from omegaconf import DictConfig

from refit.pipeline.cli.bench.workload import Held
from refit.pipeline.config.build import build_graph, open_publisher, open_subscriber
from refit.pipeline.contracts.context import Context
from refit.pipeline.errors import InstallError
from refit.pipeline.geometry.shard import Captured, Shard
from refit.pipeline.graph.graph import Graph
from refit.pipeline.memory.chunker import flattened, in_place
from refit.pipeline.runtime.group import Group
from refit.pipeline.runtime.report import Report

Figures = dict[str, Any]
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
            figures = {"stage_seconds": blocked, "wire_bytes": report.wire_bytes}
            return lambda: figures | {"sending": _stages(report), "published": capture.shards}

        graph = build_graph(self.config)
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
