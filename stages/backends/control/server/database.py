"""The server's whole state, in one SQLite file."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from refit.pipeline.errors import ConfigError, FormatError
from refit.stages.backends.control.connection import File

FORMAT = 1
TICK_S = 1.0  # a running server makes a transaction at least this often
APPLICATION_ID = 0x52464954  # "RFIT"

_SCHEMA = """
CREATE TABLE clock (now REAL);
INSERT INTO clock VALUES (0);
CREATE TABLE versions (run TEXT, number INTEGER, name TEXT, digest TEXT, state INTEGER, committed_s REAL,
    PRIMARY KEY (run, number));
CREATE INDEX versions_by_state ON versions (state, run, number);
CREATE TABLE workers (run TEXT, name TEXT, incarnation TEXT, role TEXT, ttl REAL, expires REAL,
    closed INTEGER DEFAULT 0, serial INTEGER DEFAULT 0, standing BLOB DEFAULT x'', PRIMARY KEY (run, name));
CREATE TABLE adverts (run TEXT, worker TEXT, slot TEXT, serial INTEGER, offered INTEGER, kind TEXT, number INTEGER,
    advert BLOB, PRIMARY KEY (run, worker, slot), FOREIGN KEY (run, worker) REFERENCES workers ON DELETE CASCADE);
CREATE TABLE tables (run TEXT, worker TEXT, slot TEXT, data BLOB,
    PRIMARY KEY (run, worker, slot), FOREIGN KEY (run, worker) REFERENCES workers ON DELETE CASCADE);
CREATE TABLE leases (run TEXT, id TEXT, holder TEXT, number INTEGER, ttl REAL, expires REAL, PRIMARY KEY (run, id));
CREATE TABLE reads (run TEXT, id TEXT, worker TEXT, incarnation TEXT, slot TEXT, serial INTEGER,
    PRIMARY KEY (run, id, worker, slot), FOREIGN KEY (run, id) REFERENCES leases ON DELETE CASCADE);
CREATE INDEX reads_by_source ON reads (run, worker, slot);
CREATE TABLE objects (run TEXT, key TEXT, modified_s REAL, data BLOB, PRIMARY KEY (run, key));
CREATE TABLE mx_versions (uid TEXT PRIMARY KEY, model TEXT, key TEXT, request BLOB, record BLOB, UNIQUE (model, key));
CREATE TABLE mx_workers (id TEXT PRIMARY KEY, role INTEGER, model TEXT, ttl REAL, expires REAL);
CREATE TABLE mx_leases (version TEXT, id TEXT, worker TEXT, ttl REAL, expires REAL, PRIMARY KEY (version, id));
CREATE TABLE mx_shards (version TEXT, slot TEXT, worker TEXT, record BLOB, PRIMARY KEY (version, slot, worker));
"""
_EXPIRING = ("workers", "leases", "mx_workers", "mx_leases")


class Database:
    """Used by one thread at a time. Each call is one transaction, committed before it is answered."""

    def __init__(self, path: File | None) -> None:
        self.now = time.time()  # fixed for the length of a transaction
        self.changed_runs: set[str] = set()  # those whose newest version this transaction may have changed
        self._noted = 0.0
        try:
            self._sql = sqlite3.connect(_prepare(path), timeout=1.0, isolation_level=None, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(
                f"state: cannot open {path}: {error}. Give the path of a file that can be written."
            ) from None
        try:
            self._start(path)
        except BaseException as error:
            self._sql.close()
            if isinstance(error, sqlite3.Error):
                cause = "another server is using it" if "locked" in str(error) else error
                raise ConfigError(f"state: cannot use {path}: {cause}. Give another file.") from None
            raise

    @contextmanager
    def transaction(self, durable: bool = False) -> Iterator[None]:
        """Every commit survives a kill of the server; a `durable` one also a loss of power."""
        self._sql.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        self.now, self.changed_runs = time.time(), set()
        with self._sql:
            self._sql.execute("BEGIN")
            if self.now - self._noted > TICK_S / 2:
                self._note_time()
            yield
        if self.now - self._noted > TICK_S / 2:
            self._noted = self.now

    def run(self, statement: str, *values: object) -> int:
        """Returns the number of rows changed."""
        return self._sql.execute(statement, values).rowcount

    def one(self, statement: str, *values: object) -> Any:
        return self._sql.execute(statement, values).fetchone()

    def all(self, statement: str, *values: object) -> list[Any]:
        return self._sql.execute(statement, values).fetchall()

    def close(self) -> None:
        self._sql.close()

    def _note_time(self) -> None:
        """Time in which the server was down or frozen does not count against workers and leases."""
        [last] = self.one("SELECT now FROM clock")
        if not self._noted or self.now - last > 2 * TICK_S:
            for table in _EXPIRING:
                self.run(f"UPDATE {table} SET expires = ? + ttl WHERE expires > ?", self.now, last)
        self.run("UPDATE clock SET now = ?", self.now)

    def _start(self, path: File | None) -> None:
        self._sql.row_factory = sqlite3.Row
        self._sql.execute("PRAGMA locking_mode = EXCLUSIVE")  # one server to a file
        [application], [found] = self.one("PRAGMA application_id"), self.one("PRAGMA user_version")
        if application != APPLICATION_ID and self.one("SELECT 1 FROM sqlite_master"):
            raise ConfigError(f"state: {path} is another program's database. Give another file.")
        if found > FORMAT:
            raise FormatError(f"{path} is in state format {found}; this release reads {FORMAT}. Upgrade rl-refit.")
        self._sql.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON")
        if not found:
            stamp = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}"
            self._sql.executescript(f"BEGIN; {_SCHEMA} {stamp}; COMMIT")
        with self.transaction():
            pass  # notes the time, which also takes the file's lock


def _prepare(path: File | None) -> str:
    if path is None:
        return ":memory:"
    file = Path(path).expanduser().absolute()
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists():  # closing a descriptor would drop the locks of another server in this process
        os.close(os.open(file, os.O_CREAT | os.O_WRONLY, 0o600))
    return str(file)
