"""What one version changes in each tensor, and what that costs. Only that version's own records are read."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from refit.pipeline.contracts.context import Context
from refit.pipeline.errors import IntegrityError, MissingError
from refit.pipeline.geometry.grid import Grid
from refit.pipeline.geometry.tiles import COLS, OFFSET, ROWS, TENSOR
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Part, Version
from refit.pipeline.memory.chunk import Op


@dataclass(frozen=True)
class TensorCost:
    name: str
    dtype: str
    shape: tuple[int, ...]
    total_bytes: int
    changed: bool  # since the version before
    changed_bytes: int | None  # None where the records do not tell without the base, as in a whole version
    stored_bytes: int  # small tensors share a record, which is divided by their changes


def tensor_costs(context: Context, history: History, entry: Entry) -> list[TensorCost]:
    version = history.version(entry)
    schema = version.layout.schema
    differs = _differs(history, version)
    stored, elements = np.zeros(len(schema)), np.zeros(len(schema))  # NaN elements are unknown
    for rank, part in enumerate(version.manifest.parts):
        grid, records = version.layout.grid(rank), part.records()
        if len(records) not in (0, len(grid)):
            raise IntegrityError(f"The manifest of {entry.version} is damaged: its records do not fit its layout.")
        chunks = np.flatnonzero(records["size"]).tolist()
        reader = _Reader(context, version, part, grid, records)
        for chunk, counts in zip(chunks, context.workers.map_io(reader.changes, chunks), strict=True):
            pieces = grid.pieces_of(chunk)
            weights = counts if counts.sum() > 0 else pieces[:, ROWS] * pieces[:, COLS]
            np.add.at(stored, pieces[:, TENSOR], records["size"][chunk] * weights / weights.sum())
            np.add.at(elements, pieces[:, TENSOR], counts)
    if differs is None:
        differs = (elements != 0) | (entry.parent is None)
    changed_bytes = np.where(differs, np.where(elements > 0, elements * schema.widths, np.nan), 0)
    columns = (schema.names, schema.dtypes, schema.shapes, schema.nbytes.tolist(), differs.tolist())
    return [
        TensorCost(name, dtype, shape, nbytes, changed, None if np.isnan(moved) else int(moved), round(cost))
        for name, dtype, shape, nbytes, changed, moved, cost in zip(*columns, changed_bytes, stored, strict=True)
    ]


def _differs(history: History, version: Version) -> np.ndarray | None:
    """By digest, if the version before is still there."""
    with suppress(MissingError):
        before = history.version(history.entry(version.entry.number - 1)) if version.entry.number > 0 else None
        if before and before.layout.schema.names == version.layout.schema.names:
            return before.digests != version.digests
    return None


@dataclass(frozen=True)
class _Reader:
    context: Context
    version: Version
    part: Part
    grid: Grid
    records: np.ndarray

    def changes(self, chunk: int) -> np.ndarray:
        """The changed elements in each piece of a chunk, or NaN."""
        pieces, manifest = self.grid.pieces_of(chunk), self.version.manifest
        size, width = int(self.grid.sizes[chunk]), int(self.grid.widths[chunk])
        unknown = np.full(len(pieces), np.nan)
        decoder, checksum = self.context.decoders.get(manifest.encoding), self.context.checksums.get(manifest.checksum)
        if manifest.base is None or decoder is None or decoder.needs_base:
            return unknown
        number, offset, nbytes, seal = self.records[chunk].item()
        key = self.part.objects[number]
        try:
            if nbytes > 16 * size * width + 65536:
                raise IntegrityError(f"it is said to have {nbytes:,} bytes")
            self.context.store.read_into(key, offset, data := np.empty(nbytes, np.uint8))
            if checksum and checksum.seal(data) != seal:
                raise IntegrityError(f"its {checksum.name} does not match")
            delta = decoder.decode(data, size, width, lambda: np.zeros(size, f"u{width}"))
        except IntegrityError as error:
            raise IntegrityError(f"{key}, of {manifest.version}, has a damaged record: {error}") from None
        if delta.op is Op.SET and delta.positions is None:
            return unknown
        positions = np.flatnonzero(delta.values) if delta.positions is None else delta.positions
        return np.diff(np.searchsorted(positions, [*pieces[:, OFFSET], size])).astype(float)
