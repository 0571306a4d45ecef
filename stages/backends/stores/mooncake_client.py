"""One Mooncake client, run as a child process. The only module that touches `mooncake`; it imports nothing of Refit's.

Mooncake's calls take no deadline, and some hold the GIL for minutes when its master is down. A process can be killed.
"""

import mmap
import os
import sys
from multiprocessing.connection import Connection

import numpy as np


def serve(parent: Connection) -> None:
    """Connect, answer with (code, the window's address) or an error's text, then make each call that is sent."""
    setup, window, pin = parent.recv()
    try:
        from mooncake.store import MooncakeDistributedStore, ReplicateConfig
    except ImportError as error:
        parent.send(str(error))
        return
    client, placement = MooncakeDistributedStore(), ReplicateConfig()
    placement.with_hard_pin = pin
    code, address = client.setup(*setup), 0
    if window and not code:
        array = np.frombuffer(mmap.mmap(*window), np.uint8)
        address = array.ctypes.data
        code = client.register_buffer(address, array.size)
    try:
        parent.send((code, address))
        while True:
            method, *arguments = parent.recv()
            if method == "batch_put_session_start":
                arguments.append(placement)
            parent.send(getattr(client, method)(*arguments))
    except (EOFError, OSError):
        client.close()  # so the master learns at once that lent memory is gone
        os._exit(0)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
