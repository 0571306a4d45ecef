"""The passes over whole spans: digest, read, write and compare. Each runs in its arena's lane, and waits for it."""

from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np

from refit.pipeline.geometry.tensors import COL_STEP, COLS, OFFSET, ROWS, STRIDE
from refit.pipeline.memory.bits import UNSIGNED, at_address, nan_bits
from refit.pipeline.memory.chunk import GAP_BYTES, NO_PLANE, Changes, Op, Planes
from refit.pipeline.memory.digest import flat_spans
from refit.pipeline.memory.fused.formats import BITS, FLOATS, FORMS, WARPS
from refit.pipeline.memory.fused.table import CHANGE_BYTES, PUBLISHED, Arena, Batch
from refit.pipeline.memory.host import COMPARE, DIGEST, READ, WRITE, move
from refit.pipeline.memory.streams import Lane
from refit.pipeline.runtime.spool import Spool


def visit(
    lane: Lane, parts: Sequence[Batch], mode: int, flat: np.ndarray | None = None, arena: Arena | None = None
) -> np.ndarray:
    """Give the digest of each span that the batches were cut from, as it is afterwards.

    READ also copies each span to its place in `flat`, and WRITE from there. The `arena` is used if it is large enough.
    """
    nbytes, digests = max(batch.nbytes for batch in parts), np.zeros(parts[-1].origins[-1] + 1, np.uint64)
    arena = arena if arena and nbytes <= arena.nbytes else Arena(lane, nbytes)
    for batch in parts:
        if mode == WRITE:
            move(_host_spans(batch, flat), elements := arena.buffer(batch.table), READ)
            arena.send(elements, 0)
        _walk(batch, arena, *((WRITE, DIGEST) if mode == WRITE else (mode,)))
        if mode == READ:
            arena.fetch(elements := arena.buffer(batch.table), 0)
        np.add.at(digests, batch.origins, arena.read(batch.sums, batch.ends - 8).view(np.uint64))
        if mode == READ:
            move(_host_spans(batch, flat), elements, WRITE)
    return digests


def compare(batch: Batch, arena: Arena, spool: Spool) -> tuple[np.ndarray, list[np.ndarray | None]]:
    """Compare the spans with the base that the batch was made for, and give their digests.

    Also gives what `gather` made of each chunk, in the buffer where it arrived; or None if it had no room for that.
    """
    for address, start, stop in batch.copies:
        arena.send(at_address(address, stop - start, 1), start)
    _walk(batch, arena, COMPARE)
    arena.accumulate(batch.ends, batch.changes)
    room = batch.masks - batch.changes
    for form, _, first, blocks in batch.launches:
        _launch("gather", batch, arena, form, first, blocks, arena.address + batch.changes, room, num_warps=1)
    found = arena.read(batch.sums, batch.changes + min(batch.expected_bytes, room))
    head, gathered = np.split(found, [batch.changes - batch.sums])
    digests, ends = np.split(head.view(np.uint64), [len(batch.spans)])
    bounds = ends[batch.first_blocks].tolist()
    used = min(bounds[-1], room)
    if len(gathered) < used:
        gathered = arena.read(batch.changes, batch.changes + used)
    # A view would keep all of a buffer that was guessed far too large.
    gathered = spool.copy(gathered[:used]) if len(gathered) > 2 * used else spool.take(gathered)
    if used < room:  # a dense step says nothing of the next sparse one
        batch.expected_bytes = used + used // 8
    parts = [gathered[start:stop] if stop <= max(start, room) else None for start, stop in pairwise(bounds)]
    return digests.copy(), parts


def changes_of(parts: Sequence[np.ndarray], size: int, form: int, spool: Spool) -> Changes:
    """A chunk's changes, from what `gather` made of it in each batch."""
    width = int(PUBLISHED[form])

    def arrays(gathered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = len(gathered) // CHANGE_BYTES[form]
        rows = gathered[width * count : (2 * width + GAP_BYTES) * count].reshape(width + GAP_BYTES, count)
        return gathered[: width * count].view(UNSIGNED[width]), rows

    new, rows = arrays(parts[0] if len(parts) == 1 else spool.allocate(sum(map(len, parts))))
    done = end = 0
    for part_new, part_rows in map(arrays, filter(len, parts) if len(parts) > 1 else ()):
        there = slice(done, done + len(part_new))
        new[there], rows[:, there] = part_new, part_rows
        # Each part's first gap counts from the chunk's start, and must count from the change before it.
        rows[width:, done] = (part_rows[width:, 0].copy().view(np.uint32) - end).view(np.uint8)
        done, end = there.stop, int(Planes(size, list(part_rows), len(part_new), Op.ADD).milestones[-1])
    planes = [row if used else NO_PLANE for row, used in zip(rows, rows.max(1, initial=0).tolist(), strict=True)]
    return Changes(Planes(size, planes, len(new), Op.ADD), new)


def constants(form: int) -> dict[str, int]:
    """What selects a variant of `gather`; and of `walk`, with its MODE and GROUP."""
    stored, published = FORMS[form]
    source, target = (FLOATS[stored], FLOATS[published]) if stored != published else (BITS, BITS)
    return {"STORED": stored.itemsize, "SIZE": published.itemsize, "SOURCE": source, "TARGET": target}


def _launch(name: str, batch: Batch, arena: Arena, form: int, first: int, blocks: int, *args: int, **kw: int) -> None:
    """`walk` and `gather` begin with the same arguments, which their `args` follow."""
    at, nan = arena.address, nan_bits(*FORMS[form], arena.lane.device)
    places = at + batch.table, at + batch.owners + 4 * first, at * batch.staged, at + batch.masks, at + batch.ends
    arena.launch(name, blocks, *places, nan, *args, **constants(form), **kw)


def _walk(batch: Batch, arena: Arena, *modes: int) -> None:
    np.copyto(header := arena.buffer(len(batch.header)), batch.header)
    arena.send(header, batch.table)
    places = arena.address + batch.sums, arena.keys
    for mode, (form, group, first, blocks) in product(modes, batch.launches):
        _launch("walk", batch, arena, form, first, blocks, *places, MODE=mode, GROUP=group, num_warps=WARPS)


def _host_spans(batch: Batch, flat: np.ndarray | None) -> np.ndarray:
    """Spans of bytes that tie the places in `flat` to the staged elements in a buffer."""
    assert flat is not None
    spans = flat_spans(batch.spans, flat, batch.spans[:, STRIDE])
    last = spans[:, OFFSET] + (spans[:, ROWS] - 1) * spans[:, STRIDE] + spans[:, COLS]
    if spans[:, OFFSET].min() < 0 or last.max() > len(flat) or (batch.widths != flat.itemsize).any():
        raise IndexError("a span lies outside its chunk")
    spans[:, COL_STEP] = 1
    spans[:, COLS] *= batch.widths
    spans[:, OFFSET], spans[:, STRIDE] = batch.places, spans[:, COLS]
    return spans
