"""An encoding for slow links. It spends time to save bytes: both sides know the base, which says where changes fall.

Small weights have narrow rounding intervals, so they change often and by many steps; large ones seldom, and by one.
The base's elements are sorted into classes by magnitude. Each change then becomes a token, for an entropy coder, and a
few bits that are as good as random. All of it is integer arithmetic, and is part of the stored format.
"""

import struct
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from refit.pipeline.errors import IntegrityError
from refit.pipeline.memory.bits import UNSIGNED, to_host
from refit.pipeline.memory.chunk import Chunk, Delta, Op, Record
from refit.pipeline.runtime.jit import inlined, kernel, ones
from refit.stages.backends import compression
from refit.stages.encode.planes import Encoder, PlanesEncode

CLASSES = 8
_WORDS_LOG = 7
_WORDS = 1 << _WORDS_LOG  # of 64 elements each, classified at a time: their masks stay in the first cache
_RUN = 64 * _WORDS
_BYTES = np.uint64(0x0101010101010101)
_SET_BITS = np.argsort(1 - (np.arange(256)[:, None] >> np.arange(8) & 1), kind="stable").astype(np.uint8)  # of a byte
_DIRECT, _ESCAPE = 8, 15  # a quotient under 8 is its own token; the next tokens give its length; the last, 32 bits
_PLANES, _BY_MAGNITUDE = 0, 1  # a record's first byte
# Then: each class's lowest level, shift and changes, and the size of each run's zstd frame.
_RUNS = (0, 1, 3, CLASSES)  # of classes that share a code: the smallest weights change by many steps
_HEAD = struct.Struct(f"<B{CLASSES}s{CLASSES}s{CLASSES}I{len(_RUNS) - 1}I")
_FEW = 200  # fewer changes would not repay the header
_MOST_SHIFT = 28


@intrinsic
def _below(_: Any, levels: Any, start: Any, limit: Any) -> Any:
    """A bit for each of 64 signed bytes from `start` on: whether it is under `limit`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, i32 = ir.VectorType(ir.IntType(8), 64), ir.IntType(32)
        data = context.make_array(levels)(context, builder, args[0]).data
        loaded = builder.load(builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer()), align=1)
        first = builder.insert_element(vector(ir.Undefined), args[2], i32(0))
        limits = builder.shuffle_vector(first, first, ir.VectorType(i32, 64)(None))
        return builder.bitcast(builder.icmp_signed("<", loaded, limits), ir.IntType(64))

    return types.uint64(levels, types.int64, types.int8), build


@intrinsic
def _length(_: Any, number: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(ir.IntType(64)(64), builder.ctlz(args[0], ir.IntType(1)(0)))

    return types.int64(types.int64), build


@inlined
def _lowest(count: int) -> Any:
    return (np.uint64(1) << np.uint64(count)) - np.uint64(1)


@inlined
def _level(base: np.ndarray, position: int) -> Any:
    """The 8 bits after the sign: all of a bfloat16's exponent."""
    return np.uint8(base[np.uint64(position)] >> 7 if base.itemsize == 2 else base[np.uint64(position)] << 1)


@inlined
def _select(members: Any, skip: int) -> Any:
    """The place of a set bit that has `skip` others below it, found without a branch."""
    pairs = members - (members >> np.uint64(1) & _BYTES * np.uint64(0x55))
    fours = (pairs & _BYTES * np.uint64(0x33)) + (pairs >> np.uint64(2) & _BYTES * np.uint64(0x33))
    running = (fours + (fours >> np.uint64(4)) & _BYTES * np.uint64(0x0F)) * _BYTES  # set bits up to each byte
    start = np.uint64(8 * ones((np.uint64(skip + 0x80) * _BYTES - running) & _BYTES * np.uint64(0x80)))
    left = np.uint64(skip) - (running << np.uint64(8) >> start & np.uint64(0xFF))
    return np.int64(start + _SET_BITS[members >> start & np.uint64(0xFF), left])


@inlined
def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return np.empty(_RUN, np.int8), np.empty((CLASSES, _WORDS), np.uint64), np.zeros((CLASSES, _WORDS + 1), np.int32)


@kernel
def _classify(run: np.ndarray, limits: np.ndarray, levels: np.ndarray, masks: np.ndarray, before: np.ndarray) -> None:
    """For each word of the next run of the base: each class's members, and how many it has had so far.

    A short run is filled up with the top level, so `limits` must ascend and a position must be checked against the end.
    """
    for at in range(len(run)):
        levels[at] = _level(run, at) - 128
    levels[len(run) :] = 127
    for group in range(CLASSES):
        count = before[group, 0] = before[group, _WORDS]
        low, high = np.int8(limits[group] - 128), np.int8(limits[min(group + 1, CLASSES - 1)] - 128)
        everything = ~np.uint64(0) if group == CLASSES - 1 else np.uint64(0)
        for word in range(_WORDS):
            members = (_below(levels, 64 * word, high) | everything) ^ _below(levels, 64 * word, low)
            masks[group, word] = members
            count += ones(members)
            before[group, word + 1] = count


@kernel
def choose_classes(base: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class's lowest level, such that each has about as many changes; and how many it has."""
    found = np.zeros(256, np.int64)
    for at in range(len(positions)):
        if positions[at] >= len(base) or (at and positions[at] <= positions[at - 1]):
            raise IndexError("positions must ascend, and lie inside their chunk")
        found[_level(base, positions[at])] += 1
    limits, counts = np.full(CLASSES, 255, np.uint8), np.zeros(CLASSES, np.int64)
    limits[0], group, left = 0, 0, len(positions)
    for level in range(255):
        full = counts[group] and (2 * counts[group] + found[level]) * (CLASSES - group) > 2 * left
        if full and found[level] and group < CLASSES - 1:
            limits[group + 1], left, group = level, left - counts[group], group + 1
        counts[group] += found[level]
    counts[CLASSES - 1] += found[255]
    return limits, counts


@kernel
def to_gaps(
    base: np.ndarray, positions: np.ndarray, values: np.ndarray, limits: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Class by class: how many of its members are skipped before each change, and that change's value."""
    if len(positions) != len(values):
        raise IndexError("a delta needs one value for each position")
    class_of = np.zeros(256, np.uint8)
    for number in range(CLASSES):
        class_of[limits[number] :] = number
    levels, masks, before = _tables()
    gaps, ordered = np.empty(len(values), np.int64), np.empty_like(values)
    slots, ends, at = np.cumsum(counts) - counts, np.zeros(CLASSES, np.int64), 0
    for start in range(0, len(base), _RUN):
        _classify(base[start : start + _RUN], limits, levels, masks, before)
        while at < len(positions) and positions[at] < start + _RUN:
            group, word = class_of[_level(base, positions[at])], np.uint64(positions[at] - start >> 6)
            rank, slot = before[group, word] + ones(masks[group, word] & _lowest(positions[at] & 63)), slots[group]
            gaps[slot], ordered[slot] = rank - ends[group], values[at]
            slots[group], ends[group], at = slot + 1, rank + 1, at + 1
    return gaps, ordered


@kernel
def to_places(
    base: np.ndarray, gaps: np.ndarray, values: np.ndarray, limits: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The inverse: position x 2^32 + value, in no order. It is shorter than `gaps` if those run past their class."""
    levels, masks, before = _tables()
    stops, ends = np.cumsum(counts), np.zeros(CLASSES, np.int64)
    slots, places, done = stops - counts, np.empty(len(gaps), np.int64), 0
    for start in range(0, len(base), _RUN):
        _classify(base[start : start + _RUN], limits, levels, masks, before)
        for group in range(CLASSES):
            slot, end = slots[group], ends[group]
            while slot < stops[group] and end + gaps[slot] < before[group, _WORDS]:
                word, rank = 0, end + gaps[slot]
                for power in range(_WORDS_LOG - 1, -1, -1):  # a binary search, without a branch
                    word += before[group, np.uint64(word + (1 << power))] - rank - 1 >> 63 & 1 << power
                bit = _select(masks[group, np.uint64(word)], rank - before[group, np.uint64(word)])
                places[done] = start + 64 * word + bit << 32 | values[slot]
                slot, end, done = slot + 1, rank + 1, done + 1
            slots[group], ends[group] = slot, end
    return places[:done]


@kernel
def to_tokens(gaps: np.ndarray, values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A byte for each change: 4 bits for its gap's size, and 4 for its value's. Also the other bits, and the shifts.

    Each class shifts its gaps down until their mean is about 2, so one code suits all classes. No value may be 0.
    """
    tokens, shifts = np.empty(len(gaps), np.uint8), np.zeros(CLASSES, np.uint8)
    words = np.zeros(len(gaps) + 2, np.uint64)
    used, stop, span = 0, 0, 1 << 8 * values.itemsize
    for group in range(CLASSES):
        start, stop = stop, stop + counts[group]
        shifts[group] = shift = _length(gaps[start:stop].sum() // (3 * max(counts[group], 1)))
        for at in range(start, stop):
            token, width = gaps[at] >> shift, shift
            if token >= _DIRECT:
                token = min(_length(token) + 4, _ESCAPE)
                width = 32 if token == _ESCAPE else shift + token - 5
            negative = np.int64(values[at] >= span // 2)
            size = span - values[at] if negative else np.int64(values[at])
            length = _length(size) - 1
            tokens[at] = token | length << 4
            rest = np.uint64(gaps[at]) & _lowest(width) | np.uint64((size - (1 << length)) * 2 + negative << width)
            words[used >> 6] |= rest << np.uint64(used & 63)
            words[(used >> 6) + 1] = rest >> np.uint64(1) >> np.uint64(63 - (used & 63))
            used += width + length + 1
    return tokens, words.view(np.uint8)[: (used + 7) // 8], shifts


@kernel
def from_tokens(
    tokens: np.ndarray, rest: np.ndarray, counts: np.ndarray, shifts: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """The gaps, the values, and how many bytes of `rest` they took. Shifts must be at most 28, and counts add up."""
    gaps, values = np.empty(len(tokens), np.int64), np.empty(len(tokens), np.int64)
    words = np.zeros(len(tokens) + 2, np.uint64)  # a change takes at most 53 bits
    padded = words.view(np.uint8)
    for at in range(min(len(rest), len(padded))):
        padded[at] = rest[at]
    used, stop = np.int64(0), 0
    for group in range(CLASSES):
        start, stop, shift = stop, stop + counts[group], np.int64(shifts[group])
        for at in range(start, stop):
            token, length = np.int64(tokens[at] & 15), np.int64(tokens[at] >> 4)
            high, low = token << shift, shift
            if token >= _DIRECT:
                low = np.int64(32 if token == _ESCAPE else shift + token - 5)
                high = np.int64(0 if token == _ESCAPE else 1 << low)
            bits = words[used >> 6] >> np.uint64(used & 63)
            bits |= words[(used >> 6) + 1] << np.uint64(1) << np.uint64(63 - (used & 63))
            gaps[at] = high | np.int64(bits & _lowest(low))
            signed = np.int64(bits >> np.uint64(low) & _lowest(length + 1))
            values[at] = (1 - 2 * (signed & 1)) * ((1 << length) + (signed >> 1)) & (1 << 8 * width) - 1
            used += low + length + 1
    return gaps, values, int(used + 7) // 8


class CompactEncode(Encoder):
    """Sparse differences of 8-bit and 16-bit elements are coded against the base; all else is stored as planes.

    A reader needs the old values of each chunk that it reads, so it must hold whole chunks.
    """

    name = "compact"
    lossless = True
    needs_base = True

    def __init__(self) -> None:
        self._planes = PlanesEncode()

    def __call__(self, delta: Delta, base: Chunk | None) -> Record:
        if not len(delta.values):
            return Record(b"")
        suits = delta.op is Op.ADD and delta.values.itemsize <= 2 and len(delta.values) >= _FEW
        if base is None or delta.positions is None or not suits or not delta.values.all():
            return Record(b"".join([bytes([_PLANES]), self._planes(delta).data]))  # type: ignore[list-item]
        bits = _read_only(to_host(base.bits))
        limits, counts = choose_classes(bits, delta.positions)
        gaps, values = to_gaps(bits, delta.positions, delta.values, limits, counts)
        tokens, rest, shifts = to_tokens(gaps, values, counts)
        bounds = _bounds(counts.tolist())
        frames = [compression.compress(tokens[start:stop], "zstd", 1, compression.NOISY) for start, stop in bounds]
        head = _HEAD.pack(_BY_MAGNITUDE, limits.tobytes(), shifts.tobytes(), *counts.tolist(), *map(len, frames))
        return Record(b"".join([head, *frames, rest.data]))  # type: ignore[list-item]

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> Delta:
        if len(data) and data[0] == _PLANES:
            return self._planes.decode(data[1:], size, width, base)
        if len(data) < _HEAD.size or data[0] != _BY_MAGNITUDE:
            raise IntegrityError("its header is cut off or unknown")
        _, limits, shifts, *numbers = _HEAD.unpack_from(data)  # type: ignore[arg-type]
        counts, frames, at = numbers[:CLASSES], numbers[CLASSES:], _HEAD.size
        if base is None or width > 2 or sum(counts) > size or max(shifts) > _MOST_SHIFT or at + sum(frames) > len(data):
            raise IntegrityError("its header does not fit its version, its chunk or its length")
        if limits[0] or list(limits) != sorted(limits):
            raise IntegrityError("its classes are out of order")
        runs = []
        for (start, stop), stored in zip(_bounds(counts), frames, strict=True):
            runs.append(compression.decompress(data[at : at + stored], "zstd", stop - start))
            at += stored
        rest, each = _read_only(data[at:]), np.array(counts, np.int64)
        gaps, values, used = from_tokens(np.concatenate(runs), rest, each, _array(shifts), width)
        if used != len(rest):
            raise IntegrityError(f"its changes take {used:,} bytes where it has {len(rest):,}")
        places = to_places(_read_only(base()), gaps, values, _array(limits), each)
        places.sort()
        if len(places) != len(gaps) or (len(places) and places[-1] >> 32 >= size):
            raise IntegrityError("it has a position outside its chunk, or was made from other weights than these")
        return Delta(size, places.astype(UNSIGNED[width]), (places >> 32).astype(np.uint32), Op.ADD)


def _bounds(counts: list[int]) -> list[tuple[int, int]]:
    return [(sum(counts[:first]), sum(counts[:end])) for first, end in pairwise(_RUNS)]


def _array(data: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(data), np.uint8)


def _read_only(array: np.ndarray) -> np.ndarray:
    """Contiguous, and of one type to the compiler, whoever made it."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
