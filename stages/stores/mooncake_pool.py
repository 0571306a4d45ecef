"""The child processes that talk to one Mooncake cluster, and the one that lends it memory."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from refit.pipeline.errors import ConfigError, DeadlineError, StoreError
from refit.pipeline.runtime.child import Child, SharedMemory
from refit.stages.stores import mooncake_client

WINDOW_BYTES = 8 << 20
_CLIENTS = 4
_CLOSE_S = 2.0


@dataclass(frozen=True)
class Cluster:
    master_host: str
    master_port: int
    host: str | None
    protocol: str
    devices: str
    pin: bool

    def __str__(self) -> str:
        return f"{self.master_host}:{self.master_port}"


class Client:
    """Bytes pass through `window`, which lies at `address` in the child."""

    def __init__(self, cluster: Cluster, deadline: float, segment_bytes: int = 0) -> None:
        self.deadline = deadline
        try:  # Mooncake itself would retry for over a minute
            master = (cluster.master_host, cluster.master_port)
            with socket.create_connection(master, max(deadline - time.monotonic(), 0.01)) as probe:
                host = cluster.host or probe.getsockname()[0]
        except OSError as error:
            raise StoreError(f"No Mooncake master answers at {cluster} ({error}). Start `mooncake_master`.") from None
        memory = SharedMemory(WINDOW_BYTES)
        self.window = memory.array
        self.child = Child(f"The Mooncake client of {cluster}", mooncake_client.__file__, [memory], quiet=True)
        setup = (host, "P2PHANDSHAKE", segment_bytes, 0, cluster.protocol, cluster.devices, str(cluster))
        answer = self(setup, (memory.descriptor, memory.size), cluster.pin)
        if isinstance(answer, str):
            self.child.kill()
            raise ConfigError(
                f"mooncake:// needs the Mooncake package ({answer}). Run `pip install 'rl-refit[mooncake]'`; "
                "it needs the system's libibverbs."
            )
        code, self.address = answer
        if code:
            self.child.kill()
            raise StoreError(
                f"Mooncake could not join {cluster} as {host} over {cluster.protocol} (code {code}). "
                "Check store.host, store.protocol and store.devices."
            )

    def __call__(self, *request: object) -> Any:
        try:
            return self.child.ask(request, self.deadline - time.monotonic())
        except DeadlineError:
            raise StoreError(
                f"{self.child.what} got no answer within timeout_s. The master or a holder is stalled."
            ) from None


class Pool:
    def __init__(self, cluster: Cluster, timeout_s: float) -> None:
        self._cluster, self._timeout_s = cluster, timeout_s
        self._turns = threading.Semaphore(_CLIENTS)
        self._idle: list[Client] = []
        self._lending = threading.Lock()
        self._lender: Client | None = None

    @contextmanager
    def client(self) -> Iterator[Client]:
        """A client for this thread alone. All of its calls share one deadline."""
        deadline = time.monotonic() + self._timeout_s
        if not self._turns.acquire(timeout=self._timeout_s):
            raise StoreError(f"Every Mooncake client of {self._cluster} was busy for {self._timeout_s:g} s.")
        try:
            client = self._take(deadline)
            try:
                yield client
            finally:
                self._idle.append(client)
        finally:
            self._turns.release()

    def _take(self, deadline: float) -> Client:
        with suppress(IndexError):
            while not (client := self._idle.pop()).child.alive:
                client.child.kill()
            client.deadline = deadline
            return client
        return Client(self._cluster, deadline)

    def lend(self, segment_bytes: int, deadline: float) -> None:
        """Keep a holder running. It makes no calls, so no deadline kills it and the objects that it holds."""
        with self._lending:
            if not (self._lender and self._lender.child.alive):
                self._lender = Client(self._cluster, deadline, segment_bytes)

    def close(self) -> None:
        with self._lending:
            lender, self._lender = self._lender, None
        if lender:
            with suppress(StoreError, DeadlineError):
                lender.child.ask(("close",), _CLOSE_S)
            lender.child.kill()
        while self._idle:
            self._idle.pop().child.kill()
