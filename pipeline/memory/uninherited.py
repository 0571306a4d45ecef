"""Host memory that a forked child does not hold a copy of.

DataLoader workers are forked from the trainer. In ordinary memory, each page of the base that a step then changes
would be copied, and the workers would keep the old one: within a step or two the base would exist twice.
"""

import contextlib
import mmap

import torch

_WIPE_ON_FORK = 18  # madvise on Linux 4.14 and later: a child sees zeros


def uninherited(nbytes: int) -> torch.Tensor:
    """Flat uint8 memory. Where the system cannot keep it from a child, the child shares it."""
    size = max(nbytes, 1)
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"There is no room for {nbytes:,} bytes: {error.strerror}.") from None
    try:
        memory.madvise(_WIPE_ON_FORK)
    except OSError:
        memory = mmap.mmap(-1, size, mmap.MAP_SHARED)
    with contextlib.suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)[:nbytes]
