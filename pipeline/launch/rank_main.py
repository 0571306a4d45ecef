"""The main program of a process that the local launcher or torchrun starts. Its argument is the driver's folder."""

import os
import socket
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from refit.pipeline.launch.rank import Rank


def serve(folder: str) -> None:
    """Answer the driver until it hangs up. Only this user can enter `folder`, which holds a socket for each rank."""
    with socket.socket(socket.AF_UNIX) as connecting:
        connecting.connect(os.path.join(folder, os.environ["LOCAL_RANK"]))
        driver = Connection(connecting.detach())
    rank, sending = Rank(), threading.Lock()

    def answer(number: int, reply: Future[bytes]) -> None:
        with sending, suppress(OSError):
            driver.send((number, reply.result()))

    with suppress(EOFError, OSError):
        sys.path[:] = driver.recv()  # so that what the driver can import, its ranks can
        while True:
            number, message = driver.recv()
            rank.submit(message).add_done_callback(partial(answer, number))


if __name__ == "__main__":
    serve(sys.argv[1])
    sys.stdout.flush()
    os._exit(0)  # without a driver there is nobody to finish a call for
