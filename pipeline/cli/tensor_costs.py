"""What one version changes in each tensor, and what that costs. Only that version's own records are read."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from refit.pipeline.errors import FormatError, IntegrityError, MissingError
from refit.pipeline.feeds import RecordReader
from refit.pipeline.geometry.layout import Grid
from refit.pipeline.geometry.tensors import COLS, OFFSET, ROWS, TENSOR
from refit.pipeline.history.format import Entry, Version
from refit.pipeline.history.history import History
from refit.pipeline.memory.chunk import Op
from refit.pipeline.stage import Context
from refit.pipeline.store import Store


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
    differs, reader = _differs(history, version), _reader(context, history, version)
    stored, elements = np.zeros(len(schema)), np.zeros(len(schema))  # NaN elements are unknown
    for rank, part in enumerate(version.manifest.parts):
        grid, records = version.layout.grid(rank), part.records()
        if len(records) not in (0, len(grid)):
            raise IntegrityError(f"The manifest of {entry.version} is damaged: its records do not fit its layout.")
        chunks = np.flatnonzero(records["size"]).tolist()
        changes = partial(_changes, context.store, reader, rank, grid)
        for chunk, counts in zip(chunks, context.workers.map_io(changes, chunks), strict=True):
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


def _reader(context: Context, history: History, version: Version) -> RecordReader | None:
    """None if the records do not tell what changed without the base, or cannot be decoded here."""
    with suppress(FormatError):
        reader = RecordReader(context, version, history.uri)
        return None if reader.whole or reader.needs_base else reader
    return None


def _changes(store: Store, reader: RecordReader | None, rank: int, grid: Grid, chunk: int) -> np.ndarray:
    """The changed elements in each piece of a chunk, or NaN."""
    pieces, size, width = grid.pieces_of(chunk), int(grid.sizes[chunk]), int(grid.widths[chunk])
    unknown = np.full(len(pieces), np.nan)
    if reader is None or (record := reader.find(rank, chunk, size, width)) is None:
        return unknown
    store.read_into(record.key, record.offset, data := np.empty(record.nbytes, np.uint8))
    delta = reader.decode(record, data, lambda: np.zeros(size, f"u{width}"), f"{store.uri}/{record.key}")
    if delta.op is Op.SET and delta.positions is None:
        return unknown
    positions = np.flatnonzero(delta.values) if delta.positions is None else delta.positions
    return np.diff(np.searchsorted(positions, [*pieces[:, OFFSET], size])).astype(float)
