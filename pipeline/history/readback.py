"""Checking that a store still has what a version wrote to it."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np

from refit.pipeline.errors import IntegrityError
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import MAX_CHUNK_BYTES, Manifest
from refit.pipeline.store import Buffer, Store

_Record = tuple[str, int, int, int]  # its object, offset, size and checksum
_REQUEST_BYTES = 16 << 20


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
        sample = records[:: 1 + sum(record[2] for record in records) // most_bytes]
        fitting = bisect_right(list(accumulate(record[2] for record in sample)), 1.5 * most_bytes)
        for run in _adjacent(sample[:fitting]):
            key, start, end = run[0][0], run[0][1], run[-1][1] + run[-1][2]
            store.read_into(key, start, data := np.empty(min(end - start, 2 * MAX_CHUNK_BYTES), np.uint8))
            if any(checksum.seal(data[offset - start :][:size]) != seal for _, offset, size, seal in run):
                raise IntegrityError(f"{store.uri}/{key} has a damaged record.")


def _adjacent(records: Sequence[_Record]) -> list[list[_Record]]:
    """Records that follow one another in an object, in runs that one request each can read."""
    runs: list[list[_Record]] = []
    follows = None
    for record in records:
        key, offset, size, _ = record
        if (key, offset) != follows or offset + size - runs[-1][0][1] > _REQUEST_BYTES:
            runs.append([])
        runs[-1].append(record)
        follows = key, offset + size
    return runs
