"""The contract of a store: immutable objects under one URI."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from refit.pipeline.errors import FormatError, IntegrityError

T = TypeVar("T")
Buffer: TypeAlias = bytes | bytearray | memoryview | np.ndarray  # arrays are flat, contiguous and uint8

_COMPARE_BYTES = 16 << 20


@dataclass(frozen=True)
class Listed:
    key: str
    size: int
    modified_s: float  # since the epoch, by the store's clock


class Store(Protocol):
    """Keys are relative paths. Every method is thread-safe, ends within a deadline, and raises only our errors.

    A constructor checks its arguments and makes no connection.
    """

    uri: str  # one spelling for each place: it names the run on a control plane
    can_commit: bool  # whether `put` is durable and has one winner, so that the log can live here

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.uri!r})"

    def put(self, key: str, parts: Sequence[Buffer]) -> None:
        """Create `key` from `parts` joined, whole or not at all.

        An existing key with equal bytes is success; with other bytes, `ConflictError`. After `StoreError` the object
        may or may not exist.
        """

    def get(self, key: str, limit: int) -> bytes:
        """The whole object. `MissingError` if there is none; `IntegrityError`, unread, if it is over `limit` bytes."""

    def read_into(self, key: str, offset: int, out: np.ndarray) -> None:
        """Fill `out` from `offset` on. `MissingError` if there is no object; `IntegrityError` if it ends too soon."""

    def size(self, key: str) -> int:
        """`MissingError` if there is no object."""

    def list(self, prefix: str) -> Iterator[Listed]:
        """Every object below the folder `prefix` ("" or ending in "/"), at any depth, in any order."""

    def delete(self, keys: Iterable[str]) -> None:
        """Remove objects; a missing one is success."""

    def sweep(self, older_than_s: float, dry_run: bool = False) -> int:
        """Clear what killed `put` calls left behind (temporary files, open multipart uploads); returns their count."""
        return 0  # as for a store whose `put` leaves nothing behind

    def close(self) -> None:
        """End the connections and threads that the store has."""
        return  # as for a store that has none


class SharedReads:
    """The base of a store whose reads pass through a cache or a relay, either of which may give wrong bytes.

    Its own methods are what holds for a store that has neither.
    """

    @staticmethod
    def of(store: Store) -> "SharedReads":
        return store if isinstance(store, SharedReads) else SharedReads()

    def bypass(self) -> bool:
        """Read from the store itself for a while, because something failed a check. False if that is no change."""
        return False

    def stamp(self, wait_s: float = 0) -> str | None:
        """A relay's answer to "anything new?": text that changes when the history does. None if no relay answers.

        Waits up to `wait_s` for it to differ from the last answer.
        """
        return None


def checked_read(store: Store, read: Callable[[], T]) -> T:
    """Call `read`, which checks what it gets from `store`. Damage is believed only if the store itself gave it."""
    try:
        return read()
    except (IntegrityError, FormatError):
        if not SharedReads.of(store).bypass():
            raise
    return read()


def size_of(*parts: Buffer) -> int:
    return sum(part.nbytes if isinstance(part, np.ndarray | memoryview) else len(part) for part in parts)


def check_key(key: str) -> str:
    """Refuse a key that could leave its store's folder. Keys can come from stored data, which is not trusted."""
    if "\\" in key or not key.isprintable() or not {"", ".", ".."}.isdisjoint(key.split("/")):
        raise IntegrityError(f"{key!r} is not a valid object key: it must be a relative path inside the store.")
    return key


class Joined:
    def __init__(self, parts: Sequence[Buffer]) -> None:
        views = (part.data if isinstance(part, np.ndarray) else memoryview(part) for part in parts)
        self.views = [view.cast("B") for view in views if view.nbytes]
        self._starts = [0, *accumulate(view.nbytes for view in self.views)]
        self.size = self._starts[-1]

    def between(self, start: int, stop: int) -> list[memoryview]:
        """Views of the bytes from `start` up to `stop`, or to the end."""
        pieces, index = [], bisect_right(self._starts, start) - 1
        while index < len(self.views) and self._starts[index] < stop:
            first = self._starts[index]
            pieces.append(self.views[index][max(start - first, 0) : stop - first])
            index += 1
        return pieces

    def equals(self, store: Store, key: str) -> bool:
        """Whether the object `key` holds just these bytes, compared in bounded memory."""
        if store.size(key) != self.size:
            return False
        scratch = np.empty(min(self.size, _COMPARE_BYTES), np.uint8)
        for start in range(0, self.size, _COMPARE_BYTES):
            stored = scratch[: self.size - start]
            store.read_into(key, start, stored)
            if b"".join(self.between(start, start + stored.size)) != stored.tobytes():
                return False
        return True
