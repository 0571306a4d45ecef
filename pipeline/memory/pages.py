"""Taking page faults before the pause.

`from_pretrained` leaves host weights as a private mapping of the checkpoint, so the first write to each page copies
it. A sparse step touches nearly every page, and would pay for a copy of the model while the engine waits.
"""

import contextlib
import ctypes
import mmap
from pathlib import Path

import numpy as np

_POPULATE_WRITE = 23  # madvise on Linux 5.14 and later; it changes no byte, so the engine may go on reading


def own_pages(starts: np.ndarray, stops: np.ndarray) -> None:
    """Make a private copy of whatever in these address ranges is a privately mapped file, if the system can."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            place, rights, _, _, inode, *_ = line.split()
            if rights == b"rw-p" and inode != b"0":
                low, high = (int(end, 16) for end in place.split(b"-"))
                inside = (starts < high) & (stops > low)
                for start, stop in zip(starts[inside].tolist(), stops[inside].tolist(), strict=True):
                    start = max(start, low) // mmap.PAGESIZE * mmap.PAGESIZE
                    length = ctypes.c_size_t(min(stop, high) - start)
                    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, _POPULATE_WRITE)
