"""Room for bytes that wait: in memory up to a budget, then on disk."""

import mmap
import os
import tempfile
import threading
from weakref import ref

import numpy as np

from refit.pipeline.errors import StoreError
from refit.pipeline.store import Buffer

DEVICE_BYTES, LEAST_DEVICE_BYTES = 256 << 20, 32 << 10  # the default and the least room on a device, `device_bytes`
_FIRST_FILE, _LARGEST_FILE, _ALIGN = 1 << 20, 4 << 30, 64


class Spool:
    """Hands out arrays, which live for as long as they are referred to. Its files have no names, so none is left."""

    def __init__(self, budget_bytes: int, folder: str | None = None) -> None:
        self._left, self._folder = budget_bytes, folder
        self._tail = np.empty(0, np.uint8)  # the unused end of the newest file
        # The arrays that are counted. No WeakValueDictionary: Python drops a Ctrl-C that lands in its callbacks.
        self._roots: dict[int, ref[np.ndarray]] = {}
        self._lock = threading.Lock()
        self.spilled_bytes = 0

    def _fits(self, nbytes: int) -> bool:
        with self._lock:
            fits = nbytes <= self._left
            self._left -= nbytes * fits
            return fits

    def allocate(self, nbytes: int) -> np.ndarray:
        """Uninitialised bytes."""
        if not self._fits(nbytes):
            return self._spill(nbytes)
        array = np.empty(nbytes, np.uint8)
        self._roots[id(array)] = ref(array)
        return array

    def copy(self, data: Buffer) -> np.ndarray:
        """A private copy of `data`; an array keeps its type."""
        array = data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
        return array.copy() if self._fits(array.nbytes) else self._on_disk(array)

    def take(self, array: np.ndarray) -> np.ndarray:
        """Like `copy`, for an array that nobody else uses: it is copied only if it must go to disk."""
        if not (array.flags.writeable and array.flags.aligned):
            return self.copy(array)
        if any((root := self._roots.get(id(known))) and root() is known for known in (array, array.base)):
            return array  # it is counted already
        if not self._fits(array.nbytes):
            return self._on_disk(array)
        self._roots[id(array)] = ref(array)
        return array

    def take_bytes(self, data: Buffer) -> np.ndarray:
        """Like `take`, for bytes that will only be read."""
        array = np.frombuffer(data, np.uint8)
        return array if self._fits(array.nbytes) else self._on_disk(array)

    def _on_disk(self, array: np.ndarray) -> np.ndarray:
        kept = self._spill(array.nbytes).view(array.dtype)
        np.copyto(kept, array)
        return kept

    def _spill(self, nbytes: int) -> np.ndarray:
        room = -(-nbytes // _ALIGN) * _ALIGN
        with self._lock:
            if room > len(self._tail):  # files grow, because each mapping holds a descriptor
                self._tail = self._map(max(room, min(max(self.spilled_bytes // 4, _FIRST_FILE), _LARGEST_FILE)))
                self._roots[id(self._tail)] = ref(self._tail)
            array, self._tail = self._tail[:nbytes], self._tail[room:]
            self.spilled_bytes += room
        return array

    def _map(self, nbytes: int) -> np.ndarray:
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, and no SIGBUS later
                    os.posix_fallocate(file.fileno(), 0, nbytes)
                else:
                    file.truncate(nbytes)
                return np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)
        except OSError as error:
            raise StoreError(
                f"Cannot spill {nbytes:,} bytes to {self._folder or tempfile.gettempdir()}: {error.strerror}. "
                "Set spill_dir to a folder with room, or raise memory_bytes."
            ) from error
