"""What one version changes in each tensor, and what that costs to store.

Sparse records tell that by themselves. Where they do not, the tensors are rebuilt before and after, and compared.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from refit.pipeline.errors import FormatError, IntegrityError, MissingError, log
from refit.pipeline.feeds import RecordReader
from refit.pipeline.geometry.layout import Grid
from refit.pipeline.geometry.tensors import COLS, DTYPES, OFFSET, ROWS, TENSOR, Schema, Shard
from refit.pipeline.history.format import DIGESTS, Entry, Version
from refit.pipeline.history.history import History
from refit.pipeline.memory.bits import viewed
from refit.pipeline.memory.chunk import Op
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.stage import Context, Engine
from refit.pipeline.subscribing.subscriber import Subscriber

_COMPARED_ELEMENTS = 1 << 24  # at a time, since comparing takes a byte for each


class Scratch(Engine):
    """Memory for any version's tensors, or for those in `only`. Beyond the spool's budget it is on disk."""

    def __init__(self, spool: Spool, only: Collection[str] | None = None) -> None:
        self._spool, self._only = spool, only
        self._shards: list[Shard] = []
        self.schema: Schema | None = None
        self.bytes: dict[str, np.ndarray] = {}
        self.tensors: dict[str, torch.Tensor] = {}  # views of those bytes

    def ignores(self, name: str) -> bool:
        return self._only is not None and name not in self._only

    def shards(self, schema: Schema) -> Sequence[Shard]:
        if schema != self.schema:
            self.schema, self.bytes, self.tensors = schema, {}, {}
            for name, dtype, shape, size in zip(schema.names, schema.dtypes, schema.shapes, schema.nbytes, strict=True):
                if not self.ignores(name):
                    self.bytes[name] = self._spool.allocate(int(size))
                    self.tensors[name] = viewed(self.bytes[name], DTYPES[dtype], shape)
            self._shards = [Shard(name, tensor) for name, tensor in self.tensors.items()]
        return self._shards


@dataclass(frozen=True, eq=False)
class TensorChanges:
    """One value for each tensor of the schema."""

    schema: Schema
    changed: np.ndarray  # the elements that differ from the version before; NaN where that cannot be known
    stored_bytes: np.ndarray  # small tensors share a record, which is divided by their changes


class ChangeCounter:
    """It keeps what it has rebuilt, so counting the versions in order reads each of them once more at most."""

    def __init__(self, context: Context, history: History, subscribe: Callable[[Engine], Subscriber]) -> None:
        self._context, self._history, self._subscribe = context, history, subscribe
        self._subscriber: Subscriber | None = None
        self._scratch = Scratch(context.spool(), only=())
        self._warned = False

    def count(self, entry: Entry) -> TensorChanges:
        version = self._history.version(entry)
        schema = version.layout.schema
        changed, stored_bytes = self._from_records(version)
        before = self._version_before(entry)
        if before and before.layout.schema == schema:
            changed[before.digests == version.digests] = 0
            if (unknown := np.flatnonzero(np.isnan(changed))).size and version.manifest.encoding != DIGESTS:
                changed[unknown] = self._by_comparing(before, version, unknown)
        elif entry.parent is None and (before or entry.number <= 1):  # the first version of this model
            changed = (schema.nbytes // schema.widths).astype(float)
        return TensorChanges(schema, changed, stored_bytes.round().astype(np.int64))

    def close(self) -> None:
        if self._subscriber:
            self._subscriber.close()
        self._subscriber = None

    def _version_before(self, entry: Entry) -> Version | None:
        with suppress(MissingError):
            for before in self._history.entries(entry, above=entry.number - 2):
                if before.number == entry.number - 1:
                    return self._history.version(before)
        return None

    def _from_records(self, version: Version) -> tuple[np.ndarray, np.ndarray]:
        tensors, reader = len(version.layout.schema), None
        changed, stored_bytes = np.full(tensors, np.nan if version.entry.parent is None else 0.0), np.zeros(tensors)
        with suppress(FormatError):  # it has no records, or those of a stage that is not here
            reader = RecordReader(self._context, version, self._history.uri)
        if reader is None:
            changed[:] = np.nan
        for rank, part in enumerate(version.manifest.parts):
            grid, sizes = version.layout.grid(rank), part.records()["size"]
            if len(sizes) not in (0, len(grid)):
                name = version.entry.version
                raise IntegrityError(f"The manifest of {name} is damaged: its records do not fit its layout.")
            chunks = np.flatnonzero(sizes).tolist()
            counted = self._context.workers.map(partial(self._in_chunk, reader, rank, grid), chunks)
            for chunk, counts in zip(chunks, counted, strict=True):
                pieces = grid.pieces_of(chunk)
                weights = counts if counts.sum() > 0 else pieces[:, ROWS] * pieces[:, COLS]
                np.add.at(stored_bytes, pieces[:, TENSOR], sizes[chunk] * (weights / weights.sum()))
                np.add.at(changed, pieces[:, TENSOR], counts)
        return changed, stored_bytes

    def _in_chunk(self, reader: RecordReader | None, rank: int, grid: Grid, chunk: int) -> np.ndarray:
        """The changed elements in each piece of a chunk; NaN if its record does not tell without the base."""
        pieces, size, width = grid.pieces_of(chunk), int(grid.sizes[chunk]), int(grid.widths[chunk])
        unknown, store = np.full(len(pieces), np.nan), self._context.store
        if not reader or reader.full or reader.needs_base or not (record := reader.find(rank, chunk, size, width)):
            return unknown
        store.read_into(record.key, record.offset, data := np.empty(record.nbytes, np.uint8))
        delta = reader.decode(record, data, lambda: np.zeros(size, f"u{width}"), f"{store.uri}/{record.key}")
        if delta.op is Op.SET and delta.positions is None:
            return unknown
        positions = np.flatnonzero(delta.values) if delta.positions is None else delta.positions
        return np.diff(np.searchsorted(positions, np.append(pieces[:, OFFSET], size))).astype(float)

    def _by_comparing(self, before: Version, after: Version, tensors: np.ndarray) -> list[int] | float:
        schema = after.layout.schema
        names = [schema.names[tensor] for tensor in tensors]
        if any(map(self._scratch.ignores, names)):
            self.close()
            # An encoding that is decoded from the old values needs those of every tensor in a chunk.
            decoders = [self._context.decoders.get(version.manifest.encoding) for version in (before, after)]
            needs_base = any(decoder and decoder.needs_base for decoder in decoders)
            only = None if needs_base else {*self._scratch.bytes, *names}
            self._scratch = Scratch(self._context.spool(), only)
        self._subscriber = self._subscriber or self._subscribe(self._scratch)
        try:
            self._subscriber.sync(before.entry.unique_name)
            spool = self._context.spool()
            old = [spool.copy(self._scratch.bytes[name]) for name in names]
            self._subscriber.sync(after.entry.unique_name)
        except (MissingError, FormatError) as error:
            if not self._warned:
                self._warned = True
                log.warning("Some changes cannot be counted, the first in %s: %s", after.entry.version, error)
            return np.nan
        new = [self._scratch.bytes[name] for name in names]
        return list(map(_differing, old, new, schema.widths[tensors]))


def _differing(old: np.ndarray, new: np.ndarray, width: int) -> int:
    old, new = old.view(f"u{width}"), new.view(f"u{width}")
    pieces = (slice(start, start + _COMPARED_ELEMENTS) for start in range(0, len(old), _COMPARED_ELEMENTS))
    return sum(int(np.count_nonzero(old[piece] != new[piece])) for piece in pieces)
