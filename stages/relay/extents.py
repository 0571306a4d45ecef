"""A cache's files. Each holds one extent (a run of an object's bytes), followed by a checksum for every block of it."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

_BLOCK = 64 << 10  # a reader of a few bytes checks only the blocks that they lie in
_NAME = re.compile(r"([0-9]{1,19})-([0-9]{1,19})(\.[0-9a-f]+)?")

Span = tuple[int, int]  # the first byte, and the end


@dataclass(frozen=True)
class Extent:
    """A file named `START-STOP`. While a process is still downloading it, it is a claim, and has a suffix."""

    path: Path
    start: int
    stop: int
    is_claim: bool

    def write(self, data: np.ndarray) -> None:
        with open(self.path, "r+b") as file:
            file.write(data.data)
            file.write(self._sums(data, range(len(data) // _BLOCK + 1), len(data)))
            file.truncate()

    def read(self, span: Span | None = None) -> np.ndarray | None:
        """The object's bytes in `span`, or all that the file has. None if the file is damaged."""
        with open(self.path, "rb") as file:
            total = os.fstat(file.fileno()).st_size
            size = total - 8 * ((total - 8) // (_BLOCK + 8) + 1)
            start, stop = (span[0] - self.start, span[1] - self.start) if span else (0, size)
            if total < 8 or stop > size:
                return None
            blocks = range(start // _BLOCK, max(stop - 1, 0) // _BLOCK + 1)
            first = file.seek(blocks.start * _BLOCK)
            data = np.frombuffer(file.read(min(blocks.stop * _BLOCK, size) - first), np.uint8)
            file.seek(size + 8 * blocks.start)
            sound = file.read(8 * len(blocks)) == self._sums(data, blocks, size)
        return data[start - first : stop - first] if sound else None

    def _sums(self, data: np.ndarray, blocks: range, size: int) -> bytes:
        """Seeded with the file's place and size, so that a file which was swapped or cut off is damaged too."""
        seed = xxhash.xxh3_64_intdigest(f"{self.path.parent.name} {self.start} {size}".encode())
        return b"".join(
            xxhash.xxh3_64_digest(data[at * _BLOCK : (at + 1) * _BLOCK].data, seed ^ block)
            for at, block in enumerate(blocks)
        )


def extents_in(folder: Path) -> list[Extent]:
    try:
        found = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [Extent(folder / name[0], int(name[1]), int(name[2]), bool(name[3])) for name in found]


def file_bytes(size: int) -> int:
    return size + 8 * (size // _BLOCK + 1)


def without(spans: list[Span], covered: Iterable[Span]) -> list[Span]:
    for low, high in covered:
        parts = (part for start, stop in spans for part in ((start, min(stop, low)), (max(start, high), stop)))
        spans = [(start, stop) for start, stop in parts if start < stop]
    return spans
