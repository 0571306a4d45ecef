"""The passes over whole spans: digest, read, write and compare. Each runs in its window's lane, and waits for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refit.pipeline.geometry.tensors import ADDRESS, COL_STEP, COLS, OFFSET, ROW_STEP, ROWS, STRIDE
from refit.pipeline.memory import host
from refit.pipeline.memory.bits import UNSIGNED, address_of, nan_bits, runs
from refit.pipeline.memory.chunk import Changes
from refit.pipeline.memory.fused.formats import BITS, BLOCK, COMPARE, DIGEST, FLOATS, FORMS, READ, WARPS, WRITE
from refit.pipeline.memory.fused.table import Batch, Window, rounded
from refit.pipeline.runtime.jit import kernel
from refit.pipeline.runtime.threads import ThreadPools

_COPY_BYTES = 4 << 20  # of one thread's task, when a mirror is filled


def digest(batch: Batch, window: Window) -> np.ndarray:
    """The digest of each span."""
    _walk(batch, window, batch.table, DIGEST)
    return _digests(batch, window, batch.sums, batch.cursor)


def read(batch: Batch, window: Window, out: np.ndarray) -> np.ndarray:
    """Copy each span to its place in the flat array `out`, and give its digest."""
    _walk(batch, window, batch.table, READ)
    digests = _digests(batch, window, 0, batch.cursor)
    host.move(_host_spans(batch, _addresses(batch, out)), window.mirror, host.WRITE)
    return digests


def write(batch: Batch, window: Window, values: np.ndarray) -> np.ndarray:
    """Fill each span from its place in the flat array `values`, and give the digest of what it then holds."""
    host.move(_host_spans(batch, _addresses(batch, values)), window.mirror, host.READ)
    _walk(batch, window, 0, WRITE, DIGEST)
    return _digests(batch, window, batch.sums, batch.cursor)


class Compared(NamedTuple):
    """A comparison's result. `marks` and `records` are views of the window's mirror."""

    batch: Batch
    digests: np.ndarray
    marks: np.ndarray
    records: np.ndarray

    def changes(self, spans: slice) -> Changes | None:
        """The changes in some spans of one chunk. None if the window had no room for some of their records."""
        batch, width = self.batch, int(self.batch.widths[spans.start])
        given = (batch.first_blocks[spans], batch.blocks[spans], batch.spans[spans, OFFSET], self.marks, self.records)
        whole, positions, old, new = _collect(*given, max(width // 2, 1))
        if not whole:
            return None
        if width == 1:
            return Changes(positions, old.astype(np.uint8), new.astype(np.uint8))
        return Changes(positions, old.view(UNSIGNED[width]), new.view(UNSIGNED[width]))


def compare(batch: Batch, window: Window, base: np.ndarray | None, workers: ThreadPools) -> Compared:
    """Compare the spans with a base. For a staged batch, `base` has the host address of each span's old elements."""
    if base is not None:
        spans = _host_spans(batch, base)
        shares = [spans[own] for own in runs(spans[:, ROWS] * spans[:, COLS], _COPY_BYTES)]
        workers.map(lambda share: host.move(share, window.mirror, host.READ), shares)
    _walk(batch, window, 0, COMPARE)
    fetched = min(batch.records + batch.expected_bytes, batch.nbytes)
    digests = _digests(batch, window, batch.sums, fetched)
    used = 2 * int(window.mirror[batch.cursor : batch.marks].view(np.int64)[0])
    end, batch.expected_bytes = min(batch.records + used, batch.nbytes), rounded(used + used // 4)
    if end > fetched:
        window.fetch(fetched, end)
        window.lane.wait()
    marks = window.mirror[batch.marks : batch.records].view(np.int32).reshape(-1, 2)
    return Compared(batch, digests, marks, window.mirror[batch.records : end].view(np.uint16))


def added(parts: Sequence[Batch], digests: Sequence[np.ndarray], count: int) -> np.ndarray:
    """The digests of the `count` spans that the batches were cut from."""
    totals = np.zeros(count, np.uint64)
    for batch, own in zip(parts, digests, strict=True):
        np.add.at(totals, batch.origins, own)
    return totals


def constants(mode: int, form: int, group: int) -> dict[str, int]:
    """What selects a variant of `walk`."""
    stored, published = FORMS[form]
    source, target = (FLOATS[stored], FLOATS[published]) if stored != published else (BITS, BITS)
    sizes = {"STORED": stored.itemsize, "SIZE": published.itemsize}
    return {"MODE": mode, **sizes, "SOURCE": source, "TARGET": target, "GROUP": group}


def _walk(batch: Batch, window: Window, send_from: int, *modes: int) -> None:
    window.mirror[batch.table : batch.marks] = batch.header
    window.send(send_from, batch.marks)
    at, room = window.address, (batch.nbytes - batch.records) // 2
    for mode in modes:
        for form, group, first, blocks in batch.launches:
            window.launch(
                "walk",
                blocks,
                *(at + batch.table, at + batch.owners + 4 * first, at + batch.sums, window.keys, at * batch.staged),
                *(at + batch.marks + 8 * first, at + batch.cursor, at + batch.records, room),
                nan_bits(*FORMS[form], window.lane.device),
                **constants(mode, form, group),
                num_warps=WARPS,
            )


def _digests(batch: Batch, window: Window, start: int, stop: int) -> np.ndarray:
    """Fetch a part of the window that includes the digests."""
    window.fetch(start, stop)
    window.lane.wait()
    return window.mirror[batch.sums : batch.cursor].view(np.uint64).copy()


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


@kernel
def _collect(
    firsts: np.ndarray, blocks: np.ndarray, offsets: np.ndarray, marks: np.ndarray, records: np.ndarray, lanes: int
) -> tuple[bool, np.ndarray, np.ndarray, np.ndarray]:
    """Put the records of some spans in order. Gives whether all were there, the positions, and old and new lanes."""
    total, whole, length = 0, True, 1 + 2 * lanes
    for span in range(len(firsts)):
        for start, count in marks[firsts[span] : firsts[span] + blocks[span]]:
            whole &= count == 0 or (count > 0 and start >= 0 and start + count * length <= len(records))
            total += count
    total *= whole
    positions = np.empty(total, np.uint32)
    old, new = np.empty(total * lanes, np.uint16), np.empty(total * lanes, np.uint16)
    at = 0
    for span in range(len(firsts) * whole):
        for block in range(blocks[span]):
            start, count = marks[firsts[span] + block]
            for record in range(start, start + count * length, length):
                positions[at] = offsets[span] + block * BLOCK + records[record]
                for lane in range(lanes):
                    new[at * lanes + lane] = records[record + 1 + lane]
                    old[at * lanes + lane] = records[record + 1 + lanes + lane]
                at += 1
    return whole, positions, old, new
