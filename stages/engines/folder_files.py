"""The files of a pulled folder: which are ours, and how each is replaced so that no reader sees a part of it."""

import fcntl
import itertools
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from errno import EDQUOT, EFBIG, ENOSPC
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash

from refit.pipeline.errors import ConfigError, ConflictError, FormatError, IntegrityError, RefitError, StoreError
from refit.pipeline.history.keys import TEMPLATES
from refit.stages.weights.documents import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
REPLACED = "replaced-by-refit"
_OWN = ".refit"
_OTHER_FORMS = (f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_FORMAT = 1


class _State(msgspec.Struct):
    format: int = _FORMAT
    hashes: dict[str, list[str]] = {}  # of what we have written, or are about to write, under each name


@contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except RefitError:
        raise
    except OSError as error:
        advice = " It needs room for two copies of the model." * (error.errno in (ENOSPC, EDQUOT, EFBIG))
        raise StoreError(f"Cannot update {path}: {error.strerror}.{advice}") from error


class FolderFiles:
    """A folder that does not exist yet is built under another name, and appears whole.

    A file that we did not write is never deleted: if it has to make way, it moves into `REPLACED`.
    """

    def __init__(self, path: Path) -> None:
        if os.path.lexists(path) and not path.is_dir():
            raise ConfigError(f"{path} is not a folder. Choose another place for the checkpoint.")
        self.path = self.home = path  # `home` is where the files are now
        self._lock: BinaryIO | None = None
        self._state = _State()

    @property
    def spare(self) -> Path:
        return self.home / _OWN / "spare"

    @property
    def was_pulled(self) -> bool:
        return (self.home / _OWN / "state.json").exists()

    def open(self) -> None:
        """Take the folder for this process. The lock ends with the process, however that ends."""
        if self._lock is not None:
            return
        self.home = self.path if self.path.exists() else self.path.with_name(f".{self.path.name[:200]}.refit-new")
        (self.home / _OWN).mkdir(parents=True, exist_ok=True)
        lock = (self.home / _OWN / "lock").open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise ConflictError(
                f"Another `refit pull` is keeping {self.path}. Stop it, or choose another folder."
            ) from None
        self._lock = lock
        with suppress(FileNotFoundError, msgspec.MsgspecError):  # with no record, every file counts as the user's
            self._state = msgspec.json.decode((self.home / _OWN / "state.json").read_bytes(), type=_State)
        if (found := self._state.format) > _FORMAT:
            self.close()
            raise FormatError(
                f"{self.path} was pulled in format {found}; this release reads {_FORMAT}. Upgrade rl-refit."
            )

    def checkpoint(self) -> Path | None:
        """The file that a loader would start from."""
        return next((self.home / name for name in (WEIGHTS, *_OTHER_FORMS) if os.path.lexists(self.home / name)), None)

    def write_documents(self, files: Mapping[str, bytes]) -> None:
        """Config and tokenizer. A version that has none leaves the present ones alone."""
        for name in files:
            if not _is_plain(name) or name in (REPLACED, *_OTHER_FORMS) or name.endswith(".safetensors"):
                raise IntegrityError(f"That version lists the file {name!r}, which is no config or tokenizer file.")
            if "/" in name and (self.home / TEMPLATES).is_symlink():
                raise ConfigError(f"{self.path / TEMPLATES} is a link to another folder. Remove it, or copy that here.")
        wanted = {name: xxhash.xxh3_128_hexdigest(data) for name, data in files.items()}
        known = self._state.hashes
        present = {name: self._hash(name) for name in {*wanted, *known} if _is_plain(name)}
        due = [name for name in wanted if present[name] != wanted[name]]
        foreign = [name for name in due if present[name] is not None and present[name] not in known.get(name, ())]
        if foreign and self.checkpoint() is None:
            raise ConfigError(
                f"{self.path} has a {foreign[0]} of its own, which belongs to no checkpoint. It was left as it is; "
                "choose another folder."
            )
        for name in foreign:
            self._keep(name)
        if due or not self.was_pulled:  # recorded first, so that a restart knows them for ours
            self._record(known | {name: [*known.get(name, ())[-3:], wanted[name]] for name in due})
        for name in due:
            (self.home / name).parent.mkdir(exist_ok=True)
            self._write(self.home / name, files[name])
        for name in known:
            if files and name not in files and present.get(name) in known[name]:
                (self.home / name).unlink()
        if ADAPTER_CONFIG in files:
            self._link_adapter()

    def _link_adapter(self) -> None:
        """PEFT and the engines look for an adapter's weights under another name."""
        link, draft = self.home / ADAPTER_WEIGHTS, self.home / _OWN / "link"
        if link.is_symlink() and link.readlink() == Path(WEIGHTS):
            return
        if os.path.lexists(link):
            self._keep(ADAPTER_WEIGHTS)
        draft.unlink(missing_ok=True)
        draft.symlink_to(WEIGHTS)
        os.replace(draft, link)

    def swap_in(self, foreign: bool) -> None:
        """Make the spare the folder's weights."""
        if foreign and os.path.lexists(self.home / WEIGHTS):
            self._keep(WEIGHTS)
        os.replace(self.spare, self.home / WEIGHTS)
        if self.home != self.path:
            os.rename(self.home, self.path)
            self.home = self.path

    def tidy(self) -> None:
        """Move other forms of the weights out of loaders' way. Never raises; the next update tries again."""
        try:
            for form in (self.home / name for name in _OTHER_FORMS if os.path.lexists(self.home / name)):
                shards = read_json(form).get("weight_map", {}).values() if form.suffix == ".json" else ()
                for name in (*sorted(set(shards) - {WEIGHTS}), form.name):
                    if _is_plain(name) and os.path.lexists(self.home / name):
                        self._keep(name)
                        (self.home / name).unlink()
            for folder in (self.home, self.home.parent):
                with suppress(OSError):
                    _sync(folder)
        except (OSError, RefitError, AttributeError, TypeError) as error:
            logger.warning("%s is up to date, but still holds older weights beside %s: %s", self.path, WEIGHTS, error)

    def close(self) -> None:
        if self._lock is None:
            return
        with suppress(OSError):
            self.spare.unlink(missing_ok=True)
            if self.home != self.path:
                shutil.rmtree(self.home)
            elif not self.was_pulled:
                shutil.rmtree(self.home / _OWN)
        self._lock.close()
        self._lock = None

    def _keep(self, name: str) -> None:
        """Give the user's file a second name that no loader looks for."""
        source, folder = self.home / name, self.home / REPLACED
        if source.is_dir():
            raise ConfigError(f"{source} is a folder, where the checkpoint needs a file. Choose another folder.")
        folder.mkdir(exist_ok=True)
        places = (folder / f"{source.name}.{number}" for number in itertools.count(1))
        kept = next(place for place in places if not os.path.lexists(place))
        if source.is_symlink():
            kept.symlink_to(source.resolve())
        else:
            try:
                os.link(source, kept)
            except OSError:
                shutil.copy2(source, kept)
        logger.warning("%s was not written by refit pull, so it is kept as %s.", source, kept)

    def _hash(self, name: str) -> str | None:
        path = self.home / name
        if path.is_file():
            return xxhash.xxh3_128_hexdigest(path.read_bytes())
        return "not a file" if os.path.lexists(path) else None

    def _record(self, hashes: dict[str, list[str]]) -> None:
        self._write(self.home / _OWN / "state.json", msgspec.json.encode(_State(hashes=hashes)))
        self._state = _State(hashes=hashes)

    def _write(self, path: Path, data: bytes) -> None:
        draft = self.home / _OWN / "draft"
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)


def _is_plain(name: str) -> bool:
    name = name.removeprefix(f"{TEMPLATES}/")
    return bool(name) and name.isprintable() and not name.startswith(".") and "/" not in name


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
