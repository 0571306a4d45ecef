"""A store in a local or shared folder."""

import errno
import os
import stat
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from io import BufferedReader, FileIO
from pathlib import Path

import numpy as np

from refit.pipeline.addresses import local_path
from refit.pipeline.errors import ConflictError, IntegrityError, MissingError, StoreError
from refit.pipeline.store import Buffer, Joined, Listed, Store, check_key

_TEMPORARY = ".refit-put-"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_ATTEMPTS = 20
_ADVICE = {
    errno.ENOSPC: " Free some space, or set retention.keep.",
    errno.EDQUOT: " Free some space, or set retention.keep.",
    errno.EACCES: " Check the folder's owner and permissions.",
    errno.EROFS: " Only subscribers can use a read-only folder.",
}


class DirectoryStore(Store):
    """Objects are files. One appears by a hard link to a finished temporary file, which has one winner on NFS too.

    Every path is walked one folder at a time and no symbolic link below the top is followed, so nothing outside the
    folder is read, written or deleted. `fsync=False` gives up durability across a power cut.
    """

    can_commit = True

    def __init__(self, uri: str | os.PathLike[str], fsync: bool = True) -> None:
        self.uri = self.path = local_path(os.fspath(uri))
        self.fsync = fsync

    @cached_property
    def is_local(self) -> bool:
        """Whether the folder is on a block device, and so is cached by this host. A network filesystem is not."""
        existing = next(path for path in (Path(self.path), *Path(self.path).parents) if os.path.exists(path))
        device = os.stat(existing).st_dev
        return os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")

    def put(self, key: str, parts: Sequence[Buffer]) -> None:
        *folders, name = check_key(key).split("/")
        if name.startswith(_TEMPORARY):
            raise IntegrityError(f"{key!r} is not a valid object key: {_TEMPORARY} starts our temporary files.")
        data = Joined(parts)
        with self._errors("write", key):
            for _ in range(_ATTEMPTS):
                # A `delete` elsewhere may prune a folder between our opening it and our writing in it.
                with suppress(FileNotFoundError), self._folder(folders, create=True) as folder:
                    if not self._create(folder, name, data) and not self._holds(key, data):
                        raise ConflictError(f"{self.path}/{key} already exists with other bytes; it was left as is.")
                    self._sync(folder)
                    return
            raise OSError(errno.ENOENT, "its folder cannot be made, or keeps being removed")

    def get(self, key: str, limit: int) -> bytes:
        with self._open(key) as (file, size):
            if size > limit:
                raise IntegrityError(f"{self.path}/{key} has {size} bytes; at most {limit} were expected.")
            return file.read(size)

    def read_into(self, key: str, offset: int, out: np.ndarray) -> None:
        with self._open(key) as (file, size):
            end = offset + out.nbytes
            if not 0 <= offset <= end <= size or file.seek(offset) + file.readinto(out.data) < end:
                raise IntegrityError(f"{self.path}/{key} is cut off: it has {size} bytes, and {end} were expected.")

    def size(self, key: str) -> int:
        with self._open(key) as (_, size):
            return size

    def list(self, prefix: str) -> Iterator[Listed]:
        return (item for item in self._files(prefix) if not _is_temporary(item.key))

    def delete(self, keys: Iterable[str]) -> None:
        parents = set()
        for key in keys:
            *folders, name = check_key(key).split("/")
            with self._errors("delete", key), suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                with self._folder(folders) as folder:
                    os.unlink(name, dir_fd=folder)
                parents.add(tuple(folders))
        for parent in parents:
            with suppress(OSError):  # the first folder that is not empty ends it
                for depth in reversed(range(len(parent))):
                    with self._folder(parent[:depth]) as folder:
                        os.rmdir(parent[depth], dir_fd=folder)

    def sweep(self, older_than_s: float, dry_run: bool = False) -> int:
        cutoff = time.time() - older_than_s
        stale = [item.key for item in self._files("") if _is_temporary(item.key) and item.modified_s <= cutoff]
        if not dry_run:
            self.delete(stale)
        return len(stale)

    def _create(self, folder: int, name: str, data: Joined) -> bool:
        """False if the name is taken."""
        temporary = _TEMPORARY + uuid.uuid4().hex
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                file.writelines(data.views)
                file.flush()
                self._sync(descriptor)
            try:
                os.link(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise OSError(error.errno, "this filesystem has no hard links; for a bucket, use s3://") from None
                raise
            return True
        finally:
            with suppress(OSError):  # `sweep` finds what stays
                os.unlink(temporary, dir_fd=folder)

    def _holds(self, key: str, data: Joined) -> bool:
        try:
            return data.equals(self, key)
        except MissingError:  # a folder has the name
            return False

    def _sync(self, descriptor: int) -> None:
        try:
            if self.fsync:
                os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some filesystems cannot sync a folder
                raise

    @contextmanager
    def _open(self, key: str) -> Iterator[tuple[BufferedReader, int]]:
        *folders, name = check_key(key).split("/")
        with self._errors("read", key):
            try:
                with self._folder(folders) as folder:
                    # O_NONBLOCK: opening a named pipe would wait for ever.
                    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            except (FileNotFoundError, NotADirectoryError):
                raise MissingError(f"{self.path}/{key} does not exist.") from None
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    raise MissingError(f"{self.path}/{key} is not a file.")
                # This reader goes on after a short read, and with so small a buffer it reads nothing ahead.
                yield BufferedReader(FileIO(descriptor, closefd=False), 1), status.st_size
            finally:
                os.close(descriptor)

    @contextmanager
    def _folder(self, names: Sequence[str], create: bool = False) -> Iterator[int]:
        """An open folder. Opening it anew for each call also makes an NFS client drop what it cached of it."""
        folder = self._top(create)
        try:
            for name in names:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                        self._sync(folder)
                try:
                    child = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
                except NotADirectoryError:
                    if stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
                        raise OSError(errno.ELOOP, "symbolic link") from None
                    raise
                parent, folder = folder, child  # first, so that an interrupt cannot have it closed twice
                os.close(parent)
            yield folder
        finally:
            os.close(folder)

    def _top(self, create: bool) -> int:
        try:
            return os.open(self.path, _FOLDER)
        except NotADirectoryError:
            raise StoreError(f"uri={self.uri} must be a folder, but it is a file or lies below one.") from None
        except FileNotFoundError:
            if not create:
                raise
        os.makedirs(self.path, exist_ok=True)
        with suppress(PermissionError):  # the parent may be one that we can write but not read
            parent = os.open(os.path.dirname(self.path), _FOLDER)
            try:
                self._sync(parent)
            finally:
                os.close(parent)
        return os.open(self.path, _FOLDER)

    def _files(self, prefix: str) -> Iterator[Listed]:
        pending = [check_key(prefix.removesuffix("/")).split("/") if prefix else []]
        while pending:
            names = pending.pop()
            with (
                self._errors("list", "/".join(names)),
                suppress(FileNotFoundError, NotADirectoryError),
                self._folder(names) as folder,
                os.scandir(folder) as entries,
            ):
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append([*names, entry.name])
                    elif entry.is_file(follow_symlinks=False):
                        with suppress(FileNotFoundError):
                            status = entry.stat(follow_symlinks=False)
                            yield Listed("/".join([*names, entry.name]), status.st_size, status.st_mtime)

    @contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise IntegrityError(
                    f"{self.path}/{key} is, or lies below, a symbolic link. A store follows none, because it could "
                    "lead out of the folder: put the file itself there."
                ) from None
            if error.errno == errno.ESTALE and verb == "read":  # how NFS says that another host has deleted it
                raise MissingError(f"{self.path}/{key} was removed while it was being read.") from error
            advice = _ADVICE.get(error.errno or 0, "")
            raise StoreError(f"Cannot {verb} {self.path}/{key}: {error.strerror}.{advice}") from error


def _is_temporary(key: str) -> bool:
    return key.rpartition("/")[2].startswith(_TEMPORARY)
