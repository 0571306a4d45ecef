"""The diff stage: how a chunk differs from its base. Bits are compared, never floats, so NaN and -0.0 are exact."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic

from refit.pipeline.errors import one_of
from refit.pipeline.geometry.tensors import ADDRESS, COL, COL_STEP, COLS, ROW, ROWS
from refit.pipeline.memory.bits import UNSIGNED, Bits, round_to_bfloat16, to_host, whole_span
from refit.pipeline.memory.chunk import SPARSE, Changes, Chunk, Content, Delta, Op, Scanned, Whole, XorDelta
from refit.pipeline.memory.chunker import Chunker, Filled, Scanner, Scattered, by_piece, master_nan
from refit.pipeline.memory.digest import (
    BLOCK,
    FOLD,
    KEY_DIGITS,
    LANE_TYPES,
    add_block,
    digest_spans,
    flat_spans,
    no_sums,
    run_digest,
    run_length,
)
from refit.pipeline.memory.fused.scanner import TritonScanner
from refit.pipeline.memory.fused.trial import BACKENDS, wants_triton
from refit.pipeline.runtime.jit import inlined, kernel, ones, pointer, prefetch_run, width_of
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.stage import Context, Stage

_BATCH = 1 << 16  # the elements that the scan casts and compares at a time
_NO_DIGITS = KEY_DIGITS[:0]  # tells the scan to take no digests

_SAMPLE = 512  # the elements of a chunk that `_unrelated` looks at


class ScanningDiff(Stage):
    """A diff stage that reads the weights only once, in a pass that casts, digests and compares them.

    The stage is then called for each chunk. The chunk carries what the pass found, for the checksum stage too.
    """

    slot = "diff"
    backend = "auto"  # the `diff.backend` setting

    def __init__(self, backend: str = "auto") -> None:
        self.backend = one_of("diff.backend", backend, BACKENDS)

    def scanner(self, chunker: Chunker, home: torch.device, context: Context) -> Scanner:
        """The pass over weights that are on the device `home`."""
        on_host = HostScanner(chunker)
        if wants_triton("diff.backend", self.backend, home):
            return TritonScanner(on_host, home, context.device_bytes, context.workers)
        return on_host


class _FromBase(ScanningDiff):
    def __init__(self, base: str = "host", backend: str = "auto") -> None:
        """With `base="device"` the base is kept, and compared, where the weights are."""
        self.base = one_of("diff.base", base, ("host", "device"))
        super().__init__(backend)


class SparseDiff(_FromBase):
    """The changed elements, as integer differences: most weights move only to the next representable value.

    Past one element in four, a list of changes takes more memory than the chunk, and the delta is dense.
    """

    lossless = True

    def __call__(self, chunk: Chunk, base: Chunk) -> Delta:
        delta = _differing_chunk(chunk, base.bits, Op.ADD)
        if not delta.sparse and _unrelated(chunk, base.bits):
            return replace(delta, values=chunk.host_bits, op=Op.SET)
        return delta


class XorDiff(_FromBase):
    """Bitwise difference from the base; unchanged elements are zero, and are left out if few have changed."""

    lossless = True

    def __call__(self, chunk: Chunk, base: Chunk) -> XorDelta:
        return XorDelta.of(_differing_chunk(chunk, base.bits, Op.XOR))


class WholeDiff(ScanningDiff):
    """No difference is taken and no base is kept: every version is a full one."""

    lossless = True

    def __call__(self, chunk: Chunk) -> Whole:
        return Whole.of(chunk)


class NoDiff(ScanningDiff):
    """For graph=audit: gives no values, and keeps no base. As in a full version, every element counts as changed."""

    def __call__(self, chunk: Chunk) -> Delta:
        nothing = np.empty(0, UNSIGNED[chunk.content.itemsize])
        return Delta(chunk.size, nothing, np.empty(0, np.uint32), changed=chunk.size)


def _unrelated(chunk: Chunk, old: Bits) -> bool:
    """Whether, by a sample, so many signs have flipped that the values would pack better than their differences."""
    new = chunk.content if isinstance(chunk.content, torch.Tensor) else chunk.host_bits
    step = len(new) // _SAMPLE | 1
    return bool(((to_host(new[::step]) ^ to_host(old[::step])) >> (8 * new.itemsize - 1)).mean() > 0.35)


class HostScanner(Scanner):
    """The pass in numba, a chunk at a time. Chunks that torch has filled on a device are left to torch."""

    def scan(self, chunk: int, filled: Filled, base: Sequence[Bits] | None, spool: Spool) -> Content:
        if isinstance(filled, Scanned | torch.Tensor):
            return filled
        pieces, size, width = self.chunker.grid.pieces_of(chunk), filled.size, filled.itemsize
        if base is None and isinstance(filled, Scattered) and filled.is_cast.any():
            filled = filled.joined()
        source: np.ndarray | Callable[[], np.ndarray]
        if isinstance(filled, Scattered):
            spans, source = filled.spans, filled.joined
        else:
            spans, source = flat_spans(pieces, filled, pieces[:, COLS]), filled
        if base is None:
            return Scanned(size, width, by_piece(digest_spans(spans, width), spans, pieces), source)
        count, changes, digests = _compare(spans, width, base[chunk], size // SPARSE, KEY_DIGITS)
        return Scanned(size, width, by_piece(digests, spans, pieces), source, None, base[chunk], changes, count)


def differing(new: Bits, old: Bits, most: int, op: Op = Op.SET) -> Delta:
    """The delta that takes `old` to `new` by `op`, on the host. It is dense if over `most` elements differ."""
    if isinstance(new, torch.Tensor):
        assert isinstance(old, torch.Tensor)
        at = (new != old).nonzero().view(-1)
        if len(at) > most:
            return _delta(len(new), new, old, None, op, len(at))
        return _delta(len(new), new[at], old[at], to_host(at.int()), op)
    if not new.flags.c_contiguous:
        raise ValueError("cannot compare bits that are not flat")
    count, changes, _ = _compare(whole_span(new), new.itemsize, old, most, _NO_DIGITS)
    return _listed(changes, op) if changes else _delta(len(new), new, old, None, op, count)


def _differing_chunk(chunk: Chunk, old: Bits, op: Op) -> Delta:
    """`differing` for a chunk. It is read again only if the pass compared it with another base, or there was none."""
    content, most = chunk.content, chunk.size // SPARSE
    if not isinstance(content, Scanned):
        return differing(content, old, most, op)
    if content.base is old and content.changes:
        return content.changes.delta if op is Op.ADD else _listed(content.changes, op)
    if content.base is old and content.changed is not None:
        return _delta(content.size, content.on_host(), to_host(old), None, op, content.changed)
    return differing(content.on_host(), to_host(old), most, op)


def _listed(changes: Changes, op: Op) -> Delta:
    delta, new = changes
    return _delta(delta.size, new, new - delta.values, delta.positions, op)


def _delta(size: int, new: Any, old: Any, positions: np.ndarray | None, op: Op, changed: int | None = None) -> Delta:
    values = new if op is Op.SET else new - old if op is Op.ADD else new ^ old
    return Delta(size, to_host(values), positions, op, changed)


def _compare(
    spans: np.ndarray, width: int, old: Bits, most: int, digits: np.ndarray
) -> tuple[int, Changes | None, np.ndarray]:
    """How many elements differ; those elements, unless there are over `most`; and the digest of each span."""
    assert isinstance(old, np.ndarray)
    size = spans[:, ROWS] @ spans[:, COLS]
    if not old.flags.c_contiguous or (size, size * width) != (len(old), old.nbytes):
        raise ValueError(f"cannot compare {size} elements with {len(old)}: both must be flat and alike")
    count, (positions, steps, new), digests = _scan(spans, old, most, LANE_TYPES[width], digits, master_nan())
    return count, Changes(Delta(len(old), steps, positions, Op.ADD), new) if count <= most else None, digests


@intrinsic
def _unequal(_: Any, new: Any, old: Any, start: Any) -> Any:
    """A bit for each of the 64 elements from `start` that differ: vector compares and one mask, with no branch."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(new.dtype), BLOCK)
        loaded = []
        for kind, array in zip(signature.args[:2], args[:2], strict=True):
            first = builder.gep(context.make_array(kind)(context, builder, array).data, [args[2]])
            loaded.append(builder.load(builder.bitcast(first, vector.as_pointer()), align=1))
        return builder.bitcast(builder.icmp_unsigned("!=", *loaded), ir.IntType(64))

    return types.uint64(new, old, types.int64), build


@kernel
def _scan(
    spans: np.ndarray, old: np.ndarray, most: int, like: np.ndarray, digits: np.ndarray, nan: int
) -> tuple[int, tuple[np.ndarray, ...], np.ndarray]:
    """The kernel of `_compare`. Each span is a run of the new bits, or of their float32 masters, as in `Scattered`.

    Works a batch at a time, so that what it has cast and what it finds are still cached. `like` only stands for the
    type of a digest's lane, `digits` are the digest's keys, and `nan` is the bits to which a NaN is cast.
    """
    cast = np.empty(_BATCH, old.dtype)
    masks, starts = np.empty(_BATCH + 1, np.uint64), np.empty(_BATCH + 1, np.uint32)
    room = max(most, 0)
    positions, steps, news = np.empty(room + 4, np.uint32), np.empty(room, old.dtype), np.empty(room, old.dtype)
    digests = np.zeros(len(spans), np.uint64)
    count = offset = 0
    for number, span in enumerate(spans):
        length, has_masters = span[ROWS] * span[COLS], span[COL_STEP] != old.itemsize
        for first in range(0, length, _BATCH):
            size = min(_BATCH, length - first)
            address = span[ADDRESS] + first * span[COL_STEP]
            after = carray(pointer(np.int64(cast.ctypes.data) if has_masters else address), size, old.dtype)
            before = carray(pointer(old.ctypes.data + np.uint64(offset * old.itemsize)), size, old.dtype)
            masters = address if has_masters else 0
            used, found, digest = _mark_changes(after, before, masters, nan, span, first, like, digits, masks, starts)
            digests[number] += digest
            if count + found <= most:
                places, added, are = positions[count:], steps[count:], news[count:]
                _list_positions(masks[:used], starts, places)
                for at in range(found):
                    place = places[at]
                    added[at], are[at], places[at] = after[place] - before[place], after[place], place + offset
            count, offset = count + found, offset + size
    kept = count if count <= most else 0
    return count, (positions[:kept].copy(), steps[:kept].copy(), news[:kept].copy()), digests


@inlined
def _mark_changes(
    new: np.ndarray,
    old: np.ndarray,
    masters: int,
    nan: int,
    span: np.ndarray,
    first: int,
    like: np.ndarray,
    digits: np.ndarray,
    masks: np.ndarray,
    starts: np.ndarray,
) -> tuple[int, int, Any]:
    """List the blocks that differ, each with its mask. `new` is a part of `span`, from its element `first` on.

    Unless `masters` is 0, `new` is filled on the way, by casting the float32 elements at that address.
    Gives the number of those blocks, that of the elements that differ, and the digest of `new`.
    """
    width, lanes = width_of(old), width_of(old) // width_of(like)
    new_at, old_at = np.int64(new.ctypes.data), np.int64(old.ctypes.data)
    row, col = span[ROW] + first // span[COLS], first % span[COLS]
    used = found = begin = 0
    digest, digesting, casting = np.uint64(0), len(digits) > 0, width == 2 and masters != 0
    while begin < len(new):
        lane = (span[COL] + col) * lanes
        size = run_length(lane, min(len(new) - begin, span[COLS] - col) * lanes) // lanes
        sums, whole, key = no_sums(), size & -BLOCK, lane & (FOLD - 1)
        if casting:
            round_to_bfloat16(masters + 4 * (begin + whole), new_at + 2 * (begin + whole), size - whole, nan)
        for start in range(begin, begin + whole, BLOCK):
            if casting:
                prefetch_run(masters + 4 * start, 4 * BLOCK)
                round_to_bfloat16(masters + 4 * start, new_at + 2 * start, BLOCK, nan)
            else:
                prefetch_run(new_at + start * width, BLOCK * width)
            prefetch_run(old_at + start * width, BLOCK * width)
            mask = _unequal(new, old, start)
            for part in range(lanes if digesting else 0):
                sums = add_block(sums, new_at + start * width + part * BLOCK * width_of(like), like, digits, key)
                key += BLOCK
            masks[np.uint64(used)], starts[np.uint64(used)] = mask, start
            used += mask != 0
            found += ones(mask)
        if whole < size:
            mask, start = np.uint64(0), begin + whole
            for at in range(np.uint64(size - whole)):
                mask |= np.uint64(new[np.uint64(start) + at] != old[np.uint64(start) + at]) << at
            masks[used], starts[used] = mask, start
            used += mask != 0
            found += ones(mask)
        if digesting:
            digest += run_digest(sums, whole * lanes, new_at + begin * width, row, lane, size * lanes, like)
        begin, col = begin + size, col + size
        if col == span[COLS]:
            row, col = row + 1, 0
    return used, found, digest


@inlined
def _list_positions(masks: np.ndarray, starts: np.ndarray, positions: np.ndarray) -> None:
    """The position of each set bit. Four are written at a time, needed or not, so `positions` needs three to spare."""
    found = 0
    for number in range(len(masks)):
        mask, start, here = masks[number], starts[number], ones(masks[number])
        for first in range(found, found + here, 4):
            for at in range(4):
                positions[np.uint64(first + at)] = start + ones(~mask & (mask - np.uint64(1)))  # the lowest set bit
                mask &= mask - np.uint64(1)
        found += here
