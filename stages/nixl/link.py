"""A generator rank's side of NIXL: its agent, the sources that it knows and its plans for reading them."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from refit.pipeline.contracts.context import Context
from refit.pipeline.contracts.feed import Request
from refit.pipeline.errors import DeadlineError, StoreError
from refit.stages.control import Lease
from refit.stages.nixl.agent import HOST
from refit.stages.nixl.discovery import Discovery, Found
from refit.stages.nixl.offer import control_of
from refit.stages.nixl.reader import Batch, Reader, Traffic

T = TypeVar("T")
_PLANS = 2  # for each source: all of its chunks, and the latest selection


class Link:
    def __init__(self, context: Context, window_bytes: int, gap_bytes: int, stall_s: float) -> None:
        self.context, self.window_bytes, self.gap_bytes = context, window_bytes, gap_bytes
        self.stall_s = min(stall_s, context.timeout_s / 2)  # which leaves time for the next source
        self._control = control_of(context)
        self.discovery = Discovery(self._control, context.run)
        self.broken: set[str] = set()  # the structures of sources that failed a read
        self._plans: dict[str, dict[Hashable, Any]] = {}  # by the source's structure
        self._lock = threading.Lock()
        self._reader = Reader(window_bytes)

    def lease(self, sources: Sequence[Found]) -> Lease:
        """Also drops the connections and plans of sources that have gone."""
        tables = self.discovery.tables
        with self._lock:
            self._reader.keep_only({table.endpoint.agent for table in tables.values()})
            self._plans = {structure: plans for structure, plans in self._plans.items() if structure in tables}
            self.broken &= tables.keys()
        return self._control.lease(self.context.run, self.context.name, [found.source for found in sources])

    def plan(self, found: Found, key: Hashable, make: Callable[[], T], request: Request) -> T:
        plans = self._plans.setdefault(found.structure, {})
        if key not in plans:
            with request.metrics.timing("plan"):
                plans[key] = make()
        plans[key] = plans.pop(key)
        while len(plans) > _PLANS:
            del plans[next(iter(plans))]
        return plans[key]

    def read(
        self, found: Found, batches: list[Batch], request: Request, device: int = HOST
    ) -> Iterator[tuple[Batch, torch.Tensor]]:
        traffic, start_ns = Traffic(), time.perf_counter_ns()
        try:
            yield from self._reader.read(found.table.endpoint, batches, self.stall_s, traffic, device)
            self.broken.discard(found.structure)
        except (StoreError, DeadlineError) as error:
            self.broken.add(found.structure)
            version = request.target.entry.version
            raise type(error)(f"Reading {version} from {found.source.worker} over NIXL failed: {error}.") from None
        finally:
            request.metrics.add(found.table.kind, start_ns, traffic.bytes)
            request.wire_bytes += traffic.bytes
            request.wire_seconds += traffic.seconds

    def close(self) -> None:
        self._plans.clear()
        self._reader.close()
