"""The Triton back end on a trainer: one pass over the weights casts, digests, compares and compacts all chunks."""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise

import numpy as np
import torch

from refit.pipeline.errors import log
from refit.pipeline.geometry.tensors import CHUNK, COL_STEP, COLS, INTEGERS, OFFSET, ROWS, STRIDE, Captured, Shard
from refit.pipeline.memory.bits import Bits, address_of, scratch, to_host, whole_span
from refit.pipeline.memory.chunk import SPARSE, Changes, Content, Delta, Scanned
from refit.pipeline.memory.chunker import Filled, Job, Scanner, Sources, by_piece, flattened, in_place
from refit.pipeline.memory.digest import flat_spans
from refit.pipeline.memory.fused import trial, walks
from refit.pipeline.memory.fused.formats import form_of
from refit.pipeline.memory.fused.patches import HEAD_BYTES, Slab, packed, pick
from refit.pipeline.memory.fused.table import CHANGE_BYTES, PUBLISHED, Arena, Batch, batches, chunks_in
from refit.pipeline.memory.host import DIGEST, READ
from refit.pipeline.memory.streams import LANES, Lane, Lanes, within_memory
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.runtime.threads import ThreadPools

_PORTABLE = 1  # cudaHostRegisterPortable


@dataclass(eq=False)
class _Plan:
    """The spans of some whole chunks, in the chunks' order."""

    spans: np.ndarray
    forms: np.ndarray
    key: object = None  # the arena's size and the base's addresses, for which `parts` were made
    parts: list[Batch] = field(default_factory=list)


class TritonScanner(Scanner):
    """Reads the chunks whose tensors are on `device`. Those that torch has to fill on the host are left to `rest`."""

    batched = True

    def __init__(self, rest: Scanner, device: torch.device, device_bytes: int, workers: ThreadPools) -> None:
        super().__init__(rest.chunker)
        self._rest, self._grid, self._device, self._base_device = rest, rest.chunker.grid, device, rest.chunker.device
        self._device_bytes, self._workers, self._lanes = device_bytes, workers, Lanes(device)
        self._known: tuple[np.ndarray, _Plan] | None = None  # the chunker's spans, which it replaces if memory moves

    def jobs(self, captured: Captured, base: Sequence[Bits] | None, spool: Spool) -> Iterator[Job]:
        """Weights that are in place are scanned in this call. With no `base` the pass only takes their digests."""
        if not in_place(captured):
            return self.chunker.streamed(captured.buckets)
        shards, lanes = flattened(captured), self._lanes.all[:2]
        sources = self.chunker.sources(shards)
        scan = partial(self._scan, self._plan(sources, shards), base, spool, lanes)
        found = within_memory(scan, self._device_bytes // len(lanes), self._device)
        others = [(chunk, partial(sources.read, chunk)) for chunk in range(len(self._grid)) if chunk not in found]
        return chain(found.items(), others)

    def scan(self, chunk: int, filled: Filled, base: Sequence[Bits] | None, spool: Spool) -> Content:
        """Chunks that torch has filled on the device are scanned there, one by one."""
        if not isinstance(filled, torch.Tensor) or not self._trusted(form := form_of(filled.dtype, filled.dtype)):
            return self._rest.scan(chunk, filled, base, spool)
        pieces = self._grid.pieces_of(chunk)
        spans = flat_spans(pieces, filled, pieces[:, COLS])
        spans[:, STRIDE] = spans[:, COLS]
        work = partial(self._scan, _Plan(spans, np.full(len(spans), form)), base, spool, [self._lanes.next()])
        scanned = within_memory(work, self._device_bytes // (2 * LANES), self._device)[chunk]()
        return replace(scanned, source=lambda: to_host(filled.to("cpu", copy=True)))  # it may be a view of the weights

    def pin(self, base: torch.Tensor) -> None:
        """So that the GPU reads the base itself. If that is refused, its driver copies the base on the way."""
        if self._device.type != "cuda" or not base.nbytes or base.is_pinned():
            return
        with torch.cuda.device(self._device):
            if not (error := int(torch.cuda.cudart().cudaHostRegister(base.data_ptr(), base.nbytes, _PORTABLE))):
                weakref.finalize(self, _unpin, base, self._device, os.getpid()).atexit = False
                return
            with suppress(RuntimeError):  # the next launch reports and clears that error, and must not be the trainer's
                torch.zeros(1, device=self._device).add_(1)
        log.warning("The base could not be pinned in host memory (CUDA error %d), so each step is slower.", error)

    def advance(self, base: Sequence[Bits], deltas: Sequence[tuple[int, Delta]]) -> list[tuple[int, Delta]]:
        """Apply the sparse deltas to a base on the device, all together. Gives the deltas that are left."""
        sparse = [(base[chunk], delta) for chunk, delta in deltas if delta.sparse]
        forms = {form_of(kind, kind) for kind in {INTEGERS[bits.itemsize] for bits, _ in sparse}}
        if not all(trial.trusted(trial.installing, self._device, form) for form in forms):
            return list(deltas)
        if any(delta.width != bits.itemsize for bits, delta in sparse):
            raise ValueError("a sparse delta's values must have its chunk's width")

        def arenas(budget: int) -> list[Arena]:
            return [lane.run(Arena, lane, min(budget, whole)) for lane in self._lanes.all]

        def apply(number: int) -> None:
            for group in groups[number::LANES]:
                reserved[number].lane.run(Slab(group).apply_at_once, reserved[number])

        parts = self._workers.map(lambda item: pick(whole_span(item[0]), item[1]), sparse)
        whole = sum(part.cost for part in parts) + HEAD_BYTES
        reserved = within_memory(arenas, self._device_bytes // (2 * LANES), self._device)  # before any write
        groups = packed(parts, reserved[0].nbytes)
        self._workers.map(apply, range(min(LANES, len(groups))))
        return [item for item in deltas if not item[1].sparse]

    def _trusted(self, form: int) -> bool:
        return form >= 0 and trial.trusted(trial.publishing, self._device, form)

    def _plan(self, sources: Sources, shards: Sequence[Shard]) -> _Plan:
        """Leaves out each chunk with a span that the kernels cannot follow."""
        spans, owners, _ = sources
        if self._known is None or self._known[0] is not spans:
            forms = np.array([self._form_of(shard) for shard in shards], np.int64)[owners]
            forms[np.isin(forms, [form for form in np.unique(forms).tolist() if not self._trusted(form)])] = -1
            interleaved = (spans[:, STRIDE] != spans[:, COLS]) & (spans[:, ROWS] > 1)
            followed = ~np.isin(spans[:, CHUNK], spans[(forms < 0) | (spans[:, COL_STEP] < 0) | interleaved, CHUNK])
            self._known = spans, _Plan(spans[followed], forms[followed])
        return self._known[1]

    def _form_of(self, shard: Shard) -> int:
        tensor = shard.tensor
        return form_of(tensor.dtype, shard.dtype or tensor.dtype) if tensor.device == self._device else -1

    def _scan(
        self, plan: _Plan, base: Sequence[Bits] | None, spool: Spool, lanes: Sequence[Lane], arena_bytes: int
    ) -> dict[int, Callable[[], Scanned]]:
        """Gives each chunk's job. The lanes take the batches in turn, so that one crosses while another is compared."""
        chunks, bounds = chunks_in(plan.spans)
        olds = None  # the address of each span's elements in the base
        if base is not None:
            firsts = np.array([address_of(base[chunk]) for chunk in chunks], np.int64)
            olds = np.repeat(firsts, np.diff(bounds)) + plan.spans[:, OFFSET] * PUBLISHED[plan.forms]
        staged = olds is not None and self._base_device is None
        if plan.key != (key := (arena_bytes, None if olds is None else olds.tobytes())):
            plan.key, plan.parts = key, batches(plan.spans, plan.forms, arena_bytes, staged, olds)
        sums, gathered = np.zeros(len(plan.spans), np.uint64), defaultdict(list)
        compared: dict[Batch, tuple[np.ndarray, list[np.ndarray | None]]] = {}

        def compare(lane: Lane, parts: list[Batch]) -> None:
            arena = Arena(lane, max(batch.nbytes for batch in parts))
            compared.update((batch, walks.compare(batch, arena, spool)) for batch in parts)

        if olds is not None:
            turns = [(lane, plan.parts[number :: len(lanes)]) for number, lane in enumerate(lanes[: len(plan.parts)])]
            self._workers.map(lambda turn: turn[0].run(compare, *turn), turns)
            for batch in plan.parts:
                np.add.at(sums, batch.origins, compared[batch][0])
                for chunk, part in zip(batch.chunks, compared[batch][1], strict=True):
                    gathered[chunk].append(part)
        elif plan.parts:
            sums = lanes[0].run(walks.visit, lanes[0], plan.parts, DIGEST)

        def scanned(chunk: int, run: slice) -> Scanned:
            size, width, spans = int(self._grid.sizes[chunk]), int(self._grid.widths[chunk]), plan.spans[run]
            digests, forms = by_piece(sums[run], spans, self._grid.pieces_of(chunk)), plan.forms[run]
            parts = [part for part in gathered[chunk] if part is not None]
            count = sum(map(len, parts)) // CHANGE_BYTES[forms[0]]
            if base is None or len(parts) < len(gathered[chunk]) or count > size // SPARSE:
                return Scanned(size, width, digests, partial(self._read, spans, forms, size, width), self._base_device)
            changes, old = walks.changes_of(parts, size, forms[0], spool), base[chunk]
            return Scanned(size, width, digests, partial(_rebuilt, old, changes), self._base_device, old, changes)

        return {
            chunk: partial(scanned, chunk, slice(*run)) for chunk, run in zip(chunks, pairwise(bounds), strict=True)
        }

    def _read(self, spans: np.ndarray, forms: np.ndarray, size: int, width: int) -> np.ndarray:
        out, lane = scratch(size, width), self._lanes.next()
        read = partial(walks.visit, lane, mode=READ, flat=out)
        lane.run_within(lambda room: read(batches(spans, forms, room, staged=True)), self._device_bytes // (2 * LANES))
        return out


def _unpin(base: torch.Tensor, device: torch.device, pid: int) -> None:
    if pid == os.getpid():  # a forked child may not call CUDA
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(base.data_ptr())


def _rebuilt(base: Bits, changes: Changes) -> np.ndarray:
    """The captured bits, once the trainer has moved on. The digests do not come from these."""
    changes.delta.apply(bits := to_host(base).copy())
    return bits
