"""The passes over whole spans: digest, read, write and compare. Each runs in its window's lane, and waits for it."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from refit.pipeline.geometry.tensors import ADDRESS, COL_STEP, COLS, OFFSET, ROW_STEP, ROWS, STRIDE
from refit.pipeline.memory import host
from refit.pipeline.memory.bits import UNSIGNED, address_of, nan_bits
from refit.pipeline.memory.chunk import GAP_BYTES, NO_PLANE, Changes, Op, Planes
from refit.pipeline.memory.fused.formats import BITS, COMPARE, DIGEST, FLOATS, FORMS, READ, WARPS, WRITE
from refit.pipeline.memory.fused.table import CHANGE_BYTES, PUBLISHED, Batch, Window, rounded
from refit.pipeline.runtime.spool import Spool


def digest(batch: Batch, window: Window) -> np.ndarray:
    """The digest of each span."""
    _walk(batch, window, batch.table, DIGEST)
    return _digests(batch, window, batch.sums, batch.ends)


def read(batch: Batch, window: Window, out: np.ndarray) -> np.ndarray:
    """Copy each span to its place in the flat array `out`, and give its digest."""
    _walk(batch, window, batch.table, READ)
    digests = _digests(batch, window, 0, batch.ends)
    host.move(_host_spans(batch, _addresses(batch, out)), window.mirror, host.WRITE)
    return digests


def write(batch: Batch, window: Window, values: np.ndarray) -> np.ndarray:
    """Fill each span from its place in the flat array `values`, and give the digest of what it then holds."""
    host.move(_host_spans(batch, _addresses(batch, values)), window.mirror, host.READ)
    _walk(batch, window, 0, WRITE, DIGEST)
    return _digests(batch, window, batch.sums, batch.ends)


def compare(batch: Batch, window: Window) -> tuple[np.ndarray, list[np.ndarray | None]]:
    """Compare the spans with the base that the batch was made for, and give their digests.

    Also gives what `gather` made of each chunk, as a view of the window's mirror; or None if that had no room for it.
    """
    for copy in batch.copies:
        window.send_from(*copy)
    _walk(batch, window, batch.table, COMPARE)
    window.accumulate(batch.ends, batch.changes)
    room = batch.masks - batch.changes
    for form, _, first, blocks in batch.launches:
        arguments = (*_shared_arguments(batch, window, form, first), window.address + batch.changes, room)
        window.launch("gather", blocks, *arguments, **constants(form), num_warps=1)
    fetched = min(batch.changes + batch.expected_bytes, batch.masks)
    digests = _digests(batch, window, batch.sums, fetched)
    bounds = window.mirror[batch.ends - 8 : batch.changes].view(np.int64)[batch.marks].tolist()
    end, batch.expected_bytes = batch.changes + min(bounds[-1], room), rounded(bounds[-1] + bounds[-1] // 4)
    if end > fetched:
        window.fetch(fetched, end)
        window.lane.wait()
    gathered = window.mirror[batch.changes : end]
    return digests, [gathered[start:stop] if stop <= max(start, room) else None for start, stop in pairwise(bounds)]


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
        done, end = there.stop, int(Planes(size, list(part_rows), len(part_new), Op.ADD).milestones()[-1])
    return Changes(Planes(size, [row if row.max(initial=0) else NO_PLANE for row in rows], len(new), Op.ADD), new)


def added(parts: Sequence[Batch], digests: Sequence[np.ndarray], count: int) -> np.ndarray:
    """The digests of the `count` spans that the batches were cut from."""
    totals = np.zeros(count, np.uint64)
    for batch, sums in zip(parts, digests, strict=True):
        np.add.at(totals, batch.origins, sums)
    return totals


def constants(form: int) -> dict[str, int]:
    """What selects a variant of `gather`; and of `walk`, with its MODE and GROUP."""
    stored, published = FORMS[form]
    source, target = (FLOATS[stored], FLOATS[published]) if stored != published else (BITS, BITS)
    return {"STORED": stored.itemsize, "SIZE": published.itemsize, "SOURCE": source, "TARGET": target}


def _shared_arguments(batch: Batch, window: Window, form: int, first_block: int) -> tuple[int, ...]:
    """Those that `walk` and `gather` both begin with."""
    at, nan = window.address, nan_bits(*FORMS[form], window.lane.device)
    return (
        at + batch.table,
        at + batch.owners + 4 * first_block,
        at * batch.staged,
        at + batch.masks,
        at + batch.ends,
        nan,
    )


def _walk(batch: Batch, window: Window, send_from: int, *modes: int) -> None:
    window.mirror[batch.table : batch.ends] = batch.header
    window.send(send_from, batch.ends)
    for mode in modes:
        for form, group, first, blocks in batch.launches:
            arguments = (*_shared_arguments(batch, window, form, first), window.address + batch.sums, window.keys)
            window.launch("walk", blocks, *arguments, **constants(form), MODE=mode, GROUP=group, num_warps=WARPS)


def _digests(batch: Batch, window: Window, start: int, stop: int) -> np.ndarray:
    """Fetch a part of the window that includes the digests."""
    window.fetch(start, stop)
    window.lane.wait()
    return window.mirror[batch.sums : batch.ends - 8].view(np.uint64).copy()


def _addresses(batch: Batch, flat: np.ndarray) -> np.ndarray:
    spans = batch.spans
    last = spans[:, OFFSET] + (spans[:, ROWS] - 1) * spans[:, STRIDE] + spans[:, COLS]
    if spans[:, OFFSET].min() < 0 or last.max() > len(flat) or (batch.widths != flat.itemsize).any():
        raise IndexError("a span lies outside its chunk")
    return address_of(flat) + spans[:, OFFSET] * flat.itemsize


def _host_spans(batch: Batch, addresses: np.ndarray) -> np.ndarray:
    """Spans of bytes that tie flat arrays at `addresses` to the staged elements in a mirror."""
    spans = batch.spans[:, : COL_STEP + 1].copy()
    spans[:, ADDRESS], spans[:, ROW_STEP], spans[:, COL_STEP] = addresses, spans[:, STRIDE] * batch.widths, 1
    spans[:, COLS] *= batch.widths
    spans[:, OFFSET], spans[:, STRIDE] = batch.places, spans[:, COLS]
    return spans
