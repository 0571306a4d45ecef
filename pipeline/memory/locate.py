"""From positions in a trainer's chunk to addresses in this rank's memory, and the effect of a patch on digests."""

from dataclasses import dataclass

import numpy as np

from refit.pipeline.geometry.tiles import ADDRESS, COL, COL_STEP, COLS, OFFSET, ROW, ROW_STEP, ROWS, STRIDE
from refit.pipeline.jit import inlined, kernel
from refit.pipeline.memory.digest import FOLD, LANE_KEYS, row_key


@dataclass(frozen=True, eq=False)
class Located:
    """The positions that fall in some spans, span by span. No address can lie outside those spans."""

    addresses: np.ndarray
    picks: np.ndarray  # each one's place among the positions
    bounds: np.ndarray  # where each span's start, and the end
    row_keys: np.ndarray
    lanes: np.ndarray  # the element's first lane, within its fold

    def digest_changes(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """What replacing `old` by `new` adds to each span's digest."""
        return _digest_changes(self.bounds, self.row_keys, self.lanes, old, new, LANE_KEYS)


def locate(spans: np.ndarray, positions: np.ndarray, width: int) -> Located:
    """`positions` ascend."""
    return Located(*_locate(spans, positions, max(width // 2, 1)))


@inlined
def _first_from(positions: np.ndarray, position: int) -> int:
    low, high = 0, len(positions)
    while low < high:
        middle = (low + high) // 2
        if positions[middle] < position:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _locate(spans: np.ndarray, positions: np.ndarray, per_element: int) -> tuple[np.ndarray, ...]:
    ranges = np.empty((len(spans), 2), np.int64)
    most = 0
    for number, span in enumerate(spans):
        low = _first_from(positions, span[OFFSET])
        high = _first_from(positions, span[OFFSET] + (span[ROWS] - 1) * span[STRIDE] + span[COLS])
        ranges[number, 0], ranges[number, 1] = low, high
        most += max(high - low, 0)
    addresses, picks = np.empty(most, np.int64), np.empty(most, np.uint32)
    row_keys, lanes = np.empty(most, np.uint64), np.empty(most, np.uint16)
    bounds = np.zeros(len(spans) + 1, np.int64)
    count = 0
    for number, span in enumerate(spans):
        offset, stride, rows, cols = span[OFFSET], span[STRIDE], span[ROWS], span[COLS]
        address, row_step, col_step, top, left = span[ADDRESS], span[ROW_STEP], span[COL_STEP], span[ROW], span[COL]
        for pick in range(ranges[number, 0], ranges[number, 1]):
            distance = np.uint32(positions[pick] - offset)
            row = np.int64(np.uint32(distance // np.uint32(stride)))
            col = np.int64(distance) - row * stride
            if col < cols and row < rows:
                lane = np.uint64((left + col) * per_element)
                addresses[count], picks[count] = address + row * row_step + col * col_step, pick
                row_keys[count], lanes[count] = row_key(top + row, lane // np.uint64(FOLD)), lane % np.uint64(FOLD)
                count += 1
        bounds[number + 1] = count
    if count < most:  # only the addresses are kept for long
        addresses = addresses[:count].copy()
    return addresses, picks[:count], bounds, row_keys, lanes


@kernel
def _digest_changes(
    bounds: np.ndarray, row_keys: np.ndarray, lanes: np.ndarray, old: np.ndarray, new: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    out = np.empty(len(bounds) - 1, np.uint64)
    low = np.uint64(0xFFFF)
    for number in range(len(out)):
        total = np.uint64(0)
        for at in range(bounds[number], bounds[number + 1]):
            inner = np.uint64(0)
            for part in range(max(old.itemsize // 2, 1)):
                shift = np.uint64(16 * part)
                step = ((np.uint64(new[at]) >> shift) & low) - ((np.uint64(old[at]) >> shift) & low)
                inner += step * np.uint64(keys[lanes[at] + part])
            total += inner * row_keys[at]
        out[number] = total
    return out
