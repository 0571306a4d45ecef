"""The publisher's one copy of its own shard, as of the newest version."""

import threading
from collections.abc import Sequence

import numpy as np
import torch

from refit.pipeline.geometry.dtypes import INTEGERS
from refit.pipeline.geometry.grid import Grid
from refit.pipeline.geometry.tiles import CHUNK, COL, COLS, OFFSET, ROW, ROWS, TENSOR
from refit.pipeline.memory.bits import Bits, to_host, to_torch
from refit.pipeline.memory.chunk import Delta, Op
from refit.pipeline.memory.fused.scanner import Scanner
from refit.pipeline.memory.scanned import Scanned
from refit.pipeline.memory.scattered import Content, joined
from refit.pipeline.memory.streams import finish_current
from refit.pipeline.runtime.pools import ThreadPools
from refit.pipeline.runtime.spool import Spool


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
