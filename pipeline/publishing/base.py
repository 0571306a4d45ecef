"""What a publisher fixes at its first step: how weights become chunks, and the base (its copy of a version)."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from refit.pipeline.errors import ConfigError, WeightsError
from refit.pipeline.geometry.layout import Grid, Layout, lay_out
from refit.pipeline.geometry.placement import Claim, Placement, combine
from refit.pipeline.geometry.tensors import DTYPES, INTEGERS, Box, Captured, Schema, Shard, box_of
from refit.pipeline.graph.runner import Session
from refit.pipeline.history.format import DIGESTS, check_limits
from refit.pipeline.memory.bits import Bits, to_host, to_torch
from refit.pipeline.memory.chunk import Content, Delta, Scanned
from refit.pipeline.memory.chunker import Chunker, Scanner, flattened
from refit.pipeline.memory.streams import finish_current
from refit.pipeline.publishing.checks import NonFiniteCheck, ReplicaCheck, replicated_names
from refit.pipeline.publishing.gather import Gather
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.runtime.threads import ThreadPools
from refit.pipeline.stage import slot_of

_GATHER_BYTES = 256 << 20


class Base:
    """Each chunk's bits, in one buffer. On a device, every method waits for its own work, so any stream may follow."""

    def __init__(self, grid: Grid, buffer: torch.Tensor, on_host: bool, scanner: Scanner) -> None:
        self.grid, self._device = grid, None if on_host else buffer.device
        self._scanner = scanner
        if on_host:
            scanner.pin(buffer)
        places = zip(grid.offsets.tolist(), grid.sizes.tolist(), grid.widths.tolist(), strict=False)
        self._tensors = [buffer[start : start + size * width].view(INTEGERS[width]) for start, size, width in places]
        self.chunks: list[Bits] = [to_host(bits) if on_host else bits for bits in self._tensors]
        self.frozen: FrozenBase | None = None  # while a snapshot reads the base

    def write(self, chunk: int, content: Content) -> None:
        place, bits = self.chunks[chunk], content.on_host() if isinstance(content, Scanned) else content
        if isinstance(place, np.ndarray):
            np.copyto(place, to_host(bits))
        else:
            place.copy_(to_torch(bits))
            finish_current(self._device)

    def advance(self, deltas: Sequence[tuple[int, Delta]], workers: ThreadPools) -> None:
        def apply(item: tuple[int, Delta]) -> None:
            chunk, delta = item
            delta.apply(self.chunks[chunk])
            if self._device:
                finish_current(self._device)

        frozen = self.frozen
        with frozen.lock if frozen else threading.Lock():
            if frozen:
                workers.map(lambda item: frozen.save_old_bits(*item), deltas)
            left = self._scanner.advance(self.chunks, deltas) if self._device else deltas
            workers.map_changes(apply, left, sum(delta.changed_bytes for _, delta in left))

    def shards(self, flat: Schema) -> Iterator[Shard]:
        """A view of each piece, as a shard of `flat`: the schema with every tensor shaped as a matrix."""
        for tensor, row, rows, col, cols, offset, chunk in self.grid.pieces.tolist():
            view = self._tensors[chunk][offset:][: rows * cols].view(rows, cols).view(DTYPES[flat.dtypes[tensor]])
            yield Shard(flat.names[tensor], view, flat.shapes[tensor], (row, col))


class FrozenBase:
    """The base as it was at one version, read once while it moves on. Holds only what has been overwritten since."""

    def __init__(self, base: Base, spool: Spool) -> None:
        self._base, self._spool, self.lock = base, spool, threading.Lock()
        self._undo: dict[int, list[Delta]] = {chunk: [] for chunk in range(len(base.chunks))}  # for unread chunks

    def save_old_bits(self, chunk: int, delta: Delta) -> None:
        """Called under `lock`, ahead of each change."""
        undo = self._undo.get(chunk)
        if undo is None or (undo and undo[-1].positions is None):
            return
        bits, positions = to_host(self._base.chunks[chunk]), delta.joined().positions
        if positions is None:
            undo.append(Delta(delta.size, self._spool.copy(bits)))
        else:
            undo.append(Delta(delta.size, self._spool.take(bits[positions]), self._spool.take(positions)))

    def read(self, chunk: int) -> np.ndarray:
        with self.lock:
            bits, undo = to_host(self._base.chunks[chunk]).copy(), self._undo.pop(chunk)
        for delta in reversed(undo):
            delta.apply(bits)
        return bits


@dataclass(frozen=True, eq=False)
class ChunkPlan:
    """The layout of all ranks' chunks, and what this rank needs to fill and check its share of them."""

    layout: Layout
    schema: Schema
    grid: Grid
    chunker: Chunker
    scanner: Scanner
    gather: Gather | None  # if the format needs each tensor on one rank, and it is not there already
    device: torch.device | None  # of chunks and of the base; None for numpy arrays on the host
    files_rank: int  # whose config and tokenizer are published
    replicated: frozenset[str]  # the tensors that several ranks hold a copy of
    nonfinite: NonFiniteCheck

    @classmethod
    def agree(cls, captured: Captured, session: Session, streamed: bool) -> "ChunkPlan":
        """Every rank calls this together, with weights that are in place. If `streamed`, later ones will not be."""
        context, history, diff = session.context, session.history, session.stages["diff"]
        group, shards = context.group, flattened(captured)
        whole_tensors, digests_only = session.uploader.whole_tensors, session.encoder.name == DIGESTS

        def claim() -> tuple[list[Box], tuple[Claim, bool]]:
            boxes = list(map(box_of, shards))
            return boxes, (Claim.of(boxes, captured.ties), bool(captured.files))

        def earlier_names() -> Sequence[str]:
            newest = history.newest()
            return history.version(newest).layout.schema.names if newest else ()

        def decide(ranks: list[tuple[Claim, bool]]) -> tuple[Layout, Placement, int]:
            schema, claimed = combine([claim for claim, _ in ranks], earlier_names)
            layout, bands = lay_out(schema, claimed, context.chunk_bytes, whole_tensors), context.band_settings
            if layout.packed and not digests_only:
                count = bands.count(schema.total_bytes, group.size, layout.chunk_bytes, context.memory_bytes)
                layout = replace(layout, bands=bands.choose(schema, count, streamed) if count > 1 else None)
            check_limits(layout, "publish: the model", WeightsError)
            files_rank = next((rank for rank, (_, files) in enumerate(ranks) if files), 0)
            return layout, claimed, files_rank

        boxes, (layout, claimed, files_rank) = group.agree_and_keep("publish", claim, decide)
        schema, grid = layout.schema, layout.grid(group.rank)
        gather, replicated = None, replicated_names(schema, claimed)
        if replicated:  # every step checks this too, but only once it has uploaded
            check = ReplicaCheck(schema, replicated)
            group.agree("publish", partial(check.hashes, shards), check.compare)
        if group.size > 1 and whole_tensors:
            gather = Gather(layout, claimed, boxes, group, min(_GATHER_BYTES, context.memory_bytes // 4))
            gather = gather if gather.needed else None
        backend = diff.backend if slot_of(diff) == "diff" else None  # None for a plain callable, which has no scanner
        home, device = _devices(shards, backend, getattr(diff, "base", None) == "device", digests_only)
        chunker = Chunker(schema, grid, gather.boxes if gather else boxes, device)
        scanner = diff.scanner(chunker, home, context) if backend else Scanner(chunker)
        nonfinite = NonFiniteCheck(schema)
        return cls(layout, schema, grid, chunker, scanner, gather, device, files_rank, replicated, nonfinite)


def _devices(
    shards: Sequence[Shard], backend: str | None, base_on_device: bool, digests_only: bool
) -> tuple[torch.device, torch.device | None]:
    """Where the weights are; and where the chunks and the base are, or None if they are numpy arrays."""
    home = next((shard.tensor.device for shard in shards if not shard.tensor.is_cpu), torch.device("cpu"))
    if backend == "numba":
        if base_on_device and home.type != "cpu":
            raise ConfigError(f"diff.backend=numba reaches only host memory, and diff.base=device is on {home}.")
        return home, None
    in_torch = backend == "torch" if home.type == "cpu" else digests_only
    return home, home if base_on_device or in_torch else None
