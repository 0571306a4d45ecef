"""Spans in batches, with the table that `walk` follows, and the arenas of device memory that they pass through."""

import importlib
from functools import cache, cached_property, partial
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
import torch

from refit.pipeline.geometry.tensors import (
    ADDRESS,
    CHUNK,
    COL,
    COL_OFFSETS,
    COL_STEP,
    COLS,
    OFFSET,
    ROW,
    ROW_OFFSETS,
    ROW_STEP,
    ROWS,
    RUN,
)
from refit.pipeline.memory.bits import cut, runs, scratch, starts
from refit.pipeline.memory.digest import LANE_KEYS
from refit.pipeline.memory.fused import formats
from refit.pipeline.memory.fused.formats import BLOCK, ENTRY, FORMS, GROUP
from refit.pipeline.memory.streams import PATIENCE_S, Lane
from refit.pipeline.runtime.threads import Turns

# Neither Triton's interpreter nor its first compilation is safe from two threads.
_LAUNCHING = Turns(PATIENCE_S, "Triton")
STORED = np.array([form.stored.itemsize for form in FORMS])  # bytes in an element, by form
PUBLISHED = np.array([form.published.itemsize for form in FORMS])
# By form, the room that `gather` takes for a change: its new bits, their difference and a gap, rounded up to 8 bytes.
CHANGE_BYTES = (PUBLISHED + 5) // 4 * 8
_PER_BLOCK, _PER_SPAN, _PER_BATCH = 4, 8 * ENTRY + 48, 96  # bytes of tables, results and padding
_MASK, _GAP = BLOCK // 8, 64  # bytes of a block's mask; and the most that may lie between two spans of one copy
_ROOM_FOR_ONE_IN = 8  # if a larger share of a batch has changed, its last chunks are compared on the host
_LARGEST = 1 << 30  # of a span in elements and of an arena in bytes, so that kernels can count in 32 bits


@cache
def kernels() -> ModuleType:
    """Raises `ImportError` without Triton."""
    return importlib.import_module("refit.pipeline.memory.fused.kernels")


class Arena:
    """Device memory to work in. Make and use it inside `lane.run`: torch's allocator assumes one stream.

    Copies and launches are only queued. Until `wait`, the host's side of a copy must be neither read nor written.
    """

    def __init__(self, lane: Lane, nbytes: int) -> None:
        self.lane, self.keys = lane, _LAUNCHING.take(partial(_keys, lane.device)).data_ptr()
        self._memory = allocate(nbytes, lane.device)
        self.address, self.nbytes = self._memory.data_ptr(), nbytes
        self.in_use: list[np.ndarray] = []  # the host's side of the queued copies

    def buffer(self, nbytes: int) -> np.ndarray:
        """Host memory that the device reads and writes by itself, with no help from a CPU."""
        return scratch(nbytes, 1, pinned=self._memory.is_cuda)

    @cached_property
    def mirror(self) -> np.ndarray:
        """A buffer of the arena's size, which the slabs that share the arena fill in turn."""
        return self.buffer(self.nbytes)

    def send(self, source: np.ndarray, start: int) -> None:
        self.in_use.append(source)
        self._memory[start : start + len(source)].copy_(torch.from_numpy(source), non_blocking=True)

    def fetch(self, target: np.ndarray, start: int) -> None:
        self.in_use.append(target)
        torch.from_numpy(target).copy_(self._memory[start : start + len(target)], non_blocking=True)

    def wait(self) -> None:
        self.lane.wait()
        self.in_use.clear()

    def read(self, start: int, stop: int) -> np.ndarray:
        """These bytes in a new buffer, once all that is queued has run."""
        self.fetch(found := self.buffer(stop - start), start)
        self.wait()
        return found

    def accumulate(self, start: int, stop: int) -> None:
        """Replace some int64 by their running sums."""
        self._memory[start:stop].view(torch.int64).cumsum_(0)

    def launch(self, name: str, programs: int, *arguments: int, **constants: int) -> None:
        _LAUNCHING.take(partial(_launch, name, programs, arguments, constants))


def _launch(name: str, programs: int, arguments: tuple[int, ...], constants: dict[str, int]) -> None:
    with np.errstate(all="ignore"):  # the interpreter computes with numpy, which would warn of the wrapping we intend
        getattr(kernels(), name)[(programs,)](*arguments, **constants, enable_fp_fusion=False)


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # other threads write to it, whatever mode this one is in
        return torch.empty(nbytes, dtype=torch.uint8, device=device)


def rounded(nbytes: Any) -> Any:
    """Each part of an arena starts on 16 bytes, the widest load."""
    return -(-nbytes // 16) * 16


@cache
def _keys(device: torch.device) -> torch.Tensor:
    """Called by one thread at a time: kernels hold only the address, and a racing thread's copy would be freed."""
    return torch.from_numpy(LANE_KEYS.view(np.int32)).to(device, copy=True)  # a blocking copy, so any lane may read it


def entries(spans: np.ndarray) -> np.ndarray:
    """A table with the columns that say where each span lies."""
    table = np.zeros((len(spans), ENTRY), np.int64)
    table[:, formats.LIVE : formats.LEFT + 1] = spans[:, [ADDRESS, ROW_STEP, COL_STEP, COLS, ROW, COL]]
    table[:, formats.POSITION] = spans[:, OFFSET]
    if spans.shape[1] > RUN:
        offsets = spans[:, [ROW_OFFSETS, COL_OFFSETS]] + 8 * spans[:, [ROW, COL]]
        table[:, [formats.SCATTER_ROWS, formats.SCATTER_COLUMNS]] = offsets * (spans[:, [RUN]] > 0)
    return table


class Batch:
    """Spans that go through one arena. Each is a part of the span `origins[n]` among those that were given.

    The arena holds, in order: the spans' flat elements (if `staged`), the table, the span of each block, the digests,
    and a zero that starts a running sum. A comparison adds that sum, which says where each block's changes end; then
    the changes, and each block's mask. It has room for a change to one element in `_ROOM_FOR_ONE_IN`.

    For a comparison, `flat` gives the address of each span's elements in the base: on the host if `staged`.
    """

    def __init__(
        self, spans: np.ndarray, origins: np.ndarray, forms: np.ndarray, staged: bool, flat: np.ndarray | None
    ) -> None:
        self.spans, self.origins, self.staged, self.widths = spans, origins, staged, PUBLISHED[forms]
        sizes, table, compared = spans[:, ROWS] * spans[:, COLS], entries(spans), flat is not None
        self.copies: list[list[int]] = []  # that stage the base: an address, and a start and a stop in the arena
        if flat is None:
            padded = rounded(sizes * self.widths) * staged
            self.places, self.table = starts(padded), int(padded.sum())  # `places` are those of the staged elements
        elif staged:
            self.places, self.copies = _copies(flat, sizes * self.widths)
            self.table = rounded(self.copies[-1][-1])
        else:
            self.places, self.table = flat, 0
        blocks = -(-sizes // BLOCK)
        before = np.concatenate([[0], np.cumsum(blocks)])  # the blocks before each span, and in all
        self.chunks, bounds = chunks_in(spans)
        self.first_blocks = before[bounds]  # the same for each chunk
        table[:, [formats.COUNT, formats.FLAT, formats.MARK]] = np.column_stack([sizes, self.places, before[:-1]])
        by_chunk = list(pairwise(self.first_blocks))
        table[:, [formats.CHUNK_START, formats.CHUNK_STOP]] = np.repeat(by_chunk, np.diff(bounds), 0)
        self.launches: list[tuple[int, int, int, int]] = []  # form, elements in a group, first block, blocks
        variants, owners, total = 2 * forms + aligned(spans, forms, self.places), [], 0
        for variant in np.unique(variants).tolist():
            alike = np.flatnonzero(variants == variant)
            table[alike, formats.FIRST] = starts(blocks[alike])
            owners.append(np.repeat(alike.astype(np.int32), blocks[alike]))
            self.launches.append((variant // 2, GROUP if variant % 2 else 1, total, len(owners[-1])))
            total += len(owners[-1])
        self.owners = self.table + table.nbytes
        self.sums = self.owners + rounded(4 * total)
        self.ends = self.sums + 8 * len(spans) + 8
        self.changes = self.ends + 8 * total * compared
        self.masks = rounded(self.changes + int(sizes @ CHANGE_BYTES[forms]) // _ROOM_FOR_ONE_IN * compared)
        self.nbytes = self.masks + _MASK * total * compared
        self.header = np.zeros(self.ends - self.table, np.uint8)
        self.header[: table.nbytes] = table.reshape(-1).view(np.uint8)
        self.header[table.nbytes :][: 4 * total] = np.concatenate(owners).view(np.uint8)
        # How much of the changes to fetch before their number is known. Each comparison leaves its guess for the next.
        self.expected_bytes = (self.masks - self.changes) // 8


def chunks_in(spans: np.ndarray) -> tuple[list[int], list[int]]:
    """The chunks of some spans; and where each one's spans start, and the end."""
    bounds = np.flatnonzero(np.diff(spans[:, CHUNK], prepend=-1, append=-1)) if len(spans) else np.zeros(1, np.int64)
    return spans[bounds[:-1], CHUNK].tolist(), bounds.tolist()


def _copies(addresses: np.ndarray, nbytes: np.ndarray) -> tuple[np.ndarray, list[list[int]]]:
    """Places in an arena for ranges of host memory, and the copies that fill them.

    Ranges that follow one another, as a base's chunks do, share a copy. Each keeps its alignment.
    """
    stops = addresses + nbytes
    gaps = addresses[1:] - stops[:-1]
    begins = np.concatenate([[True], (gaps < 0) | (gaps >= _GAP)])
    sources = addresses[begins]
    lengths = stops[np.roll(begins, -1)] - sources
    targets = starts(rounded(sources % 16 + lengths)) + sources % 16
    places = addresses + (targets - sources)[np.cumsum(begins) - 1]
    return places, np.column_stack([sources, targets, targets + lengths]).tolist()


def aligned(spans: np.ndarray, forms: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """Flags the spans that can be read a group at a time: groups then start on the bounds that the kernel assumes."""
    stored = STORED[forms]
    bound = np.minimum(stored * GROUP, 16)
    adjacent = spans[:, COL_STEP] == stored
    if spans.shape[1] > RUN:
        adjacent |= spans[:, RUN] >= GROUP
    return (
        adjacent
        & (spans[:, COL] % GROUP == 0)
        & (spans[:, COLS] % GROUP == 0)
        & (spans[:, ADDRESS] % bound == 0)
        & ((spans[:, ROW_STEP] % bound == 0) | (spans[:, ROWS] == 1))
        & (flat % np.minimum(PUBLISHED[forms] * GROUP, 16) == 0)
    )


def batches(
    spans: np.ndarray, forms: np.ndarray, arena_bytes: int, staged: bool = False, flat: np.ndarray | None = None
) -> list[Batch]:
    """The spans in their order, cut where needed, in batches that each fit an arena of `arena_bytes`."""
    room, compared = min(arena_bytes, _LARGEST) - _PER_BATCH, flat is not None
    per_block = _PER_BLOCK + (8 + _MASK) * compared
    per_span = _PER_SPAN + (per_block + _GAP) * compared  # its last block may be nearly empty
    # Bytes for each element.
    rates = PUBLISHED[forms] * staged + CHANGE_BYTES[forms] / _ROOM_FOR_ONE_IN * compared + per_block / BLOCK
    most = np.clip((room - per_span) / 4 / rates, GROUP, _LARGEST).astype(np.int64) // GROUP * GROUP
    parts, origins = cut(spans, most)
    forms = forms[origins]
    if flat is not None:
        flat = flat[origins] + (parts[:, OFFSET] - spans[origins, OFFSET]) * PUBLISHED[forms]
    costs = np.ceil(parts[:, ROWS] * parts[:, COLS] * rates[origins]) + per_span
    return [
        Batch(parts[run], origins[run], forms[run], staged, None if flat is None else flat[run])
        for run in runs(costs, room)
    ]
