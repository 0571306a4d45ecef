"""A way of moving weights, as a benchmark drives it. Ours is here; `make bench` brings the others."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from omegaconf import DictConfig

from refit.pipeline.cli.bench.workload import Held
from refit.pipeline.config.build import open_publisher, open_subscriber
from refit.pipeline.errors import InstallError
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
        """Its figures include `stage_seconds` and `wire_bytes`."""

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
            return lambda: {"stage_seconds": blocked, "wire_bytes": report.wire_bytes, "sending": _stages(report)}

        with open_publisher(self.config, group=group) as publisher:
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


def _stages(report: Report) -> dict[str, float]:
    return {row["stage"]: row["seconds"] for row in report.metrics.to_pylist()}
