"""A folder through which the processes of one host share their downloads.

A process that lacks some bytes claims them with a file, downloads them into it and renames it. Others wait for the
rename. The holder touches its claims all the while, so one that was killed or frozen loses them after a few seconds.
"""

import errno
import fcntl
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from refit.pipeline.errors import ConfigError, log, whole_number
from refit.pipeline.runtime.threads import Latch

_BLOCK = 64 << 10  # a reader of a few bytes checks only the blocks that they lie in
_NAME = re.compile(r"([0-9]{1,19})-([0-9]{1,19})(\.[0-9a-f]+)?")

Span = tuple[int, int]  # the first byte, and the end

_FOLDER = "refit-cache-1"  # a release that stores extents differently takes another
_STALE_S = 3.0  # a claim that was not touched for so long, or a lock held for so long, has lost its process
_REST_S = 10.0  # how long a cache that failed is left alone
_MOST_FILES = 16384  # each file counts as this share of the limit at least, which bounds the time of an eviction


@dataclass(frozen=True)
class Extent:
    """A file named `START-STOP`. While a process is still downloading it, it is a claim, and has a suffix."""

    path: Path
    start: int
    stop: int
    is_claim: bool

    def write(self, data: np.ndarray) -> None:
        with open(self.path, "r+b") as file:
            file.write(data.data)
            file.write(self._sums(data, range(len(data) // _BLOCK + 1), len(data)))
            file.truncate()

    def read(self, span: Span | None = None) -> np.ndarray | None:
        """The object's bytes in `span`, or all that the file has. None if the file is damaged."""
        with open(self.path, "rb") as file:
            total = os.fstat(file.fileno()).st_size
            size = total - 8 * ((total - 8) // (_BLOCK + 8) + 1)
            start, stop = (span[0] - self.start, span[1] - self.start) if span else (0, size)
            if total < 8 or stop > size:
                return None
            blocks = range(start // _BLOCK, max(stop - 1, 0) // _BLOCK + 1)
            first = file.seek(blocks.start * _BLOCK)
            data = np.frombuffer(file.read(min(blocks.stop * _BLOCK, size) - first), np.uint8)
            file.seek(size + 8 * blocks.start)
            sound = file.read(8 * len(blocks)) == self._sums(data, blocks, size)
        return data[start - first : stop - first] if sound else None

    def _sums(self, data: np.ndarray, blocks: range, size: int) -> bytes:
        """Seeded with the file's place and size, so that a file which was swapped or cut off is damaged too."""
        seed = xxhash.xxh3_64_intdigest(f"{self.path.parent.name} {self.start} {size}".encode())
        return b"".join(
            xxhash.xxh3_64_digest(data[at * _BLOCK : (at + 1) * _BLOCK].data, seed ^ block)
            for at, block in enumerate(blocks)
        )


def extents_in(folder: Path) -> list[Extent]:
    try:
        found = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [Extent(folder / name[0], int(name[1]), int(name[2]), bool(name[3])) for name in found]


def file_bytes(size: int) -> int:
    return size + 8 * (size // _BLOCK + 1)


def without(spans: list[Span], covered: Iterable[Span]) -> list[Span]:
    for low, high in covered:
        parts = (part for start, stop in spans for part in ((start, min(stop, low)), (max(start, high), stop)))
        spans = [(start, stop) for start, stop in parts if start < stop]
    return spans


class HostCache:
    """Holds at most `limit_bytes`, and drops the oldest files first. Whatever goes wrong with it, a read still works.

    A `name` must always stand for the same bytes. Another process's download is waited for at most `patience_s`.
    """

    def __init__(self, folder: str | os.PathLike[str], limit_bytes: int, patience_s: float) -> None:
        self.limit_bytes = whole_number("cache_bytes", limit_bytes, 1 << 16)
        self._root, self._patience_s = Path(folder).expanduser().absolute() / f"{_FOLDER}-{os.geteuid()}", patience_s
        try:
            os.close(self._open_ledger())
        except OSError as error:
            raise ConfigError(f"cache_dir={folder} cannot be used: {error.strerror}.") from None
        self._turn = threading.Lock()  # of this process's threads at the ledger
        self._resting_until = 0.0

    def read_into(self, name: str, offset: int, out: np.ndarray, download: Callable[[int, np.ndarray], None]) -> None:
        """Fill `out` from `offset` on, calling `download` for the parts that no process has or is fetching."""

        def load(extent: Extent, span: Span) -> bool:
            if (data := extent.read(span)) is not None:
                out[span[0] - offset : span[1] - offset] = data
            return data is not None

        def fetch(span: Span) -> np.ndarray:
            download(span[0], part := out[span[0] - offset : span[1] - offset])
            return part

        self._gather(self._folder(name), (offset, offset + len(out)), load, fetch)

    def get(self, name: str, limit: int, download: Callable[[], bytes]) -> bytes:
        """A whole object of at most `limit` bytes. It is kept apart from ranges, as only it tells its own length."""
        found = b""

        def load(extent: Extent, _: Span) -> bool:
            nonlocal found
            data = extent.read()
            found = b"" if data is None else data.tobytes()
            return data is not None and len(found) <= limit

        def fetch(_: Span) -> np.ndarray:
            nonlocal found
            return np.frombuffer(found := download(), np.uint8)

        self._gather(self._folder(name, whole=True), (0, 1), load, fetch, limit)
        return found

    def drop(self, name: str) -> None:
        with suppress(OSError):
            for extent in extents_in(self._folder(name)) + extents_in(self._folder(name, whole=True)):
                extent.path.unlink(missing_ok=True)

    def _folder(self, name: str, whole: bool = False) -> Path:
        return self._root / xxhash.xxh3_128_hexdigest(f"{whole} {name}".encode(errors="replace"))

    def _gather(
        self,
        folder: Path,
        wanted: Span,
        load: Callable[[Extent, Span], bool],
        fetch: Callable[[Span], np.ndarray],
        size: int | None = None,
    ) -> None:
        """Take each part of `wanted` from a file, from another process's download, or from one of our own."""
        missing, start, claim = [wanted], time.monotonic(), None
        while missing and time.monotonic() >= self._resting_until and time.monotonic() - start < self._patience_s:
            try:
                extents = [each for each in extents_in(folder) if each.start < wanted[1] and each.stop > wanted[0]]
                missing = _load(extents, missing, load)
                gaps = without(missing, ((each.start, each.stop) for each in extents if _is_downloading(each)))
                if gaps:
                    claim = self._claim(folder, gaps[0], gaps[0][1] - gaps[0][0] if size is None else size)
            except _NoRoom:
                break
            except OSError as error:
                self._rest(error)
                break
            if claim:
                self._fill(claim, fetch)
                missing, claim = without(missing, gaps[:1]), None
            elif missing:
                time.sleep(min(0.002 + (time.monotonic() - start) / 20, 0.05))
        for span in missing:
            fetch(span)

    def _claim(self, folder: Path, span: Span, size: int) -> Extent | None:
        """None if another process has come first."""
        with self._ledger() as ledger:
            for other in extents_in(folder):
                if other.start < span[1] and other.stop > span[0] and (not other.is_claim or _is_downloading(other)):
                    return None
            self._make_room(ledger, self._charge(file_bytes(size)))
            folder.mkdir(exist_ok=True)
            claim = Extent(folder / f"{span[0]}-{span[1]}.{secrets.token_hex(4)}", *span, is_claim=True)
            with open(claim.path, "xb") as file:
                file.truncate(file_bytes(size))  # so that an eviction counts it
        return claim

    def _fill(self, claim: Extent, fetch: Callable[[Span], np.ndarray]) -> None:
        """Keep the claim alive during the download. Afterwards it has been renamed, or is deleted."""
        ended = Latch()

        def touch() -> None:
            while not ended.wait(_STALE_S / 6):
                with suppress(OSError):
                    os.utime(claim.path)

        try:
            threading.Thread(target=touch, name="refit-cache", daemon=True).start()
            data = fetch((claim.start, claim.stop))
            try:
                claim.write(data)
                claim.path.rename(claim.path.with_suffix(""))
            except FileNotFoundError:  # this process was frozen, and another took the claim away
                pass
            except OSError as error:
                self._rest(error)
        finally:
            ended.set()
            with suppress(OSError):
                claim.path.unlink()

    def _open_ledger(self) -> int:
        """Each user has a folder that is closed to others, since the store that it copies may be private."""
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        if self._root.lstat().st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, f"{self._root} belongs to another user")
        return os.open(self._root / "ledger", os.O_RDWR | os.O_CREAT, 0o666)

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        """The file that counts the bytes in use, locked. Claims are made one at a time under this lock."""
        with self._turn:
            descriptor, deadline = self._open_ledger(), time.monotonic() + _STALE_S
            try:
                while True:
                    with suppress(BlockingIOError):
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    if time.monotonic() > deadline or time.monotonic() < self._resting_until:
                        self._rest(error := TimeoutError(0, "another process does not release its lock"))
                        raise error
                    time.sleep(0.001)
                yield descriptor
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, if a forked child has the descriptor
                os.close(descriptor)

    def _make_room(self, ledger: int, nbytes: int) -> None:
        if nbytes > self.limit_bytes // 2:
            raise _NoRoom
        counted = os.pread(ledger, 20, 0)
        used = int(counted) if len(counted) == 20 and counted.isdigit() else self.limit_bytes
        if used + nbytes > self.limit_bytes:
            used = self._evict(min(self.limit_bytes * 7 // 8, self.limit_bytes - nbytes))
        fits = used + nbytes <= self.limit_bytes
        os.pwrite(ledger, b"%020d" % (used + nbytes * fits), 0)
        if not fits:  # downloads in progress fill it
            raise _NoRoom

    def _evict(self, down_to: int) -> int:
        """Delete the oldest files until at most `down_to` bytes are in use. Gives the bytes that are."""
        folders, files = list(self._root.iterdir()), []
        for extent in (extent for folder in folders for extent in extents_in(folder)):
            with suppress(FileNotFoundError):  # a claim that has just been renamed
                files.append((extent.path.stat(), extent))
        used = sum(self._charge(status.st_size) for status, _ in files)
        for status, extent in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if used > down_to and not _is_downloading(extent):
                extent.path.unlink(missing_ok=True)
                used -= self._charge(status.st_size)
        for folder in folders:
            with suppress(OSError):  # it is not empty
                folder.rmdir()
        return used

    def _charge(self, nbytes: int) -> int:
        return max(nbytes + 8192, self.limit_bytes // _MOST_FILES)  # a last page, and one for the folder

    def _rest(self, error: OSError) -> None:
        if time.monotonic() >= self._resting_until:
            self._resting_until = time.monotonic() + _REST_S
            log.warning("Reading without the cache in %s for %g s: %s.", self._root.parent, _REST_S, error.strerror)


class _NoRoom(Exception):
    """The bytes are read without being kept."""


def _load(extents: list[Extent], missing: list[Span], load: Callable[[Extent, Span], bool]) -> list[Span]:
    """Gives what is still missing. A damaged file is deleted, so that its bytes are fetched again."""
    for extent in (each for each in extents if not each.is_claim):
        overlaps = ((max(start, extent.start), min(stop, extent.stop)) for start, stop in missing)
        with suppress(FileNotFoundError):  # it has just been evicted
            if all(load(extent, span) for span in overlaps if span[0] < span[1]):
                missing = without(missing, [(extent.start, extent.stop)])
            else:
                log.warning("%s is damaged, and is fetched again.", extent.path)
                extent.path.unlink()
    return missing


def _is_downloading(extent: Extent) -> bool:
    """Whether it is a live process's claim. One that its process has lost is deleted."""
    if not extent.is_claim:
        return False
    with suppress(FileNotFoundError):  # it has just been renamed, which the next look will show
        if abs(time.time() - extent.path.stat().st_mtime) > _STALE_S:
            extent.path.unlink()
            return False
    return True
