"""Spans in batches, with the table that `walk` follows, and the windows of device memory that they pass through."""

import importlib
from functools import cache, partial
from types import ModuleType

import numpy as np
import torch

from refit.pipeline.geometry.tensors import (
    ADDRESS,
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
from refit.pipeline.memory.bits import cut, runs, starts
from refit.pipeline.memory.digest import LANE_KEYS
from refit.pipeline.memory.fused.formats import (
    BLOCK,
    COUNT,
    ENTRY,
    FIRST,
    FLAT,
    FORMS,
    GROUP,
    LEFT,
    LIVE,
    SCATTER_COLUMNS,
    SCATTER_ROWS,
)
from refit.pipeline.memory.streams import PATIENCE_S, Lane
from refit.pipeline.runtime.threads import Turns

# Neither Triton's interpreter nor its first compilation is safe from two threads.
_LAUNCHING = Turns(PATIENCE_S, "Triton")


@cache
def kernels() -> ModuleType:
    """Raises `ImportError` without Triton."""
    return importlib.import_module("refit.pipeline.memory.fused.kernels")


class Window:
    """Make and use it inside `lane.run`. Only that lane touches it, which is what torch's allocator assumes.

    `send`, `launch` and `fetch` only queue work. Until `lane.wait()`, the mirror must be neither read nor written.
    """

    def __init__(self, lane: Lane, nbytes: int) -> None:
        self.lane, self.keys = lane, _LAUNCHING.take(partial(_keys, lane.device)).data_ptr()
        self._memory = allocate(nbytes, lane.device)
        self.address = self._memory.data_ptr()
        self.mirror_first(nbytes)

    def mirror_first(self, nbytes: int) -> None:
        """Replace the mirror by one of the first `nbytes`."""
        with torch.inference_mode(False):
            self._mirror = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=self._memory.is_cuda)
        self.mirror: np.ndarray = self._mirror.numpy()

    def send(self, start: int, stop: int) -> None:
        self._memory[start:stop].copy_(self._mirror[start:stop], non_blocking=True)

    def fetch(self, start: int, stop: int) -> None:
        self._mirror[start:stop].copy_(self._memory[start:stop], non_blocking=True)

    def launch(self, name: str, programs: int, *arguments: int, **constants: int) -> None:
        _LAUNCHING.take(partial(_launch, name, programs, arguments, constants))


def _launch(name: str, programs: int, arguments: tuple[int, ...], constants: dict[str, int]) -> None:
    with np.errstate(all="ignore"):  # the interpreter computes with numpy, which would warn of the wrapping we intend
        getattr(kernels(), name)[(programs,)](*arguments, **constants, enable_fp_fusion=False)


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # other threads write to it, whatever mode this one is in
        return torch.empty(nbytes, dtype=torch.uint8, device=device)


def rounded(nbytes: int) -> int:
    """Each part of a window starts on 16 bytes, the widest load."""
    return -(-nbytes // 16) * 16


@cache
def _keys(device: torch.device) -> torch.Tensor:
    """Called by one thread at a time: kernels hold only the address, and a racing thread's copy would be freed."""
    return torch.from_numpy(LANE_KEYS.view(np.int32)).to(device, copy=True)  # a blocking copy, so any lane may read it


SPARSE = 8  # a comparison has room for the records of one element in so many

STORED = np.array([form.stored.itemsize for form in FORMS])  # bytes in an element, by form
PUBLISHED = np.array([form.published.itemsize for form in FORMS])
_RECORD = 2 + 2 * np.maximum(PUBLISHED, 2)  # bytes in the record of a change
_PER_BLOCK, _PER_SPAN, _PER_BATCH = 12, 8 * ENTRY + 48, 96  # bytes of tables, results and padding
_LARGEST = 1 << 30  # of a span in elements and of a window in bytes, so that kernels can count in 32 bits


def entries(spans: np.ndarray) -> np.ndarray:
    """A table with the columns that say where each span lies."""
    table = np.zeros((len(spans), ENTRY), np.int64)
    table[:, LIVE : LEFT + 1] = spans[:, [ADDRESS, ROW_STEP, COL_STEP, COLS, ROW, COL]]
    if spans.shape[1] > RUN:
        offsets = spans[:, [ROW_OFFSETS, COL_OFFSETS]] + 8 * spans[:, [ROW, COL]]
        table[:, [SCATTER_ROWS, SCATTER_COLUMNS]] = offsets * (spans[:, [RUN]] > 0)
    return table


class Batch:
    """Spans that go through one window. Each is a part of the span `origins[n]` among those that were given.

    The window holds, in order: the spans' flat elements (if `staged`), the table, the span of each block, the
    digests and the records' cursor, which are sent as zeros; then, for a comparison, each block's mark and the records.
    With `flat`, which gives each span's address in a flat array on the device, no elements are staged.
    """

    def __init__(
        self,
        spans: np.ndarray,
        origins: np.ndarray,
        forms: np.ndarray,
        staged: bool,
        compared: bool,
        flat: np.ndarray | None,
    ) -> None:
        self.spans, self.origins, self.staged, self.widths = spans, origins, staged, PUBLISHED[forms]
        sizes, table = spans[:, ROWS] * spans[:, COLS], entries(spans)
        padded = -(-sizes * self.widths // 16) * 16 * staged
        self.places = starts(padded)  # of the staged elements
        table[:, COUNT], table[:, FLAT] = sizes, self.places if flat is None else flat
        self.blocks, self.first_blocks = -(-sizes // BLOCK), np.empty(len(spans), np.int64)
        self.launches: list[tuple[int, int, int, int]] = []  # form, elements in a group, first block, blocks
        variants, owners, first = 2 * forms + aligned(spans, forms, table[:, FLAT]), [], 0
        for variant in np.unique(variants).tolist():
            own = np.flatnonzero(variants == variant)
            table[own, FIRST] = starts(self.blocks[own])
            self.first_blocks[own] = first + table[own, FIRST]
            owners.append(np.repeat(own.astype(np.int32), self.blocks[own]))
            self.launches.append((variant // 2, GROUP if variant % 2 else 1, first, len(owners[-1])))
            first += len(owners[-1])
        self.table = int(padded.sum())
        self.owners = self.table + table.nbytes
        self.sums = self.owners + rounded(4 * first)
        self.cursor = self.sums + 8 * len(spans)
        self.marks = self.cursor + 8
        self.records = self.marks + 8 * first * compared
        self.nbytes = self.records + rounded(int(sizes @ _RECORD[forms]) // SPARSE) * compared
        self.header = np.zeros(self.marks - self.table, np.uint8)
        self.header[: table.nbytes] = table.reshape(-1).view(np.uint8)
        self.header[table.nbytes :][: 4 * first] = np.concatenate(owners).view(np.uint8)
        # How much of the records to fetch before their number is known. Each comparison leaves its guess for the next.
        self.expected_bytes = rounded((self.nbytes - self.records) // 8)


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
    spans: np.ndarray,
    forms: np.ndarray,
    window_bytes: int,
    staged: bool = False,
    compared: bool = False,
    flat: np.ndarray | None = None,
) -> list[Batch]:
    """The spans in their order, cut where needed, in batches that each fit a window of `window_bytes`."""
    room = min(window_bytes, _LARGEST) - _PER_BATCH
    rates = PUBLISHED[forms] * staged + _RECORD[forms] / SPARSE * compared + _PER_BLOCK / BLOCK  # bytes an element
    most = np.clip((room - _PER_SPAN) / 4 / rates, GROUP, _LARGEST).astype(np.int64) // GROUP * GROUP
    parts, origins = cut(spans, most)
    forms = forms[origins]
    if flat is not None:
        flat = flat[origins] + (parts[:, OFFSET] - spans[origins, OFFSET]) * PUBLISHED[forms]
    costs = np.ceil(parts[:, ROWS] * parts[:, COLS] * rates[origins]) + _PER_SPAN
    return [
        Batch(parts[own], origins[own], forms[own], staged, compared, None if flat is None else flat[own])
        for own in runs(costs, room)
    ]
