"""Reading a version's chunks from tensors that are already on this machine: a seed's, or another tool's version."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from refit.pipeline.geometry.layout import Layout
from refit.pipeline.geometry.plan import Window
from refit.pipeline.geometry.tensors import TENSOR, Shard, box_of
from refit.pipeline.history.format import Version
from refit.pipeline.memory.bits import Bits, to_host
from refit.pipeline.memory.chunk import Delta, Whole
from refit.pipeline.memory.chunker import Chunker
from refit.pipeline.memory.digest import digest_pieces
from refit.pipeline.runtime.threads import ThreadPools
from refit.pipeline.stage import Feed


class LocalFeed(Feed):
    """A full version, read from shards that hold all of `layout`'s tensors. Only the chunks asked for are touched."""

    whole = True

    def __init__(self, layout: Layout, shards: Sequence[Shard]) -> None:
        self.layout, self._shards = layout, shards
        self._readers: dict[int, Callable[[int], Bits]] = {}

    def reader(self, rank: int) -> Callable[[int], Bits]:
        if rank not in self._readers:
            source = Chunker(self.layout.schema, self.layout.grid(rank), list(map(box_of, self._shards)))
            self._readers[rank] = source.reader(self._shards)
        return self._readers[rank]

    def digests(
        self, workers: ThreadPools, rank: int = 0, copy: Callable[[int, Bits], None] | None = None
    ) -> np.ndarray:
        """The share that `rank`'s chunks have in each tensor's digest. `copy` is given each chunk as it is read."""
        grid, read = self.layout.grid(rank), self.reader(rank)

        def digest(chunk: int) -> np.ndarray:
            bits = read(chunk)
            if copy:
                copy(chunk, bits)
            return digest_pieces(grid.pieces_of(chunk), bits)

        digests = np.zeros(len(self.layout.schema), np.uint64)
        for chunk, sums in enumerate(workers.map(digest, range(len(grid)))):
            np.add.at(digests, grid.pieces_of(chunk)[:, TENSOR], sums)
        return digests

    def fetch(self, windows: Sequence[Window]) -> None:
        for rank in {window.rank for window in windows}:
            self.reader(rank)

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        bits = to_host(self._readers[window.rank](window.chunk)).view()
        bits.flags.writeable = False  # it may be the shards' own memory
        return Whole(window.size, bits)


@dataclass(frozen=True, eq=False)
class LocalVersion(Version):
    """A version that its history had to rebuild on this machine in order to describe it, at the cost given."""

    feed: LocalFeed
    wire_bytes: int
    wire_seconds: float
