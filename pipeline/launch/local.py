"""Ranks as processes on this host, started by us or by torchrun. This module is also their main program.

Each rank listens on a socket in a folder that only this user can enter, and each request is one connection to it.
A rank ends when its standard input does: when the driver stops it, or has died.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path

import psutil

from refit.pipeline.addresses import LOOPBACK
from refit.pipeline.errors import ConfigError
from refit.pipeline.launch.rank import Launcher, Rank, Send
from refit.pipeline.launch.replica import in_background

_GRACE_S = 2.0
_LONGEST_FOLDER = 96  # a socket's path has room for about 104 bytes


class LocalLauncher(Launcher):
    """Starts each rank as a child process.

    `threads` is torch's thread count in each, unless OMP_NUM_THREADS is set. `prefix` goes before the command, as in
    `["numactl", "--cpunodebind=0"]`.
    """

    def __init__(self, threads: int = 1, prefix: Sequence[str] = ()) -> None:
        self.threads = threads
        self.prefix = tuple(prefix)

    @contextmanager
    def place(self, coordinates: Mapping[str, int], within: Mapping[str, int]) -> Iterator[Send]:
        with tempfile.TemporaryDirectory(prefix="refit-") as folder:
            if len(os.fsencode(folder)) > _LONGEST_FOLDER:
                raise ConfigError(f"launcher: {folder} is too long for a socket. Set TMPDIR to a shorter path.")
            Path(folder, "sys.path").write_bytes(pickle.dumps(sys.path))
            processes = self._start(prod(within.values()), folder)
            # Each request has a thread of its own, since a frozen rank would block the sender until it is killed.
            yield lambda rank, request: in_background(partial(_ask, processes, f"{folder}/{rank}", request))
            _stop(processes)

    def _start(self, size: int, folder: str) -> list[subprocess.Popen]:
        return [self._python(["-m", __name__, folder], LOCAL_RANK=str(rank)) for rank in range(size)]

    def _python(self, arguments: Sequence[str], **variables: str) -> subprocess.Popen:
        # PYTHONSAFEPATH: a file in the working folder must not shadow a package.
        environment = {"OMP_NUM_THREADS": str(self.threads), **os.environ, "PYTHONSAFEPATH": "1", **variables}
        command = [*self.prefix, sys.executable, *arguments]
        try:
            # A session of its own keeps Ctrl-C for the driver, which then ends its ranks in order.
            return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)
        except OSError as error:
            raise ConfigError(
                f"launcher: cannot run {command[0]!r}: {error.strerror}. Check launcher.prefix."
            ) from None


class TorchrunLauncher(LocalLauncher):
    """Starts a torchrun job on this host for each replica, because one killed rank ends a whole job."""

    def _start(self, size: int, folder: str) -> list[subprocess.Popen]:
        # torchrun's two TCP stores listen on every interface, whatever address it is given, so it gets neither.
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/rendezvous"]
        job = [f"--local-addr={LOOPBACK}", "--nnodes=1", f"--nproc-per-node={size}", "--max-restarts=0"]
        arguments = ["-m", "torch.distributed.run", *rendezvous, *job, "-m", __name__, folder]
        return [self._python(arguments, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")]


def _ask(processes: list[subprocess.Popen], path: str, request: bytes) -> bytes:
    while not (os.path.exists(path) or _ended(processes)):  # the rank is still starting
        time.sleep(0.05)
    try:
        with Client(path, "AF_UNIX") as rank:
            rank.send_bytes(request)
            return rank.recv_bytes()
    except (OSError, EOFError):
        raise ConnectionError(_ended(processes) or "its connection closed") from None


def _ended(processes: list[subprocess.Popen]) -> str | None:
    for process in processes:
        if (code := process.poll()) is not None:
            return f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
    return None


def _stop(processes: list[subprocess.Popen]) -> None:
    family = []  # with what the ranks, or torchrun, started in turn
    for process in processes:
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                child = psutil.Process(process.pid)
                family += [child, *child.children(recursive=True)]
        if process.stdin:
            process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        for process in processes:
            process.wait(_GRACE_S)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)


def _answer_requests(folder: Path) -> None:
    def answer(driver: Connection, reply: Future[bytes]) -> None:
        with driver, suppress(OSError):
            driver.send_bytes(reply.result())

    sys.path[:] = pickle.loads((folder / "sys.path").read_bytes())  # so that what the driver can import, its ranks can
    rank, name = Rank(), os.environ["LOCAL_RANK"]
    listener = Listener(f"{folder}/.{name}", "AF_UNIX", backlog=16)
    os.rename(listener.address, folder / name)  # the driver connects as soon as it sees this name
    while True:
        driver = listener.accept()
        with suppress(OSError, EOFError):
            rank.submit(driver.recv_bytes()).add_done_callback(partial(answer, driver))


def _end_with(pipe: int) -> None:
    os.read(pipe, 1)
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(0)  # without a driver there is nobody to finish a call for


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that the user's code never waits for input
    _answer_requests(Path(sys.argv[1]))
