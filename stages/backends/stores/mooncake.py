"""Payloads in a Mooncake cluster's memory, reached through a pool of child processes."""

import http.client
import socket
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from queue import Empty, LifoQueue
from typing import Any

import numpy as np

from refit.pipeline.addresses import Address
from refit.pipeline.errors import (
    ConfigError,
    ConflictError,
    DeadlineError,
    FormatError,
    IntegrityError,
    MissingError,
    StoreError,
    seconds,
    whole_number,
)
from refit.pipeline.runtime.child import Child, SharedMemory
from refit.pipeline.store import Buffer, Joined, Listed, Store, check_key
from refit.stages.backends.stores import mooncake_client

WINDOW_BYTES = 8 << 20
_CLIENTS = 4
_CLOSE_S = 2.0

# Mooncake keeps no times and refuses empty objects, so each of ours starts with a mark, a format and a time.
_HEADER = struct.Struct("<6sHd")
_MARK, _FORMAT = b"refit\0", 1

_NO_SPACE, _UNFINISHED, _NOT_FOUND, _EXISTS, _LEASED = -200, -703, -704, -705, -706
_HOLDER_LOST = (-600, -800)  # from a read whose range is valid: no connection could be made, or it broke
_BATCH_KEYS = 1000  # larger batches fail in part
_SPARE_SEGMENT_BYTES = 1 << 30
_EVICTION_S = 2.0  # the master makes room in the background, after it has refused a put


class Client(Child):
    """Bytes pass through `window`, which lies at `address` in the child. `host` is this client's address."""

    def __init__(
        self, master: Address, host: str | None, protocol: str, devices: str, pin: bool, deadline: float, lent: int = 0
    ) -> None:
        self.deadline = deadline
        try:  # Mooncake itself would retry for over a minute
            with socket.create_connection(master, max(deadline - time.monotonic(), 0.01)) as probe:
                host = host or probe.getsockname()[0]
        except OSError as error:
            raise StoreError(f"No Mooncake master answers at {master} ({error}). Start `mooncake_master`.") from None
        memory = SharedMemory(WINDOW_BYTES)
        self.window = memory.array
        super().__init__(f"The Mooncake client of {master}", mooncake_client.__file__, [memory], quiet=True)
        setup = (host, "P2PHANDSHAKE", lent, 0, protocol, devices, str(master))
        answer = self(setup, (memory.descriptor, memory.size), pin)
        if isinstance(answer, str):
            self.kill()
            raise ConfigError(
                f"mooncake:// needs the Mooncake package ({answer}). In a clone of rl-refit: "
                "pip install '.[mooncake]'; it needs the system's libibverbs."
            )
        code, self.address = answer
        if code:
            self.kill()
            raise StoreError(
                f"Mooncake could not join {master} as {host} over {protocol} (code {code}). "
                "Check store.host, store.protocol and store.devices."
            )

    def __call__(self, *request: object) -> Any:
        try:
            return self.ask(request, self.deadline - time.monotonic())
        except DeadlineError:
            raise StoreError(
                f"{self.what} got no answer within timeout_s. The master or a holder is stalled."
            ) from None


class MooncakeStore(Store):
    """`mooncake://host:port/prefix`. A cache: objects are evicted, and go with the process that holds them.

    It cannot commit, so the log lives in the control plane. `segment_bytes` is the memory that a writer lends to the
    cluster; with None it lends 1 GiB if the cluster has none at all. With `pin`, a full cluster refuses new objects
    and evicts none of ours. Only `list` uses `admin_port`, the master's `--metrics_port`. There is nothing to
    sweep, as the master discards unfinished puts.
    """

    can_commit = False

    def __init__(
        self,
        uri: str,
        timeout_s: float = 60.0,
        host: str | None = None,
        protocol: str = "tcp",
        devices: str = "",
        segment_bytes: int | None = None,
        pin: bool = False,
        admin_port: int = 9003,
    ) -> None:
        self._master, self._prefix = _parse(uri)
        self.uri, self._timeout_s = uri.rstrip("/"), seconds("timeout_s", timeout_s)
        self._segment_bytes = None if segment_bytes is None else whole_number("store.segment_bytes", segment_bytes, 0)
        self._admin = self._master.host, whole_number("store.admin_port", admin_port, 1, 65535)
        self._start_client = partial(Client, self._master, host, protocol, devices, pin)
        self._idle = LifoQueue[Client | None]()  # with a None for each client that has not been started
        for _ in range(_CLIENTS):
            self._idle.put(None)
        self._lending = threading.Lock()
        self._lender: Client | None = None

    def put(self, key: str, parts: Sequence[Buffer]) -> None:
        name, data = self._name(key), Joined(parts)
        stored = Joined([_HEADER.pack(_MARK, _FORMAT, time.time()), *data.views])
        deadline = time.monotonic() + self._timeout_s
        while time.monotonic() < deadline:
            with self._client() as client:
                client.deadline = deadline
                if self._reserve(client, key, stored.size):
                    return self._write(client, key, stored)
            try:
                if data.equals(self, key):
                    return None
                raise ConflictError(f"{self.uri}/{key} already holds other bytes. Objects are never overwritten.")
            except MissingError:
                # Its holder is lost, or another writer has not finished; Mooncake removes only the former.
                self.delete([key])
                time.sleep(0.05)
        raise StoreError(f"Another writer has not finished {name!r} in {self.uri} after {self._timeout_s:g} s.")

    def get(self, key: str, limit: int) -> bytes:
        with self._client() as client:
            size, _ = self._describe(client, key)
            if size > limit:
                raise IntegrityError(f"{self.uri}/{key} has {size:,} bytes, where at most {limit:,} are expected.")
            out = np.empty(size, np.uint8)
            self._read(client, key, _HEADER.size, out)
        return out.tobytes()

    def read_into(self, key: str, offset: int, out: np.ndarray) -> None:
        with self._client() as client:
            size, _ = self._describe(client, key)
            if out.size and offset + out.size > size:
                raise IntegrityError(f"{self.uri}/{key} ends at byte {size:,}, before {offset + out.size:,}.")
            self._read(client, key, _HEADER.size + offset, out)

    def size(self, key: str) -> int:
        with self._client() as client:
            return self._describe(client, key)[0]

    def list(self, prefix: str) -> Iterator[Listed]:
        for name in self._all_names():
            if name.startswith(self._prefix + prefix):
                key = name.removeprefix(self._prefix)
                try:
                    with self._client() as client:
                        size, modified_s = self._describe(client, key)
                except (MissingError, IntegrityError):  # gone since, or another program's
                    continue
                yield Listed(key, size, modified_s)

    def delete(self, keys: Iterable[str]) -> None:
        """Leases are overridden: any read leaves one for seconds, and readers check what they get."""
        names = [self._name(key) for key in keys]
        for start in range(0, len(names), _BATCH_KEYS):
            batch = names[start : start + _BATCH_KEYS]
            with self._client() as client:
                codes = client("batch_remove", batch, True)
            for name, code in zip(batch, codes, strict=True):
                if code not in (0, _NOT_FOUND, _UNFINISHED):
                    raise self._error(name.removeprefix(self._prefix), code)

    def remove(self, key: str) -> None:
        """Remove one object. `ConflictError` if a reader's lease is on it; `MissingError` if there is none."""
        with self._client() as client:
            if code := client("remove", self._name(key)):
                raise self._error(key, code)

    def close(self) -> None:
        with self._lending:
            lender, self._lender = self._lender, None
        if lender:
            with suppress(StoreError, DeadlineError):
                lender.ask(("close",), _CLOSE_S)
        for client in filter(None, [lender, *self._idle.queue]):
            client.kill()

    @contextmanager
    def _client(self) -> Iterator[Client]:
        """A client for this thread alone. All of its calls share one deadline."""
        deadline = time.monotonic() + self._timeout_s
        try:
            client = self._idle.get(timeout=self._timeout_s)
        except Empty:
            raise StoreError(f"Every Mooncake client of {self._master} was busy for {self._timeout_s:g} s.") from None
        try:
            if not (client and client.alive):
                client = self._start_client(deadline)
            client.deadline = deadline
            yield client
        finally:
            self._idle.put(client)

    def _lend(self, segment_bytes: int, deadline: float) -> None:
        """Keep a holder running. It makes no calls, so no deadline kills it and the objects that it holds."""
        with self._lending:
            if not (self._lender and self._lender.alive):
                self._lender = self._start_client(deadline, segment_bytes)

    def _name(self, key: str) -> str:
        return self._prefix + check_key(key)

    def _reserve(self, client: Client, key: str, size: int) -> bool:
        """Start a put; False if the key is taken. Mooncake's plain put would report success and keep the old bytes."""
        name, patience = self._prefix + key, time.monotonic() + min(_EVICTION_S, self._timeout_s / 2)
        if self._segment_bytes:
            self._lend(self._segment_bytes, client.deadline)
        while (code := client("batch_put_session_start", [name], [size])[0]) == _NO_SPACE:
            if time.monotonic() > patience:
                raise StoreError(
                    f"{self.uri} has no room for {key!r} ({size:,} bytes in one holder). Add holders, raise "
                    "store.segment_bytes, or set retention.keep."
                )
            if self._segment_bytes is None and not self._has_memory(client):
                self._lend(_SPARE_SEGMENT_BYTES, client.deadline)
                self._segment_bytes = _SPARE_SEGMENT_BYTES
                patience = time.monotonic() + _EVICTION_S
            else:
                time.sleep(0.05)
        if code not in (0, _EXISTS):
            raise self._error(key, code)
        return bool(code == 0)

    def _has_memory(self, client: Client) -> bool:
        probe = [f"{self._prefix}_refit/probe/{client.address:x}-{time.time_ns()}"]
        if client("batch_put_session_start", probe, [1]) == [_NO_SPACE]:
            return False
        client("batch_put_session_revoke", probe)
        return True

    def _write(self, client: Client, key: str, data: Joined) -> None:
        name = [self._prefix + key]
        for start in range(0, data.size, WINDOW_BYTES):
            size = 0
            for piece in data.between(start, start + WINDOW_BYTES):
                client.window[size : size + len(piece)] = np.frombuffer(piece, np.uint8)
                size += len(piece)
            (code,) = client("batch_put_from_multi_buffer_ranges", name, [[client.address]], [[size]], [[start]])
            if code != size:
                with suppress(StoreError):
                    client("batch_put_session_revoke", name)
                raise StoreError(f"Writing {self.uri}/{key} to its holder failed (Mooncake code {code}). Try again.")
        if code := client("batch_put_session_end", name)[0]:
            raise StoreError(f"The master did not accept {self.uri}/{key} (Mooncake code {code}). Try again.")

    def _describe(self, client: Client, key: str) -> tuple[int, float]:
        """Size and time. Reading the header also asks the holder, whose death the master learns of only later."""
        size = client("get_size", self._name(key))
        if size < 0:
            raise self._error(key, size)
        header = np.zeros(_HEADER.size, np.uint8)
        if size >= header.size:
            self._read(client, key, 0, header)
        mark, format, modified_s = _HEADER.unpack(header.tobytes())
        if mark != _MARK:
            raise IntegrityError(f"{self.uri}/{key} was not written by Refit. Use a prefix of its own.")
        if format > _FORMAT:
            raise FormatError(f"{self.uri}/{key} has format {format}; this release reads {_FORMAT}. Upgrade rl-refit.")
        return size - header.size, modified_s

    def _read(self, client: Client, key: str, offset: int, out: np.ndarray) -> None:
        for start in range(0, out.size, WINDOW_BYTES):
            size = min(WINDOW_BYTES, out.size - start)
            where = ([client.address], [[self._prefix + key]], [[[0]]], [[[offset + start]]], [[[size]]])
            if (code := client("get_into_ranges", *where)[0][0][0]) != size:
                raise self._error(key, code)
            out[start : start + size] = client.window[:size]

    def _all_names(self) -> Sequence[str]:
        try:
            with closing(http.client.HTTPConnection(*self._admin, timeout=self._timeout_s)) as connection:
                connection.request("GET", "/get_all_keys")
                response = connection.getresponse()
                if response.status != 200:
                    raise OSError(f"HTTP status {response.status}")
                return response.read().decode(errors="replace").split("\n")
        except (OSError, http.client.HTTPException) as error:
            raise StoreError(
                f"Listing {self.uri} failed at port {self._admin[1]} ({error}). "
                "Set store.admin_port to the master's --metrics_port."
            ) from None

    def _error(self, key: str, code: int) -> Exception:
        where = f"{self.uri}/{key}"
        if code in (_NOT_FOUND, _UNFINISHED):
            return MissingError(f"{where} does not exist: it was never put, or Mooncake evicted it or lost its holder.")
        if code in _HOLDER_LOST:
            return MissingError(f"{where} is lost: the process that held it does not answer.")
        if code == _LEASED:
            return ConflictError(f"{where} is leased by a reader. Try again when the lease ends (10 s by default).")
        return StoreError(f"A call on {where} failed with Mooncake code {code}. Check that the master is up.")


def _parse(uri: str) -> tuple[Address, str]:
    scheme, _, rest = uri.partition("://")
    authority, _, prefix = rest.partition("/")
    prefix = prefix.strip("/")
    with suppress(ConfigError, IntegrityError):
        master = Address.parse(authority)
        if scheme.lower() == "mooncake" and master.port:
            return master, prefix and check_key(prefix) + "/"
    raise ConfigError(f"uri is {uri!r}; a Mooncake store is mooncake://HOST:PORT/PREFIX, with its master's address.")
