"""The two Triton kernels. `walk` visits every element of some spans, and `patch` visits a list of single elements.

Each program finds its span in `owners`, and the span's row in `table`. All pointers arrive as plain addresses, and no
argument's value is specialised on, so a kernel that has run once is never compiled again inside a pause.
"""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from refit.pipeline.memory import digest
from refit.pipeline.memory.chunk import Op
from refit.pipeline.memory.fused import formats

INTERPRETED = not isinstance(tl.sum, triton.runtime.JITFunction)  # TRITON_INTERPRET=1 was set when Triton was imported

# A kernel may read only those globals that are marked as constants.
BLOCK, CHANGES, ENTRY, FOLD = map(tl.constexpr, (formats.BLOCK, formats.CHANGES, formats.ENTRY, digest.FOLD))
READ, WRITE, COMPARE = map(tl.constexpr, (formats.READ, formats.WRITE, formats.COMPARE))
RESOLVE, EXCHANGE, VERIFY = map(tl.constexpr, (formats.RESOLVE, formats.EXCHANGE, formats.VERIFY))
TAKE_BACK, ADD, XOR = map(tl.constexpr, (formats.TAKE_BACK, int(Op.ADD), int(Op.XOR)))
LIVE, DOWN, ACROSS, COLUMNS = map(tl.constexpr, (formats.LIVE, formats.DOWN, formats.ACROSS, formats.COLUMNS))
TOP, LEFT, COUNT, FIRST = map(tl.constexpr, (formats.TOP, formats.LEFT, formats.COUNT, formats.FIRST))
FLAT, INDICES, WIDTH, OP = map(tl.constexpr, (formats.FLAT, formats.INDICES, formats.WIDTH, formats.OP))
SCATTER_ROWS, SCATTER_COLUMNS = map(tl.constexpr, (formats.SCATTER_ROWS, formats.SCATTER_COLUMNS))
BITS, FLOAT32, BFLOAT16 = map(tl.constexpr, (formats.BITS, formats.FLOAT32, formats.BFLOAT16))


@triton.jit
def _at(address, KIND: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(KIND))


@triton.jit
def _elements(address, SIZE: tl.constexpr):
    """A pointer to unsigned integers of SIZE bytes."""
    if SIZE == 1:
        pointer = _at(address, tl.uint8)
    elif SIZE == 2:
        pointer = _at(address, tl.uint16)
    elif SIZE == 4:
        pointer = _at(address, tl.uint32)
    else:
        pointer = _at(address, tl.uint64)
    return pointer


@triton.jit
def _groups(addresses, SIZE: tl.constexpr, GROUP: tl.constexpr):
    """Pointers to GROUP elements from each address. Wide loads need the hint, and `table.aligned` makes it true."""
    pointers = _elements(addresses, SIZE)[:, None] + tl.arange(0, GROUP)[None, :]
    if GROUP > 1:  # the hint must be put on an operation of this function: on a call's result, inlining loses it
        pointers = tl.multiple_of(pointers, [SIZE, 8 if SIZE == 1 else 16])
    return pointers


@triton.jit
def _addresses(entry, row, column, inside):
    """Where elements of a span lie. The whole program takes the same branch."""
    address = tl.load(entry + LIVE) + row * tl.load(entry + DOWN) + column * tl.load(entry + ACROSS)
    rows = tl.load(entry + SCATTER_ROWS)
    if rows != 0:
        address += tl.load(_at(rows, tl.int64) + row, inside, 0)
        address += tl.load(_at(tl.load(entry + SCATTER_COLUMNS), tl.int64) + column, inside, 0)
    return address


@triton.jit
def _mix(word):
    word += tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    word = (word ^ (word >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    word = (word ^ (word >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return word ^ (word >> 31)


@triton.jit
def _row_key(row, lane):
    return _mix(_mix(row.to(tl.uint64)) + lane.to(tl.uint64) // FOLD) | 1


@triton.jit
def _keyed(bits, keys, LANES: tl.constexpr):
    """The sum of each element's 16-bit lanes times their keys. `keys` points at the first lane's."""
    if LANES == 1:
        total = bits.to(tl.uint64) * tl.load(keys).to(tl.uint64)
    else:
        total = tl.full(bits.shape, 0, tl.uint64)
        for lane in tl.static_range(LANES):
            total += (bits >> (16 * lane)).to(tl.uint16).to(tl.uint64) * tl.load(keys + lane).to(tl.uint64)
    return total


@triton.jit
def _cast(bits, nan, SOURCE: tl.constexpr, TARGET: tl.constexpr):
    """The bits of one float type from another's, rounded to the nearest even as torch does."""
    if SOURCE == FLOAT32:
        wide = bits
    elif SOURCE == BFLOAT16:
        wide = bits.to(tl.uint32) << 16
    else:
        wide = bits.to(tl.float16, bitcast=True).to(tl.float32).to(tl.uint32, bitcast=True)
    if TARGET == FLOAT32:
        cast = wide
    else:
        if TARGET == BFLOAT16:
            narrow = ((wide + 0x7FFF + ((wide >> 16) & 1)) >> 16).to(tl.uint16)
        else:
            narrow = wide.to(tl.float32, bitcast=True).to(tl.float16).to(tl.uint16, bitcast=True)
        cast = tl.where((wide & 0x7FFFFFFF) > 0x7F800000, nan.to(tl.uint16), narrow)
    return cast


@triton.jit
def _compact(new, old, marks, cursor, records, room, LANES: tl.constexpr, GROUP: tl.constexpr):
    """Append a record for each element that differs: its index in the block, its new lanes, and its old lanes.

    Blocks reserve room in whatever order they run, so each leaves a mark: where its records start (-1 if there was no
    room), and how many elements differ.
    """
    differs = (new != old).to(tl.int32)
    in_group = tl.sum(differs, 1)
    count = tl.sum(in_group, 0)
    mark = _at(marks, tl.int32) + 2 * tl.program_id(0)
    tl.store(mark + 1, count)
    if count > 0:
        length = (count * (1 + 2 * LANES)).to(tl.int64)
        start = tl.atomic_add(_at(cursor, tl.int64), length, sem="relaxed")
        fits = start + length <= room
        tl.store(mark, tl.where(fits, start, -1).to(tl.int32))
        if fits:
            rank = (tl.cumsum(in_group, 0) - in_group)[:, None]
            if GROUP > 1:
                rank += tl.cumsum(differs, 1) - differs
            record = _at(records, tl.uint16) + start + rank * (1 + 2 * LANES)
            index = tl.arange(0, BLOCK // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
            tl.store(record, index.to(tl.uint16), new != old)
            for lane in tl.static_range(LANES):
                tl.store(record + 1 + lane, (new >> (16 * lane)).to(tl.uint16), new != old)
                tl.store(record + 1 + LANES + lane, (old >> (16 * lane)).to(tl.uint16), new != old)


@triton.jit(do_not_specialize=["table", "owners", "sums", "keys", "flat", "marks", "cursor", "records", "room", "nan"])
def walk(
    table: tl.int64,
    owners: tl.int64,
    sums: tl.int64,
    keys: tl.int64,
    flat: tl.int64,
    marks: tl.int64,
    cursor: tl.int64,
    records: tl.int64,
    room: tl.int64,
    nan: tl.int64,
    MODE: tl.constexpr,
    STORED: tl.constexpr,
    SIZE: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    GROUP: tl.constexpr,
):
    """WRITE copies `flat` to the spans. Every other mode reads and casts them, and adds their digests to `sums`.

    READ also copies them to `flat`, and COMPARE lists where they differ from it. An element has STORED bytes in the
    span, and SIZE bytes once cast. A group of elements lies in one row and in one fold of the digest.
    """
    LANES: tl.constexpr = (SIZE + 1) // 2
    span = tl.load(_at(owners, tl.int32) + tl.program_id(0))
    entry = _at(table, tl.int64) + span * ENTRY
    block = tl.program_id(0) - tl.load(entry + FIRST).to(tl.int32)
    index = (block * BLOCK + tl.arange(0, BLOCK // GROUP) * GROUP).to(tl.uint32)
    group_inside = index < tl.load(entry + COUNT).to(tl.uint32)
    inside = tl.broadcast_to(group_inside[:, None], (BLOCK // GROUP, GROUP))
    columns = tl.load(entry + COLUMNS).to(tl.uint32)
    row, column = (index // columns).to(tl.int64), (index % columns).to(tl.int64)
    live = _groups(_addresses(entry, row, column, group_inside), STORED, GROUP)
    beside = _groups(flat.to(tl.int64) + tl.load(entry + FLAT) + index.to(tl.int64) * SIZE, SIZE, GROUP)
    if MODE == WRITE:
        tl.store(live, tl.load(beside, inside), inside)
    else:
        bits = tl.load(live, inside, 0)
        if MODE == COMPARE:
            old = tl.load(beside, inside, 0)  # before the sum's barrier, so that both loads are in flight together
        if SOURCE != BITS:
            bits = _cast(bits, nan, SOURCE, TARGET)
        lane = (tl.load(entry + LEFT) + column) * LANES
        own_keys = _groups(keys.to(tl.int64) + (lane & (FOLD - 1)) * 4, 4, GROUP)
        if LANES > 1:
            own_keys += tl.arange(0, GROUP)[None, :] * (LANES - 1)
        terms = tl.sum(_keyed(bits, own_keys, LANES), 1) * _row_key(tl.load(entry + TOP) + row, lane)
        tl.atomic_add(_at(sums, tl.int64) + span, tl.sum(terms, 0).to(tl.int64), sem="relaxed")
        if MODE == READ:
            tl.store(beside, bits, inside)
        if MODE == COMPARE:
            _compact(bits, old, marks, cursor, records, room, LANES, GROUP)


@triton.jit
def _patch(entry, total, faults, keys, flat, to_old, mode, SIZE: tl.constexpr):
    LANES: tl.constexpr = (SIZE + 1) // 2
    at = (tl.program_id(0) - tl.load(entry + FIRST).to(tl.int32)) * CHANGES + tl.arange(0, CHANGES)
    inside = at < tl.load(entry + COUNT)
    index = tl.load(_at(flat + tl.load(entry + INDICES), tl.uint32) + at, inside, 0)
    columns = tl.load(entry + COLUMNS).to(tl.uint32)
    row, column = (index // columns).to(tl.int64), (index % columns).to(tl.int64)
    live = _elements(_addresses(entry, row, column, inside), SIZE)
    news = _elements(flat + tl.load(entry + FLAT), SIZE) + at
    olds = _elements(flat + tl.load(entry + FLAT) + to_old, SIZE) + at
    found, given = tl.load(live, inside, 0), tl.load(news, inside, 0)
    if mode == RESOLVE:
        op = tl.load(entry + OP)
        new = tl.where(op == ADD, found + given, tl.where(op == XOR, found ^ given, given))
        lane = (tl.load(entry + LEFT) + column) * LANES
        own_keys = _at(keys, tl.uint32) + (lane & (FOLD - 1))
        terms = _keyed(new, own_keys, LANES) - _keyed(found, own_keys, LANES)
        tl.atomic_add(total, tl.sum(terms * _row_key(tl.load(entry + TOP) + row, lane), 0).to(tl.int64), sem="relaxed")
        tl.debug_barrier()  # another thread may hold the same element, and must have read it before it is replaced
        tl.store(news, new, inside)
        tl.store(olds, found, inside)
    elif mode == VERIFY:
        _count(faults + 1, found != given)
    else:
        old = tl.load(olds, inside, 0)
        tl.debug_barrier()
        if mode == EXCHANGE:
            tl.store(live, given, inside & (found == old))
            _count(faults, found != old)
        else:
            tl.store(live, old, inside & ((found == given) | (mode != TAKE_BACK)))


@triton.jit
def _count(counter, flags):
    count = tl.sum(flags.to(tl.int32), 0)
    if count > 0:
        tl.atomic_add(counter, count.to(tl.int64), sem="relaxed")


@triton.jit(do_not_specialize=["table", "owners", "sums", "faults", "keys", "flat", "to_old", "mode"])
def patch(
    table: tl.int64,
    owners: tl.int64,
    sums: tl.int64,
    faults: tl.int64,
    keys: tl.int64,
    flat: tl.int64,
    to_old: tl.int64,
    mode: tl.int32,
):
    """Each change has an index in its span, a new value and, `to_old` bytes further on, an old value.

    RESOLVE reads the old values, makes the new ones absolute, and adds to `sums` what they will change in the digests.
    EXCHANGE writes the new values where it finds the old ones, and counts the other elements in `faults[0]`.
    VERIFY counts the elements that do not hold their new values in `faults[1]`.
    TAKE_BACK writes the old values where it finds the new ones, and RESTORE writes them everywhere.
    """
    span = tl.load(_at(owners, tl.int32) + tl.program_id(0))
    entry = _at(table, tl.int64) + span * ENTRY
    total, counters, start = _at(sums, tl.int64) + span, _at(faults, tl.int64), flat.to(tl.int64)
    width = tl.load(entry + WIDTH)
    for power in tl.static_range(4):
        if width == (1 << power):
            _patch(entry, total, counters, keys, start, to_old, mode, 1 << power)
