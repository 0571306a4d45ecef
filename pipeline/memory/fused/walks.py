"""The passes over whole spans: digest, read, write and compare. Each runs in its window's lane, and waits for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refit.pipeline.geometry.tensors import ADDRESS, COL_STEP, COLS, OFFSET, ROW_STEP, ROWS, STRIDE
from refit.pipeline.memory import host
from refit.pipeline.memory.bits import UNSIGNED, address_of, nan_bits
from refit.pipeline.memory.chunk import Changes
from refit.pipeline.memory.fused.formats import BITS, COMPARE, DIGEST, FLOATS, FORMS, READ, WARPS, WRITE
from refit.pipeline.memory.fused.table import RECORDS, Batch, Window, rounded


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


class Compared(NamedTuple):
    """A comparison's result."""

    batch: Batch
    digests: np.ndarray
    bounds: np.ndarray  # where each span's records start, and the end, in bytes
    records: np.ndarray  # a view of the window's mirror

    def changes(self, spans: slice) -> Changes | None:
        """The changes in some spans of one chunk. None if the window had no room for some of their records."""
        start, stop, width = self.bounds[spans.start], self.bounds[spans.stop], int(self.batch.widths[spans.start])
        if stop > max(start, len(self.records)):
            return None
        found = self.records[start:stop].view(RECORDS[width])
        return Changes(found["position"].copy(), *(found[side].astype(UNSIGNED[width]) for side in ("old", "new")))


def compare(batch: Batch, window: Window) -> Compared:
    """Compare the spans with the base that the batch was made for."""
    for copy in batch.copies:
        window.send_from(*copy)
    _walk(batch, window, batch.table, COMPARE)
    window.accumulate(batch.ends, batch.records)
    room = (batch.masks - batch.records) // 4
    for form, _, first, blocks in batch.launches:
        arguments = (*_shared_arguments(batch, window, form, first), window.address + batch.records, room)
        window.launch("gather", blocks, *arguments, **constants(form), num_warps=1)
    fetched = min(batch.records + batch.expected_bytes, batch.masks)
    digests = _digests(batch, window, batch.sums, fetched)
    bounds = 4 * window.mirror[batch.ends - 8 : batch.records].view(np.int64)[batch.marks]
    used = int(bounds[-1])
    end, batch.expected_bytes = batch.records + min(used, 4 * room), rounded(used + used // 4)
    if end > fetched:
        window.fetch(fetched, end)
        window.lane.wait()
    return Compared(batch, digests, bounds, window.mirror[batch.records : end])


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
