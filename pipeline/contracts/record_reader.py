"""Finding, checking and decoding a version's records. How their bytes are fetched is up to the caller."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refit.pipeline.contracts.context import Context
from refit.pipeline.errors import FormatError, IntegrityError
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.chunk import Delta, Op


class StoredRecord(NamedTuple):
    """Where one chunk's record lies, with its checksum, and the chunk's elements and their width in bytes."""

    key: str
    offset: int
    nbytes: int
    seal: int
    size: int
    width: int


class RecordReader:
    """Raises `FormatError` if `context` lacks the version's encode or checksum stage. `origin` is for messages."""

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
        self._decoder, self._checksum = context.decoders[manifest.encoding], context.checksums[manifest.checksum]
        self._version, self._origin, self._tables = version, origin, dict[int, np.ndarray]()
        self.whole, self.needs_base = manifest.base is None, self._decoder.needs_base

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
        number, offset, nbytes, seal = table[chunk].item() if chunk < len(table) else (0, 0, 0, 0)
        if (self.whole and not nbytes) or 0 < len(table) <= chunk:
            raise self._damaged(f"it has no record for chunk {chunk} of rank {rank}")
        if nbytes > 16 * size * width + 65536:
            raise self._damaged(f"it gives {nbytes:,} bytes for a chunk of {size * width:,}")
        if not nbytes:
            return None
        return StoredRecord(self._version.manifest.parts[rank].objects[number], offset, nbytes, seal, size, width)

    def decode(self, record: StoredRecord, data: np.ndarray, base: Callable[[], np.ndarray], where: str) -> Delta:
        """`where` names the place that `data` was read from."""
        try:
            if self._checksum.seal(data) != record.seal:
                raise IntegrityError(f"its {self._checksum.name} does not match")
            delta = self._decoder.decode(data, record.size, record.width, None if self.whole else base)
            if self.whole and (delta.op is not Op.SET or delta.positions is not None):
                raise IntegrityError("it is a delta, in a whole version")
        except IntegrityError as error:
            raise IntegrityError(f"{where}, of {self._version.entry.version}, has a damaged record: {error}.") from None
        return delta

    def _damaged(self, cause: str) -> IntegrityError:
        return IntegrityError(f"{self._origin}/{self._version.entry.manifest.key} is damaged: {cause}.")
