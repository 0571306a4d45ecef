"""An index in SQLite. A primary key gives each number of the log one winner, which is all that a commit needs."""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

import refit
from refit.pipeline.store import Listed, Store

_TABLE = "CREATE TABLE IF NOT EXISTS objects (run TEXT, key TEXT, data BLOB, time REAL, PRIMARY KEY (run, key))"


class SqliteIndex(refit.Indexer):
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)

    def catalog(self, run: str) -> Store:
        return SqliteStore(self.path, run)


class SqliteStore(Store):
    """The log, manifests and layouts of one run. Each call has a connection of its own, so any thread may make it."""

    can_commit = True

    def __init__(self, path: str, run: str) -> None:
        self.path, self.run, self.uri = path, run, f"sqlite://{path}/{run}"

    def _rows(self, query: str, *values: object) -> Sequence[Any]:
        """The run is the query's first parameter."""
        try:
            with closing(sqlite3.connect(self.path, timeout=30, isolation_level=None)) as database:
                database.execute(_TABLE)
                return database.execute(query, (self.run, *values)).fetchall()
        except sqlite3.Error as error:
            raise refit.StoreError(f"{self.uri} failed: {error}.") from error

    def _column(self, column: str, key: str) -> Any:
        for (value,) in self._rows(f"SELECT {column} FROM objects WHERE run = ? AND key = ?", _checked(key)):
            return value
        raise refit.MissingError(f"{self.uri} has no {key}.")

    def put(self, key: str, parts: Sequence[Any]) -> None:
        data = b"".join(parts)
        self._rows("INSERT OR IGNORE INTO objects VALUES (?, ?, ?, ?)", _checked(key), data, time.time())
        if self._column("data", key) != data:
            raise refit.ConflictError(f"{self.uri} already has other bytes at {key}.")

    def get(self, key: str, limit: int) -> bytes:
        if self.size(key) > limit:
            raise refit.IntegrityError(f"{key} in {self.uri} is over the limit of {limit:,} bytes.")
        return self._column("data", key)

    def read_into(self, key: str, offset: int, out: np.ndarray) -> None:
        data = self._column("data", key)
        if offset + len(out) > len(data):
            raise refit.IntegrityError(f"{key} in {self.uri} ends too soon.")
        out[:] = np.frombuffer(data, np.uint8)[offset : offset + len(out)]

    def size(self, key: str) -> int:
        return self._column("length(data)", key)

    def list(self, prefix: str) -> Iterator[Listed]:
        query = "SELECT key, length(data), time FROM objects WHERE run = ? AND substr(key, 1, ?) = ?"
        return (Listed(*row) for row in self._rows(query, len(prefix), prefix))

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._rows("DELETE FROM objects WHERE run = ? AND key = ?", _checked(key))

    def sweep(self, older_than_s: float, dry_run: bool = False) -> int:
        return 0  # a `put` that is killed leaves nothing behind

    def close(self) -> None:
        pass


def _checked(key: str) -> str:
    """Keys may come from stored data, and a history may be copied into a folder."""
    if "\\" in key or not key.isprintable() or {"", ".", ".."} & set(key.split("/")):
        raise refit.IntegrityError(f"{key!r} is not a valid object key.")
    return key
