"""Ranks as processes on this host, started by us or by torchrun."""

import itertools
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from math import prod
from multiprocessing.connection import Connection

import psutil

from refit.pipeline.errors import ConfigError
from refit.pipeline.launch.launcher import LOOPBACK, Launcher, Ranks

WORKER = "refit.pipeline.launch.rank_main"
_GRACE_S = 2.0


class LocalLauncher(Launcher):
    """Starts each rank as a child process.

    `threads` is torch's thread count in each, unless OMP_NUM_THREADS is set. `prefix` goes before the command, as in
    `["numactl", "--cpunodebind=0"]`.
    """

    def __init__(self, threads: int = 1, prefix: Sequence[str] = ()) -> None:
        self.threads = threads
        self.prefix = tuple(prefix)

    def place(self, coordinates: Mapping[str, int], within: Mapping[str, int]) -> Ranks:
        return _Children(prod(within.values()), self._start)

    def _start(self, size: int, folder: str) -> list[subprocess.Popen]:
        return [self._python(["-m", WORKER, folder], LOCAL_RANK=str(rank)) for rank in range(size)]

    def _python(self, arguments: Sequence[str], **variables: str) -> subprocess.Popen:
        # PYTHONSAFEPATH: a file in the working folder must not shadow a package.
        environment = {"OMP_NUM_THREADS": str(self.threads), **os.environ, "PYTHONSAFEPATH": "1", **variables}
        command = [*self.prefix, sys.executable, *arguments]
        try:
            # A session of its own keeps Ctrl-C for the driver, which then ends its ranks in order.
            return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
        except OSError as error:
            raise ConfigError(
                f"launcher: cannot run {command[0]!r}: {error.strerror}. Check launcher.prefix."
            ) from None


class _Children:
    """One replica: its processes, and a line to each rank."""

    def __init__(self, size: int, start: Callable[[int, str], list[subprocess.Popen]]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="refit-")
        self._processes: list[subprocess.Popen] = []
        self._lines = [_Line(os.path.join(self._folder.name, str(rank)), self._ended) for rank in range(size)]
        try:
            self._processes = start(size, self._folder.name)
        except BaseException:
            self.stop()
            raise

    def send(self, rank: int, request: bytes) -> Future[bytes]:
        return self._lines[rank].send(request)

    def _ended(self) -> str | None:
        codes = [code for process in self._processes if (code := process.poll()) is not None]
        if not codes:
            return None
        return f"killed by {signal.Signals(-codes[0]).name}" if codes[0] < 0 else f"exit status {codes[0]}"

    def stop(self) -> None:
        family = []  # with what the ranks, or torchrun, started in turn
        for process in self._processes:
            if process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    child = psutil.Process(process.pid)
                    family += [child, *child.children(recursive=True)]
        for line in self._lines:
            line.hang_up()
        with suppress(subprocess.TimeoutExpired):
            for process in self._processes:
                process.wait(_GRACE_S)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
        self._folder.cleanup()


class _Line:
    """Numbered requests to one rank. Its own thread writes, since a frozen rank would block the sender."""

    def __init__(self, path: str, ended: Callable[[], str | None]) -> None:
        try:
            self._listener = socket.create_server(path, family=socket.AF_UNIX)
        except OSError as error:
            advice = " Set TMPDIR to a shorter path." if "too long" in str(error) else ""
            raise ConfigError(f"launcher: cannot make the socket {path}: {error}.{advice}") from None
        self._listener.settimeout(0.2)
        self._ended = ended
        self._socket: socket.socket | None = None
        self._outbox: queue.SimpleQueue[tuple[int, bytes] | None] = queue.SimpleQueue()
        self._waiting: dict[int, Future[bytes]] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._down: str | None = None
        threading.Thread(target=self._read, name="refit-line", daemon=True).start()

    def send(self, request: bytes) -> Future[bytes]:
        reply: Future[bytes] = Future()
        with self._lock:
            if self._down:
                reply.set_exception(ConnectionError(self._down))
            else:
                self._waiting[number := next(self._numbers)] = reply
                self._outbox.put((number, request))
        return reply

    def hang_up(self, why: str = "stopped") -> None:
        with self._lock:
            self._down = self._down or why
            waiting, self._waiting = self._waiting, {}
            if self._socket:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
        self._outbox.put(None)
        for reply in waiting.values():
            reply.set_exception(ConnectionError(self._down))

    def _read(self) -> None:
        with self._listener:
            while not (self._socket or self._down or self._ended()):
                with suppress(TimeoutError):
                    self._socket = self._listener.accept()[0]
        if self._socket and not self._down:
            threading.Thread(target=self._write, args=[self._connection()], name="refit-line", daemon=True).start()
            with self._connection() as rank, suppress(EOFError, OSError):
                while True:
                    number, value = rank.recv()
                    with self._lock:
                        reply = self._waiting.pop(number, None)
                    if reply:
                        reply.set_result(value)
        self.hang_up(self._ended() or "its connection closed")
        if self._socket:
            with self._lock:
                self._socket.close()

    def _write(self, rank: Connection) -> None:
        with rank, suppress(OSError):
            rank.send(sys.path)
            for numbered in iter(self._outbox.get, None):
                rank.send(numbered)

    def _connection(self) -> Connection:
        assert self._socket is not None
        self._socket.setblocking(True)
        return Connection(os.dup(self._socket.fileno()))


class TorchrunLauncher(LocalLauncher):
    """Starts a torchrun job on this host for each replica, because one killed rank ends a whole job."""

    def _start(self, size: int, folder: str) -> list[subprocess.Popen]:
        # torchrun's two TCP stores listen on every interface, whatever address it is given, so it gets neither.
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/rendezvous"]
        job = [f"--local-addr={LOOPBACK}", "--nnodes=1", f"--nproc-per-node={size}", "--max-restarts=0"]
        arguments = ["-m", "torch.distributed.run", *rendezvous, *job, "-m", WORKER, folder]
        return [self._python(arguments, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")]
