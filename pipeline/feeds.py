"""Reading a version's chunks from stored records, or from local tensors: a seed's, or another tool's version."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refit.pipeline.errors import FormatError, IntegrityError
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.geometry.plan import Window
from refit.pipeline.geometry.tensors import TENSOR, Shard, box_of
from refit.pipeline.history.format import Version
from refit.pipeline.memory.bits import Bits, to_host
from refit.pipeline.memory.chunk import Delta, Op, Sums, Whole
from refit.pipeline.memory.chunker import Chunker
from refit.pipeline.memory.digest import digest_pieces
from refit.pipeline.runtime.threads import ThreadPools
from refit.pipeline.stage import Context, Feed


class StoredRecord(NamedTuple):
    """Where one chunk's record lies, with its checksum, and the chunk's elements and their width in bytes."""

    key: str
    offset: int
    nbytes: int
    checksum: int
    size: int
    width: int


class RecordReader:
    """Finds and decodes records. `FormatError` if `context` lacks their stages. `origin` is for messages."""

    def __init__(self, context: Context, version: Version, origin: str) -> None:
        manifest = version.manifest
        for kind, name, known in (
            ("checksum", manifest.checksum, context.checksums),
            ("encode", manifest.encoding, context.decoders),
        ):
            if name not in known:
                raise FormatError(
                    f"{manifest.version} in {origin} was written by the {kind} stage {name!r}, which this "
                    f"subscriber does not have. Give it the publisher's {kind} stage, or upgrade rl-refit."
                )
        self._decoder, self._checksummer = context.decoders[manifest.encoding], context.checksums[manifest.checksum]
        self._version, self._origin, self._tables = version, origin, dict[int, np.ndarray]()
        self.full, self.needs_base = manifest.base is None, self._decoder.needs_base

    def table(self, rank: int) -> np.ndarray:
        """As `Part.records` gives it, for one of the trainer's ranks."""
        if rank not in self._tables:
            try:
                self._tables[rank] = self._version.manifest.parts[rank].records()
            except IntegrityError as error:
                raise self._damaged(str(error)) from None
        return self._tables[rank]

    def find(self, rank: int, chunk: int, size: int, width: int) -> StoredRecord | None:
        """The record of a chunk of `size` elements; None if the chunk does not change."""
        table = self.table(rank)
        number, offset, nbytes, checksum = table[chunk].item() if chunk < len(table) else (0, 0, 0, 0)
        if (self.full and not nbytes) or 0 < len(table) <= chunk:
            raise self._damaged(f"it has no record for chunk {chunk} of rank {rank}")
        if nbytes > 16 * size * width + 65536:
            raise self._damaged(f"it gives {nbytes:,} bytes for a chunk of {size * width:,}")
        if not nbytes:
            return None
        return StoredRecord(self._version.manifest.parts[rank].objects[number], offset, nbytes, checksum, size, width)

    def decode(self, record: StoredRecord, data: np.ndarray, base: Callable[[], np.ndarray], where: str) -> Delta:
        """`where` names the place that `data` was read from."""
        try:
            if self._checksummer.seal(data) != record.checksum:
                raise IntegrityError(f"its {self._checksummer.name} does not match")
            delta = self._decoder.decode(data, record.size, record.width, None if self.full else base)
            if self.full and (delta.op is not Op.SET or delta.positions is not None):
                raise IntegrityError("it is a delta, in a full version")
        except IntegrityError as error:
            raise IntegrityError(f"{where}, of {self._version.entry.version}, has a damaged record: {error}.") from None
        return delta

    def _damaged(self, cause: str) -> IntegrityError:
        return IntegrityError(f"{self._origin}/{self._version.entry.manifest.key} is damaged: {cause}.")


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

        def digest(chunk: int) -> Sums:
            pieces, bits = grid.pieces_of(chunk), read(chunk)
            if copy:
                copy(chunk, bits)
            return Sums(pieces[:, TENSOR], digest_pieces(pieces, bits))

        return Sums.merge(workers.map(digest, range(len(grid)))).by_tensor(len(self.layout.schema))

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
