"""Native libraries in a process of their own, so that their aborts and endless waits are not ours."""

import mmap
import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from refit.pipeline.errors import DeadlineError, StoreError


class SharedMemory:
    """Zeroed memory that a child can map. It is not in /dev/shm, so it has no quota and a kill leaves nothing."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 1)  # nothing empty can be mapped or registered
        self.descriptor = os.memfd_create("refit")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, self.size)
        self.array = np.frombuffer(mmap.mmap(self.descriptor, self.size), np.uint8)[:size]


class Child:
    """Runs `script` with one argument, the descriptor of a connection. The script ends when that closes.

    Scripts import neither torch nor Refit, so they start quickly and stay small. One caller at a time.
    """

    def __init__(self, what: str, script: str, memories: Sequence[SharedMemory] = (), quiet: bool = False) -> None:
        self.what = what
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *(memory.descriptor for memory in memories)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if quiet else None,
                start_new_session=True,  # Ctrl-C is for the parent, which decides when we end
            )
        self._connection = Connection(ours.detach())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: object, timeout_s: float) -> Any:
        """The script's answer. Without one the child is killed, so nothing that it was doing can happen later."""
        try:
            self._connection.send(request)
            if self._connection.poll(max(timeout_s, 0)):
                return self._connection.recv()
        except (OSError, EOFError):
            self.kill()
            raise StoreError(f"{self.what} ended with status {self._process.returncode}.") from None
        except BaseException:
            self.kill()
            raise
        self.kill()
        raise DeadlineError(f"{self.what} did not answer in {max(timeout_s, 0):.3g} s.")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
