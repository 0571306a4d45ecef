"""What a publisher fixes at its first step: its layout, its nodes, and the base (its copy of the newest version)."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from refit.pipeline.errors import ConfigError, FormatError, IntegrityError, MissingError, WeightsError
from refit.pipeline.geometry.layout import Bands, Claim, Grid, Layout, combine, lay_out
from refit.pipeline.geometry.placement import Placement
from refit.pipeline.geometry.tensors import (
    CHUNK,
    COL,
    COLS,
    INTEGERS,
    OFFSET,
    ROW,
    ROWS,
    TENSOR,
    Box,
    Captured,
    Shard,
    box_of,
    listed,
)
from refit.pipeline.graph.graph import Graph
from refit.pipeline.graph.runner import Session
from refit.pipeline.history.format import DIGESTS, Draft, Entry, Receipt, check_limits
from refit.pipeline.history.history import History
from refit.pipeline.memory.bits import Bits, to_host, to_torch
from refit.pipeline.memory.chunk import Chunk, Content, Delta, Op, Record, Scanned, Sums, joined
from refit.pipeline.memory.chunker import Chunker, Job, flattened
from refit.pipeline.memory.fused.scanner import Scanner
from refit.pipeline.memory.fused.trial import wants_triton
from refit.pipeline.memory.streams import finish_current
from refit.pipeline.publishing.checks import NonFiniteCheck, ReplicaCheck, replicated_names
from refit.pipeline.publishing.gather import Gather
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.runtime.threads import ThreadPools
from refit.pipeline.stage import Context, Decoder, slot_of


class Base:
    """Each chunk's bits, in one buffer. On a device, every method waits for its own work, so any stream may follow."""

    def __init__(self, grid: Grid, buffer: torch.Tensor, on_host: bool, scanner: Scanner | None = None) -> None:
        self.grid, self._device = grid, None if on_host else buffer.device
        self._scanner = None if on_host else scanner
        places = zip(grid.offsets.tolist(), grid.sizes.tolist(), grid.widths.tolist(), strict=False)
        self._tensors = [buffer[start : start + size * width].view(INTEGERS[width]) for start, size, width in places]
        self.chunks: list[Bits] = [to_host(bits) if on_host else bits for bits in self._tensors]
        self.frozen: Frozen | None = None

    def write(self, chunk: int, content: Content) -> None:
        own, bits = self.chunks[chunk], content.on_host() if isinstance(content, Scanned) else joined(content)
        if isinstance(own, np.ndarray):
            np.copyto(own, to_host(bits))
        else:
            own.copy_(to_torch(bits))
            finish_current(self._device)

    def advance(self, deltas: Sequence[tuple[int, Delta]], workers: ThreadPools) -> None:
        def apply(item: tuple[int, Delta]) -> None:
            item[1].apply(self.chunks[item[0]])
            finish_current(self._device)

        frozen = self.frozen
        with frozen.lock if frozen else threading.Lock():
            if frozen:
                workers.map(lambda item: frozen.before(*item), deltas)
            workers.map(apply, self._scanner.advance(self.chunks, deltas) if self._scanner else deltas)

    def tiles(self) -> list[tuple[int, int, int, torch.Tensor]]:
        """Each piece as (tensor, row, column, a 2-D integer view of it)."""
        return [
            (p[TENSOR], p[ROW], p[COL], self._tensors[p[CHUNK]][p[OFFSET] :][: p[ROWS] * p[COLS]].view(p[ROWS], -1))
            for p in self.grid.pieces.tolist()
        ]


class Frozen:
    """The base as it was at one version, read once while it moves on. Holds only what has been overwritten since."""

    def __init__(self, base: Base, spool: Spool) -> None:
        self._base, self._spool, self.lock = base, spool, threading.Lock()
        self._undo: dict[int, list[Delta]] = {chunk: [] for chunk in range(len(base.chunks))}  # for unread chunks

    def before(self, chunk: int, delta: Delta) -> None:
        """Called under `lock`, ahead of each change."""
        undo = self._undo.get(chunk)
        if undo is None or (undo and undo[-1].positions is None):
            return
        bits = to_host(self._base.chunks[chunk])
        old = self._spool.keep(bits) if delta.positions is None else self._spool.adopt(bits[delta.positions])
        undo.append(Delta(delta.size, old, delta.positions, Op.SET))

    def read(self, chunk: int) -> np.ndarray:
        with self.lock:
            bits, undo = to_host(self._base.chunks[chunk]).copy(), self._undo.pop(chunk)
        for delta in reversed(undo):
            delta.apply(bits)
        return bits


class PublishNodes:
    def __init__(self, graph: Graph, session: Session) -> None:
        self.stages, self._context = session.stages, session.context
        nodes = graph.bound(session.stages)
        self.takes_deltas = nodes["diff"].reads("base")
        self.keeps_base = self.stages["upload"].serves_base or any(node.reads("base") for node in nodes.values())
        diff = self.stages["diff"]
        self.diffs_on_device = getattr(diff, "base", None) == "device"
        self.backend = diff.backend if slot_of(diff) == "diff" else None  # None: chunks are filled one by one
        self.digests_only = self.stages["encode"].name == DIGESTS

        # A user's other branches see each version once, and not again in its snapshot.
        needed = {"upload", "diff", "encode"}
        for node in reversed(nodes.values()):
            if node.name in needed:
                needed |= {source for _, source in node.inputs}
        self.of_snapshots = {name: node for name, node in nodes.items() if name in needed}

        if not (self.digests_only or (_is_built_in(self.stages["diff"]) and _is_built_in(self.stages["encode"]))):
            check = RoundTrip(self.stages["diff"], self.stages["encode"])
            nodes = graph.add("round-trip", check).bound({**session.stages, "round-trip": check})
        self.of_versions = nodes

    def index(self, draft: Draft, receipts: list[Receipt], sums: Sums) -> Entry:
        """Commit a seed or a snapshot through the index stage.

        No branch runs for those, so a port that a branch feeds gets None.
        """
        node, given = self.of_versions["index"], {"draft": draft, "upload": receipts, "checksum": sums}
        return node.stage(**{port.name: given.get(source) for port, source in node.inputs})


def _is_built_in(stage: Any) -> bool:
    """A subclass of a built-in stage is not."""
    return type(stage).__module__.startswith("refit.stages.")


class RoundTrip:
    """A node that does with each chunk what the base and the generators will do, and compares the result.

    A diff or an encoder that loses information would otherwise commit a version that no generator can install.
    """

    def __init__(self, diff: Any, encoder: Decoder) -> None:
        self._diff, self._encoder = diff, encoder

    def __call__(self, chunk: Chunk, base: Chunk | None, delta: Delta, record: Record) -> None:
        if not isinstance(delta, Delta) or not isinstance(record, Record):  # the runner says so
            return
        new, old = chunk.host_bits, to_host(base.bits) if base else None

        def decoded() -> Delta | None:
            if not record.nbytes:
                return None
            data = np.frombuffer(record.data, np.uint8).copy()
            return self._encoder.decode(data, chunk.size, new.itemsize, None if old is None else old.copy)

        for slot, stage, change in (("diff", self._diff, lambda: delta), ("encode", self._encoder, decoded)):
            try:
                wrong = np.flatnonzero(_applied(change(), old) != new)
            except (IntegrityError, ValueError, IndexError) as error:
                found = f"its output for {listed(map(repr, chunk.names))} cannot be applied: {error}"
            else:
                if not len(wrong):
                    continue
                pieces = np.unique(np.searchsorted(np.cumsum(chunk.sizes), wrong, "right"))
                names = listed(repr(name) for name in np.array(chunk.names, object)[pieces])
                found = f"{len(wrong):,} elements of {names} would not arrive as the trainer has them"
            raise IntegrityError(
                f"publish: the {slot} stage {type(stage).__name__} loses information: {found}. No version was made. "
                "A lossy method belongs in the capture stage, as in capture=topk."
            )


def _applied(delta: Delta | None, old: np.ndarray | None) -> np.ndarray:
    if old is None:
        if delta is None or delta.op is not Op.SET or delta.positions is not None:
            raise ValueError("a whole version must give the value of every element")
        return delta.values
    bits = old.copy()
    if delta is not None:
        delta.apply(bits)
    return bits


_GATHER_BYTES = 256 << 20

Start = Callable[[Sequence[Bits] | None, Spool], Iterator[Job]]  # begins to read, given the base's chunks for a delta


@dataclass(frozen=True, eq=False)
class PublishLayout:
    """The layout of all ranks' chunks, and what this rank needs to fill and check its own."""

    layout: Layout
    grid: Grid
    chunker: Chunker
    scanner: Scanner | None  # with the Triton back end
    gather: Gather | None  # if tensors must travel to be whole
    device: torch.device | None  # of chunks and of the base; None for numpy arrays on the host
    files_rank: int  # whose config and tokenizer are published
    replicated: frozenset[str]  # the tensors that several ranks hold a copy of
    nonfinite: NonFiniteCheck

    @classmethod
    def survey(
        cls, captured: Captured, context: Context, history: History, nodes: PublishNodes, streamed: bool
    ) -> "PublishLayout":
        """Every rank calls this together, with weights that are in place. If `streamed`, later ones will not be."""
        group, shards, boxes = context.group, flattened(captured), list[Box]()
        whole_tensors = nodes.stages["upload"].whole_tensors

        def claim() -> tuple[Claim, bool]:
            boxes.extend(map(box_of, shards))
            return Claim.of(boxes, captured.ties), bool(captured.files)

        def earlier() -> Sequence[str]:
            newest = history.newest()
            return history.version(newest).layout.schema.names if newest else ()

        def decide(ranks: list[tuple[Claim, bool]]) -> tuple[Layout, Placement, int]:
            schema, held = combine([claim for claim, _ in ranks], earlier)
            layout = lay_out(schema, held, context.chunk_bytes, whole_tensors)
            if layout.packed and not nodes.digests_only:
                layout = replace(layout, bands=_bands(layout, context, history, streamed))
            check_limits(layout, "publish: the model", WeightsError)
            files_rank = next((rank for rank, (_, files) in enumerate(ranks) if files), 0)
            return layout, held, files_rank

        layout, held, files_rank = group.agree("publish", claim, decide)
        grid = layout.grid(group.rank)
        gather, replicated = None, replicated_names(layout.schema, held)
        if replicated:  # every step checks this too, but only once it has uploaded
            check = ReplicaCheck(layout.schema, replicated)
            group.agree("publish", partial(check.hashes, shards), check.compare)
        if group.size > 1 and whole_tensors:
            gather = Gather(layout, held, boxes, group, min(_GATHER_BYTES, context.memory_bytes // 4))
            gather = gather if gather.needed else None
        home, device = _devices(shards, nodes)
        chunker, scanner = Chunker(layout.schema, grid, gather.boxes if gather else boxes, device), None
        if nodes.backend and wants_triton("diff.backend", nodes.backend, home):
            scanner = Scanner(chunker, grid, home, device, context.device_bytes, context.workers)
        return cls(
            layout,
            grid,
            chunker,
            scanner,
            gather,
            device,
            files_rank,
            replicated,
            NonFiniteCheck(layout.schema),
        )

    def jobs(self, captured: Captured) -> Start:
        """Checks what can be checked now. With a gather, every rank must call the result, or none."""
        gather = self.gather
        read = gather and gather.reader(flattened(captured))

        def start(base: Sequence[Bits] | None, spool: Spool) -> Iterator[Job]:
            own = Captured(gather(read)) if gather and read else captured
            return self.scanner.jobs(own, base, spool) if self.scanner else self.chunker.jobs(own)

        return start


def _devices(shards: Sequence[Shard], nodes: PublishNodes) -> tuple[torch.device, torch.device | None]:
    """Where the weights are; and where the chunks and the base are, or None if they are numpy arrays."""
    home = next((shard.tensor.device for shard in shards if not shard.tensor.is_cpu), torch.device("cpu"))
    if nodes.backend == "numba":
        if nodes.diffs_on_device and home.type != "cpu":
            raise ConfigError(f"diff.backend=numba reaches only host memory, and diff.base=device is on {home}.")
        return home, None
    in_torch = nodes.backend == "torch" if home.type == "cpu" else nodes.digests_only
    return home, home if nodes.diffs_on_device or in_torch else None


def _bands(layout: Layout, context: Context, history: History, streamed: bool) -> Bands | None:
    """Unless `layout.bands` says otherwise, a history in format 1 goes on in it: its readers may know no other."""
    settings, schema = context.band_settings, layout.schema
    count = settings.count(schema.total_bytes, layout.placement.ranks, layout.chunk_bytes, context.memory_bytes)
    if count > 1 and (settings.bands is not None or _may_use_format_2(history)):
        return settings.choose(schema, count, streamed)
    return None


def _may_use_format_2(history: History) -> bool:
    try:
        newest = history.newest()
        return newest is None or history.version(newest).layout.bands is not None
    except (MissingError, IntegrityError, FormatError):  # catching up reports it
        return False
