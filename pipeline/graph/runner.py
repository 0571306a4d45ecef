"""Runs a graph's publishing nodes. One worker takes one chunk through every chunk node while it is in the cache."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from refit.pipeline.contracts.context import Context
from refit.pipeline.errors import GraphError
from refit.pipeline.graph.graph import Node, Scope
from refit.pipeline.history.draft import Draft
from refit.pipeline.memory.bits import Bits, address_of
from refit.pipeline.memory.chunk import Chunk, Delta, Record, Whole
from refit.pipeline.memory.chunker import Job
from refit.pipeline.memory.scattered import Scattered
from refit.pipeline.runtime.metrics import Metrics
from refit.pipeline.runtime.pools import ThreadPools
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.store import Buffer

Values = dict[str, Any]  # outputs, by node


class Run:
    """One draft's way through the nodes. It keeps what later scopes need, so they can be tried again."""

    def __init__(self, nodes: Mapping[str, Node], draft: Draft, spool: Spool, metrics: Metrics) -> None:
        self.draft, self.spool, self.metrics = draft, spool, metrics
        self._nodes = nodes
        self._in = {scope: [node for node in nodes.values() if node.scope == scope] for scope in Scope}
        wanted = {source for node in nodes.values() if node.scope > Scope.CHUNK for _, source in node.inputs}
        self._kept: dict[str, list[Any]] = {
            n.name: [None] * len(draft.grid) for n in self._in[Scope.CHUNK] if n.name in wanted
        }
        self._changed = np.zeros(len(draft.grid), np.int64)

    @property
    def changed_bytes(self) -> int:
        return int(self._changed.sum())

    def chunks(
        self,
        jobs: Iterator[Job],
        context: Context,
        workers: ThreadPools,
        base: Callable[[int], Bits] | None,
        then: Callable[[int, Values], None],
        eager: bool,
    ) -> None:
        """Run the chunk nodes, and `then` on each chunk's outputs.

        With `eager` the jobs cost nothing until they run. Otherwise each holds a filled chunk, so the caller's thread
        makes only a few ahead of the workers.
        """
        grid, lock, done = self.draft.grid, threading.Lock(), 0
        total = int((grid.sizes * grid.widths).sum())

        def work(job: Job) -> None:
            nonlocal done
            start_ns = time.perf_counter_ns()
            number, chunk = job[0], Chunk(job[1](), grid.pieces_of(job[0]), self.draft.layout.schema)
            self.metrics.add("capture", start_ns, chunk.nbytes)
            then(number, self._chunk(number, chunk, base and Chunk(base(number), chunk.pieces, chunk.schema)))
            with lock:
                done += chunk.nbytes
                context.progress("stage", done, total)

        if eager:
            sizes = (grid.sizes * grid.widths).tolist()
            workers.map(work, sorted(jobs, key=lambda job: -sizes[job[0]]))  # so that the threads finish together
            return
        ahead = max(min(2 * workers.count, context.memory_bytes // (2 * context.chunk_bytes)), 1)
        running: deque[Future[None]] = deque()
        try:
            for job in jobs:
                running.append(workers.start(work, job))
                while len(running) > ahead:
                    workers.result(running.popleft())
            while running:
                workers.result(running.popleft())
        except Exception:
            with suppress(Exception):  # other ranks may be in the iterator's collectives, or in the gather
                deque(jobs, maxlen=0)
            raise
        finally:
            workers.drain(running)

    def _chunk(self, number: int, chunk: Chunk, base: Chunk | None) -> Values:
        values: Values = {"capture": chunk, "base": base, "draft": self.draft}
        for node in self._in[Scope.CHUNK]:
            if node.name == "diff" and base is None and node.reads("base"):
                values["diff"] = Whole.of(chunk)
            elif any(values[source] is None and not port.nullable for port, source in node.inputs):
                values[node.name] = None  # a branch that needs a base, or one fed by it, sits out a whole version
            else:
                values[node.name] = self._call(node, {port.name: values[source] for port, source in node.inputs})
        delta = values["diff"]
        if not isinstance(delta, Delta) or not isinstance(values["encode"], Record):
            found = f"{type(delta).__name__} and {type(values['encode']).__name__}"
            raise GraphError(f"graph: diff and encode must return a Delta and a Record; they returned {found}.")
        self._changed[number] = delta.changed_bytes
        for name, kept in self._kept.items():
            value = values[name]
            kept[number] = (
                replace(value, data=self._lasting(value.data, values)) if isinstance(value, Record) else value
            )
        return values

    def keep(self, number: int, values: Values) -> Delta:
        """A chunk's delta in memory that outlives the chunk. A raw record already is that."""
        delta = values["diff"]
        if delta.positions is None and "encode" in self._kept and _same_bytes(values["encode"].data, delta.values):
            return replace(delta, values=self._kept["encode"][number].data.view(delta.values.dtype))
        positions = None if delta.positions is None else self.spool.adopt(delta.positions)
        return replace(delta, values=self._lasting(delta.values, values), positions=positions)

    def _lasting(self, data: Buffer, values: Values) -> np.ndarray:
        """What a stage returns is ours, unless it is a view of the trainer's weights or of the base."""
        if isinstance(data, bytes):
            return self.spool.hold(data)
        array = data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
        borrowed = (own.content for own in (values["capture"], values["base"]) if own)
        shared = any(
            np.may_share_memory(array, bits) if isinstance(bits, np.ndarray) else not isinstance(bits, Scattered)
            for bits in borrowed
        )
        return self.spool.keep(array) if shared else self.spool.adopt(array)

    def _call(self, node: Node, arguments: Values) -> Any:
        start_ns = time.perf_counter_ns()
        result = node.stage(**arguments)
        self.metrics.add(node.name, start_ns, getattr(result, "nbytes", 0) or getattr(result, "wire_bytes", 0))
        return result

    def rank(self) -> Values:
        """Run this rank's nodes; gives what the leader needs of it."""
        values: Values = {"draft": self.draft}
        for node in self._in[Scope.RANK]:
            arguments = {}
            for port, source in node.inputs:
                chunked = self._kept.get(source)
                arguments[port.name] = values[source] if chunked is None else chunked if port.many else _merged(chunked)
            values[node.name] = self._call(node, arguments)
        wanted = {source for node in self._in[Scope.VERSION] for _, source in node.inputs} - {"draft"}
        sent = {name: _merged(kept) for name, kept in self._kept.items() if name in wanted}
        return sent | {name: value for name, value in values.items() if name in wanted | {"upload"}}

    def version(self, draft: Draft, ranks: list[Values]) -> Values:
        """Run the leader's nodes."""
        values: Values = {"draft": draft}
        for node in self._in[Scope.VERSION]:
            arguments = {}
            for port, source in node.inputs:
                if source in values:
                    arguments[port.name] = values[source]
                else:
                    parts = [rank[source] for rank in ranks]
                    arguments[port.name] = parts if port.many else _merged(parts)
            values[node.name] = self._call(node, arguments)
        return values


def _same_bytes(data: Buffer, values: np.ndarray) -> bool:
    return isinstance(data, np.ndarray) and (address_of(data), data.nbytes) == (address_of(values), values.nbytes)


def _merged(parts: list[Any]) -> Any:
    """None if there are no parts, as on a rank with no chunks."""
    parts = [part for part in parts if part is not None]
    return parts[0].merge(parts) if parts else None
