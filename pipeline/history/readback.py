"""Checking that a store still has what a version wrote to it."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from refit.pipeline.errors import IntegrityError
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import MAX_CHUNK_BYTES, Manifest
from refit.pipeline.store import Buffer, Store


class RecordChecksum(Protocol):
    """The part of a checksum stage that reading back needs."""

    def seal(self, data: Buffer) -> int: ...


def read_back(
    history: History, store: Store, manifest: Manifest, checksums: Mapping[str, RecordChecksum], most_bytes: int
) -> None:
    """`MissingError` or `IntegrityError` unless every object is there and long enough, and its records are intact.

    Of a version over `most_bytes`, an even sample of about that size is read; with 0, no record is.
    """
    records = [
        (part.objects[number], offset, size, seal)
        for part in manifest.parts
        for number, offset, size, seal in part.records().tolist()
        if size
    ]
    ends = {key: offset + size for key, offset, size, _ in sorted(records)}
    for (key, end), size in zip(ends.items(), history.workers.map_io(store.size, list(ends)), strict=True):
        if size < end:
            raise IntegrityError(f"{store.uri}/{key} is cut off.")
    if most_bytes and (checksum := checksums.get(manifest.checksum)):
        for key, offset, size, seal in records[:: 1 + sum(record[2] for record in records) // most_bytes]:
            store.read_into(key, offset, data := np.empty(min(size, 2 * MAX_CHUNK_BYTES), np.uint8))
            if checksum.seal(data) != seal:
                raise IntegrityError(f"{store.uri}/{key} has a damaged record.")
