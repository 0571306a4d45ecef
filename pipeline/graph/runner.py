"""Running a graph: binding its stages to a context, and taking each chunk through the publishing nodes.

One worker takes one chunk through every chunk node while it is in the cache.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from refit.pipeline.errors import ConfigError, GraphError
from refit.pipeline.geometry.tensors import Captured
from refit.pipeline.graph.graph import SLOTS, Graph, Node, Scope
from refit.pipeline.history.format import Draft
from refit.pipeline.history.history import History, RecordChecksum
from refit.pipeline.memory.bits import Bits, address_of
from refit.pipeline.memory.chunk import Chunk, Content, Delta, Planes, Record, Scanned, Whole
from refit.pipeline.memory.chunker import Filled, Job
from refit.pipeline.runtime.group import ALONE
from refit.pipeline.runtime.prometheus import Exporter
from refit.pipeline.runtime.report import Metrics, Report
from refit.pipeline.runtime.threads import Task
from refit.pipeline.stage import AnnounceSlot, Context, Decoder, InstallSlot, TransferSlot, UploadSlot
from refit.pipeline.store import Buffer

_RESULTS = {"diff": Delta, "encode": Record}  # what these nodes must return
Values = dict[str, Any]  # outputs, by node


class DraftPass:
    """One draft's way through the nodes: `run_chunk_nodes`, `run_rank_nodes`, then `run_leader_nodes`.

    It keeps the chunks' outputs, so that the last two can be tried again.
    """

    def __init__(
        self, nodes: Mapping[str, Node], draft: Draft, context: Context, metrics: Metrics, defer: bool = False
    ) -> None:
        """With `defer`, sparse deltas are encoded only in `run_rank_nodes`, so that the trainer need not wait."""
        self.draft, self.spool, self._context, self._metrics = draft, context.spool(), context, metrics
        self.changed_bytes = np.zeros(len(draft.grid), np.int64)  # of each chunk
        self._by_scope = {scope: [node for node in nodes.values() if node.scope == scope] for scope in Scope}
        chunk_nodes = self._by_scope[Scope.CHUNK]
        wanted = {source for node in nodes.values() if node.scope > Scope.CHUNK for _, source in node.inputs}
        self._kept: dict[str, list[Any]] = {n.name: [None] * len(draft.grid) for n in chunk_nodes if n.name in wanted}
        self._late = _needing_only_deltas(chunk_nodes) if defer else []  # these wait until the trainer is free
        self._early = [node for node in chunk_nodes if node not in self._late]
        self._waiting: dict[int, Delta] = {}  # by chunk, the deltas that have yet to go through the late nodes

    def run_chunk_nodes(
        self,
        jobs: Iterator[Job],
        after_chunk: Callable[[int, Values], None],
        eager: bool,
        base: Sequence[Bits] | None = None,
        scan: Callable[[int, Filled], Content] | None = None,
    ) -> None:
        """Run the chunk nodes (diff, checksum and encode), and `after_chunk` on each chunk's outputs.

        `scan` is the diff stage's pass over what a job gives. Without one, the jobs must give plain bits.
        With `eager` the jobs cost nothing until they run. Otherwise each holds a filled chunk, so the caller's thread
        makes only a few ahead of the workers.
        """
        context, workers = self._context, self._context.workers
        grid, lock, done = self.draft.grid, threading.Lock(), 0
        sizes = (grid.sizes * grid.widths).tolist()
        total = sum(sizes)

        def work(job: Job) -> None:
            nonlocal done
            start_ns = time.perf_counter_ns()
            number, content = job[0], cast(Content, job[1]())
            self._metrics.add("capture", start_ns, sizes[number])
            if scan:
                start_ns, content = time.perf_counter_ns(), scan(number, content)
                self._metrics.add("diff", start_ns)
            chunk = Chunk(content, grid.pieces_of(number), self.draft.layout.schema)
            base_chunk = Chunk(base[number], chunk.pieces, chunk.schema) if base else None
            after_chunk(number, self._run_one_chunk(number, chunk, base_chunk))
            with lock:
                done += sizes[number]
                context.progress("stage", done, total)

        if eager:
            workers.map(work, sorted(jobs, key=lambda job: -sizes[job[0]]))  # so that the threads finish together
            return
        ahead = max(min(2 * workers.count, context.memory_bytes // (2 * context.chunk_bytes)), 1)
        running: deque[Task[None]] = deque()

        def wait_until_at_most(count: int) -> None:
            while len(running) > count:
                running[0].result(workers.timeout_s)  # it stays listed, to be waited for after an interrupt too
                running.popleft()

        try:
            for job in jobs:
                running.append(workers.start(work, job))
                wait_until_at_most(ahead)
            wait_until_at_most(0)
        except Exception:
            with suppress(Exception):  # other ranks may be in the iterator's collectives, or in the gather
                deque(jobs, maxlen=0)
            raise
        finally:
            workers.drain(running)

    def _run_one_chunk(self, number: int, chunk: Chunk, base: Chunk | None) -> Values:
        values: Values = {"capture": chunk, "base": base, "draft": self.draft}
        self._call_each(self._early, values)
        delta: Delta = values["diff"]
        self.changed_bytes[number] = delta.changed_bytes
        if self._late and delta.sparse:
            self._waiting[number] = self.lasting_delta(number, values)
        else:
            self._call_each(self._late, values)
        self._keep_outputs(number, values)
        return values

    def _call_each(self, nodes: Sequence[Node], values: Values) -> None:
        for node in nodes:
            if node.name == "diff" and values["base"] is None and node.reads("base"):
                values["diff"] = Whole.of(values["capture"])
            elif any(values[source] is None and not port.nullable for port, source in node.inputs):
                values[node.name] = None  # a branch that needs a base, or one fed by it, sits out a full version
            else:
                values[node.name] = self._call(node, {port.name: values[source] for port, source in node.inputs})
            kind = _RESULTS.get(node.name, object)
            if not isinstance(values[node.name], kind):
                found = type(values[node.name]).__name__
                raise GraphError(
                    f"graph: diff and encode must return a Delta and a Record; {node.name} returned {found}."
                )

    def _keep_outputs(self, number: int, values: Values) -> None:
        """Keep what later scopes need of these outputs."""
        for name in self._kept.keys() & values.keys():
            value = values[name]
            self._kept[name][number] = (
                replace(value, data=self._lasting(value.data, values)) if isinstance(value, Record) else value
            )

    def _encode_deferred(self, number: int) -> None:
        """An encoder may expand `Planes` in place. It gets a copy, so that the expanded form is freed at once."""
        values: Values = {"diff": copy(self._waiting[number]), "draft": self.draft}
        self._call_each(self._late, values)
        self._keep_outputs(number, {node.name: values[node.name] for node in self._late})
        del self._waiting[number]

    def lasting_delta(self, number: int, values: Values) -> Delta:
        """A chunk's delta in memory that outlives the chunk.

        If the encoded record is just the delta's values, as with `encode=raw`, its copy is used and no other is made.
        """
        if number in self._waiting:
            return self._waiting[number]
        delta = values["diff"]
        if isinstance(delta, Planes):  # the scan has put its bytes in the spool
            return Planes.of(delta)
        if delta.positions is None and "encode" in self._kept and _same_bytes(values["encode"].data, delta.values):
            return replace(delta, values=self._kept["encode"][number].data.view(delta.values.dtype))
        positions = None if delta.positions is None else self.spool.take(delta.positions)
        return replace(delta, values=self._lasting(delta.values, values), positions=positions)

    def _lasting(self, data: Buffer, values: Values) -> np.ndarray:
        """`data` in memory that outlives the chunk. It is copied if it may be a view of the weights or of the base."""
        if isinstance(data, bytes):
            return self.spool.take_bytes(data)
        array = data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
        contents = (chunk.content for chunk in (values.get("capture"), values.get("base")) if chunk)
        borrowed = (content.source if isinstance(content, Scanned) else content for content in contents)
        shared = any(
            np.may_share_memory(array, bits) if isinstance(bits, np.ndarray) else isinstance(bits, torch.Tensor)
            for bits in borrowed
        )
        return self.spool.copy(array) if shared else self.spool.take(array)

    def _call(self, node: Node, arguments: Values) -> Any:
        start_ns = time.perf_counter_ns()
        result = node.stage(**arguments)
        self._metrics.add(node.name, start_ns, getattr(result, "nbytes", 0) or getattr(result, "wire_bytes", 0))
        return result

    def run_rank_nodes(self) -> Values:
        """Encode any deferred deltas, then run upload and the per-rank branches. Returns what the leader needs."""
        if self._waiting:
            largest_first = sorted(self._waiting, key=lambda number: -self._waiting[number].count)
            self._context.workers.map_changes(self._encode_deferred, largest_first, int(self.changed_bytes.sum()))
        values = self._run_scope(Scope.RANK, self.draft, self._kept)
        wanted = {source for node in self._by_scope[Scope.VERSION] for _, source in node.inputs} - {"draft"}
        sent = {name: _merged(kept) for name, kept in self._kept.items() if name in wanted}
        return sent | {name: value for name, value in values.items() if name in wanted | {"upload"}}

    def run_leader_nodes(self, draft: Draft, ranks: list[Values]) -> Values:
        """Run index, which commits the version, then announce and the per-version branches."""
        return self._run_scope(Scope.VERSION, draft, {name: [rank[name] for rank in ranks] for name in ranks[0]})

    def _run_scope(self, scope: Scope, draft: Draft, collected: Mapping[str, list[Any]]) -> Values:
        """`collected` has the outputs of the scope before, which a port takes as a list, or else merged into one."""
        values: Values = {"draft": draft}
        for node in self._by_scope[scope]:
            arguments = {}
            for port, source in node.inputs:
                parts = collected.get(source)
                arguments[port.name] = values[source] if parts is None else parts if port.many else _merged(parts)
            values[node.name] = self._call(node, arguments)
        return values


def _needing_only_deltas(nodes: Sequence[Node]) -> list[Node]:
    """Encode and the nodes after it, in order; or none, if any of them also reads the weights or the base."""
    late: list[Node] = []
    for node in nodes:
        if node.name == "encode" or any(node.reads(earlier.name) for earlier in late):
            late.append(node)
    names = [node.name for node in late]
    return late if all(source in (*names, "diff", "draft") for node in late for _, source in node.inputs) else []


def _same_bytes(data: Buffer, values: np.ndarray) -> bool:
    return isinstance(data, np.ndarray) and (address_of(data), data.nbytes) == (address_of(values), values.nbytes)


def _merged(parts: list[Any]) -> Any:
    """None if there are no parts, as on a rank with no chunks."""
    parts = [part for part in parts if part is not None]
    return parts[0].merge(parts) if parts else None


class Session:
    """What one open publisher or subscriber has: its context, and its stages, bound. `resources` closes them."""

    def __init__(self, graph: Graph, context: Context, resources: ExitStack) -> None:
        self.context, self.resources, self._closed = context, resources, False
        self._pid = os.getpid()
        self.history = History(context.catalog, context.workers)
        self.trace: Callable[[Report], None] = lambda report: None
        self.exporter: Exporter | None = None  # on the leader, if metrics are served
        self.stages: dict[str, Any] = {}
        branches = [node for name, node in graph.generator_nodes.items() if name not in SLOTS]
        if context.role == "publisher":  # it also rebuilds its base with the transfer and install stages
            names, branches = [name for name in graph.stages if name in SLOTS or name in graph.nodes], []
        else:
            names = ["announce", *graph.generator_nodes]
        self.branches = {scope: [node for node in branches if node.scope is scope] for scope in Scope}
        for name in names:
            # A capture may exchange values with the other ranks while an iterator is being read.
            given = replace(context, group=context.group.channel("capture")) if name == "capture" else context
            self.stages[name] = self._bind(graph[name], given)
        self.announcer: AnnounceSlot = self.stages["announce"]
        self.transferer: TransferSlot = self.stages["transfer"]
        self.installer: InstallSlot = self.stages["install"]
        if context.role == "publisher":  # diff and index are called only as nodes, by `DraftPass`
            self.capture: Callable[[Any], Captured] = self.stages["capture"]
            self.checksummer: RecordChecksum = self.stages["checksum"]
            self.encoder: Decoder = self.stages["encode"]
            self.uploader: UploadSlot = self.stages["upload"]
        self.capture_seed = (  # each rank reads the seed checkpoint by itself
            self._bind(graph["capture"], replace(context, group=ALONE)) if context.seed else graph["capture"]
        )

    def _bind(self, stage: Any, context: Context) -> Any:
        bound = stage.bind(context) if hasattr(stage, "bind") else stage
        if hasattr(bound, "close"):
            self.resources.callback(bound.close)
        return bound

    def run_branches(self, scope: Scope, outputs: dict[str, Any], metrics: Metrics) -> None:
        """Run a generator's branches of one scope, and add what each returns to `outputs`."""
        for node in self.branches[scope]:
            with metrics.timing(node.name):
                outputs[node.name] = self.stages[node.name](**{port.name: outputs[s] for port, s in node.inputs})

    @property
    def forked(self) -> bool:
        """Whether this is a forked child's copy, which has none of the threads and shares all the connections."""
        return os.getpid() != self._pid

    @property
    def closed(self) -> bool:
        """A forked child's copy counts as closed, so that closing it leaves the parent's resources alone."""
        return self._closed or self.forked

    def check_open(self) -> None:
        if self.forked:
            raise ConfigError(
                f"This {self.context.role} was opened in process {self._pid}, and cannot be used in a forked child. "
                "Open another one here."
            )
        if self._closed:
            raise ConfigError(f"This {self.context.role} is closed.")

    def refuse_calls(self) -> None:
        self._closed = True

    def close(self) -> None:
        self.refuse_calls()
        self.resources.close()
