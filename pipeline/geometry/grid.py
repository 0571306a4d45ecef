"""How one rank's tiles are cut into chunks. This rule is part of the stored format: readers repeat it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refit.pipeline.geometry.bands import Bands
from refit.pipeline.geometry.tiles import CHUNK, COL, COLS, OFFSET, ROW, ROWS, TENSOR
from refit.pipeline.runtime.jit import kernel

SMALL = 8  # a tile of under 1/8 of a chunk shares its chunk with others
SMALL_IN_A_BAND = 2  # else cutting a tensor into bands would multiply its records


@dataclass(frozen=True, eq=False)
class Grid:
    """A chunk is flat: its pieces one after another, each row by row, all with elements of one width."""

    pieces: np.ndarray  # sorted by chunk, then offset
    bounds: np.ndarray  # where each chunk's pieces start, and the end
    sizes: np.ndarray  # elements in each chunk
    widths: np.ndarray  # bytes in an element of each chunk

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Each chunk's first byte when all lie in one buffer, on cache-line bounds; last, that buffer's size."""
        return np.concatenate([[0], np.cumsum(-(-self.sizes * self.widths // 64) * 64)])

    def pieces_of(self, chunk: int) -> np.ndarray:
        return self.pieces[self.bounds[chunk] : self.bounds[chunk + 1]]


def cut(tiles: np.ndarray, widths: np.ndarray, chunk_bytes: int, pack: bool, bands: Bands | None = None) -> Grid:
    """Cut large tiles into runs of whole rows (or parts of a very long row), and with `pack` join small ones."""
    tiles, lanes = bands.arrange(tiles) if bands else (tiles, np.zeros(len(tiles), np.int64))
    room = chunk_bytes // widths[tiles[:, TENSOR]]
    rows, cols = tiles[:, ROWS], tiles[:, COLS]
    count = np.where(cols > room, rows * -(-cols // room), -(-rows // np.maximum(room // cols, 1))).sum()
    pieces = np.empty((count, CHUNK + 1), np.int64)
    chunks = _cut(tiles, lanes, bands.count if bands else 0, widths, chunk_bytes, pack, pieces)
    pieces = pieces[np.argsort(pieces[:, CHUNK], kind="stable")]
    bounds = np.searchsorted(pieces[:, CHUNK], np.arange(chunks + 1))
    last = pieces[bounds[1:] - 1]
    return Grid(pieces, bounds, last[:, OFFSET] + last[:, ROWS] * last[:, COLS], widths[last[:, TENSOR]])


@kernel
def _cut(
    tiles: np.ndarray,
    lanes: np.ndarray,
    bands: int,
    widths: np.ndarray,
    chunk_bytes: int,
    pack: bool,
    pieces: np.ndarray,
) -> int:
    shared = np.full(9, -1)  # by width, the chunk that takes small tiles
    used = np.zeros(9, np.int64)
    count = chunks = 0
    for number, tile in enumerate(tiles):
        if number and lanes[number] != lanes[number - 1]:
            shared[:] = -1
        small = SMALL_IN_A_BAND if lanes[number] < bands else SMALL
        width, rows, cols = widths[tile[TENSOR]], tile[ROWS], tile[COLS]
        room = chunk_bytes // width
        height = max(room // cols, 1)
        for row in range(0, rows, height):
            for col in range(0, cols, room):
                piece = pieces[count]
                count += 1
                piece[TENSOR], piece[ROW], piece[COL] = tile[TENSOR], tile[ROW] + row, tile[COL] + col
                piece[ROWS], piece[COLS] = min(height, rows - row), min(room, cols - col)
                if pack and rows * cols * small < room:
                    if shared[width] < 0 or used[width] + rows * cols > room:
                        shared[width], used[width] = chunks, 0
                        chunks += 1
                    piece[CHUNK], piece[OFFSET] = shared[width], used[width]
                    used[width] += rows * cols
                else:
                    piece[CHUNK], piece[OFFSET] = chunks, 0
                    chunks += 1
    return chunks
