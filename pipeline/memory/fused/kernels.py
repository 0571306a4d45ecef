"""The Triton kernels. `walk` visits every element of some spans, `gather` makes byte planes of those that it found to
have changed, and `patch` visits the elements that such planes list.

Each program finds its span in `owners`, and the span's row in `table`. All pointers arrive as plain addresses, and no
argument's value is specialised on, so a kernel that has run once is never compiled again inside a pause.
"""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from refit.pipeline.memory import chunk, digest, host
from refit.pipeline.memory.fused import formats

INTERPRETED = not isinstance(tl.sum, triton.runtime.JITFunction)  # TRITON_INTERPRET=1 was set when Triton was imported

# A kernel may read only those globals that are marked as constants.
BLOCK, STRETCH, ENTRY, FOLD = map(tl.constexpr, (formats.BLOCK, chunk.STRETCH, formats.ENTRY, digest.FOLD))
READ, WRITE, COMPARE = map(tl.constexpr, (host.READ, host.WRITE, host.COMPARE))
RESOLVE, EXCHANGE, VERIFY = map(tl.constexpr, (formats.RESOLVE, formats.EXCHANGE, formats.VERIFY))
TAKE_BACK, ADD, XOR = map(tl.constexpr, (formats.TAKE_BACK, int(chunk.Op.ADD), int(chunk.Op.XOR)))
LIVE, DOWN, ACROSS, COLUMNS = map(tl.constexpr, (formats.LIVE, formats.DOWN, formats.ACROSS, formats.COLUMNS))
TOP, LEFT, COUNT, FIRST = map(tl.constexpr, (formats.TOP, formats.LEFT, formats.COUNT, formats.FIRST))
FLAT, POSITION, WIDTH, OP = map(tl.constexpr, (formats.FLAT, formats.POSITION, formats.WIDTH, formats.OP))
SCATTER_ROWS, SCATTER_COLUMNS = map(tl.constexpr, (formats.SCATTER_ROWS, formats.SCATTER_COLUMNS))
MARK, CHUNK_START, CHUNK_STOP = map(tl.constexpr, (formats.MARK, formats.CHUNK_START, formats.CHUNK_STOP))
PLANES, PRESENT, HEIGHT, PITCH = map(tl.constexpr, (formats.PLANES, formats.PRESENT, formats.HEIGHT, formats.PITCH))
BITS, FLOAT32, BFLOAT16 = map(tl.constexpr, (formats.BITS, formats.FLOAT32, formats.BFLOAT16))


@triton.jit
def _at(address, KIND: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(KIND))


@triton.jit
def _elements(address, SIZE: tl.constexpr):
    """A pointer to unsigned integers of SIZE bytes."""
    return _at(address, tl.core.get_int_dtype(8 * SIZE, False))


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
def _change_bytes(SIZE: tl.constexpr):
    """As in `table.CHANGE_BYTES`."""
    return (SIZE + 5) // 4 * 8


@triton.jit
def _mark(differs, mask, length, SIZE: tl.constexpr):
    """Store a bit for each element of a block, and the bytes that those which differ will take."""
    flags = tl.reshape(differs.to(tl.int32), (BLOCK // 8, 8))
    tl.store(mask + tl.arange(0, BLOCK // 8), tl.sum(flags << tl.arange(0, 8)[None, :], 1).to(tl.uint8))
    tl.store(length, tl.sum(tl.sum(flags, 1), 0).to(tl.int64) * _change_bytes(SIZE))


@triton.jit(do_not_specialize=["table", "owners", "flat", "masks", "ends", "nan", "sums", "keys"])
def walk(
    table: tl.int64,
    owners: tl.int64,
    flat: tl.int64,
    masks: tl.int64,
    ends: tl.int64,
    nan: tl.int64,
    sums: tl.int64,
    keys: tl.int64,
    MODE: tl.constexpr,
    STORED: tl.constexpr,
    SIZE: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    GROUP: tl.constexpr,
):
    """WRITE copies `flat` to the spans. Every other mode reads and casts them, and adds their digests to `sums`.

    READ also copies them to `flat`. COMPARE marks in `masks` where they differ from it, and leaves in `ends` the
    bytes of each block's changes. An element has STORED bytes in the span, and SIZE bytes once cast. A group of
    elements lies in one row and in one fold of the digest.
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
        lane_keys = _groups(keys.to(tl.int64) + (lane & (FOLD - 1)) * 4, 4, GROUP)
        if LANES > 1:
            lane_keys += tl.arange(0, GROUP)[None, :] * (LANES - 1)
        terms = tl.sum(_keyed(bits, lane_keys, LANES), 1) * _row_key(tl.load(entry + TOP) + row, lane)
        tl.atomic_add(_at(sums, tl.int64) + span, tl.sum(terms, 0).to(tl.int64), sem="relaxed")
        if MODE == READ:
            tl.store(beside, bits, inside)
        if MODE == COMPARE:
            mark = tl.load(entry + MARK) + block
            _mark(bits != old, _at(masks, tl.uint8) + mark * (BLOCK // 8), _at(ends, tl.int64) + mark, SIZE)


@triton.jit
def _ones(word):
    """How many bits of each uint32 are set."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _past_last(masks, mark, words):
    """For some words of a block's mask: one past the highest bit that is set, from the block's start; or 0 for none."""
    word = tl.load(_at(masks, tl.uint32) + mark * (BLOCK // 32) + words, words >= 0, 0)
    for power in tl.static_range(5):
        word |= word >> (1 << power)
    return tl.where(word != 0, words * 32 + _ones(word), 0)


@triton.jit
def _larger(one, other):
    return tl.maximum(one, other)


@triton.jit
def _gap_starts(entry, masks, ends, mark, chunk_start):
    """For each word of a block's mask: the position after the chunk's last change before that word, or 0 for none."""
    words, start = tl.arange(0, BLOCK // 32), tl.load(ends + mark - 1)
    within = tl.associative_scan(_past_last(masks, mark, words - 1), 0, _larger)
    here = tl.load(entry + POSITION) + (mark - tl.load(entry + MARK)) * BLOCK
    before = tl.full((), 0, tl.int64)
    if start > chunk_start:  # go back to the last block that has a change, and to its span
        while tl.load(ends + mark - 1) == start:
            mark -= 1
        while tl.load(entry + MARK) > mark:
            entry -= ENTRY
        before = tl.load(entry + POSITION) + (mark - tl.load(entry + MARK)) * BLOCK
        before += tl.max(_past_last(masks, mark, words), 0)
    return tl.where(within > 0, here + within, before).to(tl.uint32)


@triton.jit
def _split(word, plane, count, wanted, SIZE: tl.constexpr):
    """Store each of a word's SIZE bytes in a plane of its own. Planes have `count` bytes."""
    for byte in tl.static_range(SIZE):
        tl.store(plane + byte * count, (word >> (8 * byte)).to(tl.uint8), wanted)


@triton.jit(do_not_specialize=["table", "owners", "flat", "masks", "ends", "nan", "changes", "room"])
def gather(
    table: tl.int64,
    owners: tl.int64,
    flat: tl.int64,
    masks: tl.int64,
    ends: tl.int64,
    nan: tl.int64,
    changes: tl.int64,
    room: tl.int64,
    STORED: tl.constexpr,
    SIZE: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
):
    """List the elements that `walk` has marked, for each chunk whose changes end within `room` bytes.

    A chunk gets their new bits, and then the `Planes` of their differences and gaps. By now `ends` has been summed up,
    so it says where each block's changes end. The entry before the first is zero.
    """
    span = tl.load(_at(owners, tl.int32) + tl.program_id(0))
    entry, totals = _at(table, tl.int64) + span * ENTRY, _at(ends, tl.int64)
    block = tl.program_id(0) - tl.load(entry + FIRST).to(tl.int32)
    mark = tl.load(entry + MARK) + block
    chunk_start = tl.load(totals + tl.load(entry + CHUNK_START) - 1)
    chunk_stop = tl.load(totals + tl.load(entry + CHUNK_STOP) - 1)
    start = tl.load(totals + mark - 1)
    if (start < tl.load(totals + mark)) & (chunk_stop <= room):
        words, count = tl.arange(0, BLOCK // 32), (chunk_stop - chunk_start).to(tl.int32) // _change_bytes(SIZE)
        left = tl.load(_at(masks, tl.uint32) + mark * (BLOCK // 32) + words)
        counts, gap_start = _ones(left), _gap_starts(entry, masks, totals, mark, chunk_start)
        at = (start - chunk_start).to(tl.int32) // _change_bytes(SIZE) + tl.cumsum(counts, 0) - counts
        columns, position = tl.load(entry + COLUMNS).to(tl.uint32), tl.load(entry + POSITION).to(tl.uint32)
        news = changes.to(tl.int64) + chunk_start
        planes = _at(news + SIZE * count, tl.uint8)
        while tl.max(counts, 0) > 0:  # each turn takes the lowest bit that is left in each word
            wanted, rest = counts > 0, left & (left - 1)
            index = (block * BLOCK + words * 32 + _ones((left ^ rest) - 1)).to(tl.uint32)
            row, column = (index // columns).to(tl.int64), (index % columns).to(tl.int64)
            new = tl.load(_elements(_addresses(entry, row, column, wanted), STORED), wanted, 0)
            old = tl.load(_elements(flat.to(tl.int64) + tl.load(entry + FLAT), SIZE) + index.to(tl.int64), wanted, 0)
            if SOURCE != BITS:
                new = _cast(new, nan, SOURCE, TARGET)
            tl.store(_elements(news, SIZE) + at, new, wanted)
            step = (new - old).to(tl.uint64)
            _split((step << 1) ^ (0 - (step >> (8 * SIZE - 1))), planes + at, count, wanted, SIZE)
            _split(position + index - gap_start, planes + SIZE * count + at, count, wanted, 4)
            left, counts, at, gap_start = rest, counts - 1, at + 1, position + index + 1


@triton.jit
def _joined(plane, present, count, wanted, SIZE: tl.constexpr):
    """Undo `_split`, for planes of which only those are there whose bits are set in `present`. Also gives the next."""
    word = tl.full((STRETCH,), 0, tl.uint64)
    for byte in tl.static_range(SIZE):
        there = (present >> byte) & 1
        word |= tl.load(plane, wanted & (there != 0), 0).to(tl.uint64) << (8 * byte)
        plane += there * count
    return word, plane


@triton.jit
def _combined(old, given, op):
    return tl.where(op == ADD, old + given, tl.where(op == XOR, old ^ given, given))


@triton.jit
def _patch(entry, row, column, inside, plane, old_at, total, faults, keys, mode, SIZE: tl.constexpr):
    LANES: tl.constexpr = (SIZE + 1) // 2
    live, olds = _elements(_addresses(entry, row, column, inside), SIZE), _elements(old_at, SIZE)
    found, op = tl.load(live, inside, 0), tl.load(entry + OP)
    word, _ = _joined(plane, tl.load(entry + PRESENT) >> 4, tl.load(entry + COUNT), inside, SIZE)
    sign = tl.where(op == ADD, 0 - (word & 1), word << (8 * SIZE - 1))
    given = tl.where(op == XOR, word, (word >> 1) ^ sign).to(found.dtype)
    if mode == RESOLVE:
        lane = (tl.load(entry + LEFT) + column) * LANES
        lane_keys = _at(keys, tl.uint32) + (lane & (FOLD - 1))
        terms = _keyed(_combined(found, given, op), lane_keys, LANES) - _keyed(found, lane_keys, LANES)
        tl.atomic_add(total, tl.sum(terms * _row_key(tl.load(entry + TOP) + row, lane), 0).to(tl.int64), sem="relaxed")
        tl.store(olds, found, inside)
    else:
        old = tl.load(olds, inside, 0)
        new = _combined(old, given, op)
        tl.debug_barrier()  # another thread may hold the same element, and must have read it before it is replaced
        if mode == EXCHANGE:
            tl.store(live, new, inside & (found == old))
            _count(faults, found != old)
        elif mode == VERIFY:
            _count(faults + 1, found != new)
        else:
            tl.store(live, old, inside & ((found == new) | (mode != TAKE_BACK)))


@triton.jit
def _count(counter, flags):
    count = tl.sum(flags.to(tl.int32), 0)
    if count > 0:
        tl.atomic_add(counter, count.to(tl.int64), sem="relaxed")


@triton.jit(do_not_specialize=["table", "owners", "sums", "faults", "keys", "flat", "mode"])
def patch(
    table: tl.int64, owners: tl.int64, sums: tl.int64, faults: tl.int64, keys: tl.int64, flat: tl.int64, mode: tl.int32
):
    """A program takes a stretch of a delta's changes, and visits those that fall in its span. Each has an old value.

    In `owners`, each program's span is followed by the milestone from which it adds up its gaps.
    RESOLVE reads the old values, and adds to `sums` what the changes will add to the digests. Every other mode takes
    the new value from the delta's and that old one, and never from what memory then holds.
    EXCHANGE writes the new values where it finds the old ones, and counts the other elements in `faults[0]`.
    VERIFY counts the elements that do not hold their new values in `faults[1]`.
    TAKE_BACK writes the old values where it finds the new ones, and RESTORE writes them everywhere.
    """
    span = tl.load(_at(owners, tl.int32) + 2 * tl.program_id(0))
    milestone = tl.load(_at(owners, tl.uint32) + 2 * tl.program_id(0) + 1)
    entry = _at(table, tl.int64) + span * ENTRY
    at = (tl.program_id(0) - tl.load(entry + FIRST).to(tl.int32)) * STRETCH + tl.arange(0, STRETCH)
    count, width, pitch = tl.load(entry + COUNT), tl.load(entry + WIDTH), tl.load(entry + PITCH).to(tl.uint32)
    planes = _at(flat.to(tl.int64) + tl.load(entry + PLANES), tl.uint8) + at
    gaps, planes = _joined(planes, tl.load(entry + PRESENT), count, at < count, 4)
    # Before the span this wraps around, and so lies past its last element.
    index = milestone + tl.cumsum(gaps.to(tl.uint32) + 1, 0) - 1 - tl.load(entry + POSITION).to(tl.uint32)
    row, column = (index // pitch).to(tl.int64), (index % pitch).to(tl.int64)
    inside = (at < count) & (row < tl.load(entry + HEIGHT)) & (column < tl.load(entry + COLUMNS))
    old_at = flat.to(tl.int64) + tl.load(entry + FLAT) + at * width
    total, counters = _at(sums, tl.int64) + span, _at(faults, tl.int64)
    for power in tl.static_range(4):
        if width == (1 << power):
            _patch(entry, row, column, inside, planes, old_at, total, counters, keys, mode, 1 << power)
