"""A checkpoint folder as an engine: what `refit pull` installs into, and how each of its files is replaced."""

import fcntl
import itertools
import json
import logging
import mmap
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from errno import EDQUOT, EFBIG, ENOSPC
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch
import xxhash

from refit.pipeline.errors import ConfigError, ConflictError, FormatError, IntegrityError, RefitError, StoreError
from refit.pipeline.geometry.tensors import DTYPES, Schema, Shard, listed
from refit.pipeline.history.keys import TEMPLATES
from refit.pipeline.stage import Change, Engine
from refit.stages.backends.weights.checkpoints import open_checkpoint
from refit.stages.backends.weights.documents import ADAPTER_CONFIG, ADAPTER_WEIGHTS, parse_json, read_json
from refit.stages.backends.weights.headers import METADATA, HeaderEntry, decode_header, encode_header, header_size

log = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
REPLACED = "replaced-by-refit"
_STATE_FOLDER = ".refit"
_OTHER_FORMS = (f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_FORMAT = 1
_MARK = b'{"__metadata__":{"format":"pt","refit.version":'
_VERSION_BYTES = 2048  # room for any name, so that tensors stay where they are from one version to the next
_PADDING = b" " * 16  # the least of that room that a name leaves; safetensors itself pads with at most 7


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
        return self.home / _STATE_FOLDER / "spare"

    @property
    def was_pulled(self) -> bool:
        return (self.home / _STATE_FOLDER / "state.json").exists()

    def open(self) -> None:
        """Take the folder for this process. The lock ends with the process, however that ends."""
        if self._lock is not None:
            return
        self.home = self.path if self.path.exists() else self.path.with_name(f".{self.path.name[:200]}.refit-new")
        (self.home / _STATE_FOLDER).mkdir(parents=True, exist_ok=True)
        lock = (self.home / _STATE_FOLDER / "lock").open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise ConflictError(
                f"Another `refit pull` is keeping {self.path}. Stop it, or choose another folder."
            ) from None
        self._lock = lock
        with suppress(FileNotFoundError, msgspec.MsgspecError):  # with no record, every file counts as the user's
            self._state = msgspec.json.decode((self.home / _STATE_FOLDER / "state.json").read_bytes(), type=_State)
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
            state = _State(hashes=known | {name: [*known.get(name, ())[-3:], wanted[name]] for name in due})
            self._write(self.home / _STATE_FOLDER / "state.json", msgspec.json.encode(state))
            self._state = state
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
        link, draft = self.home / ADAPTER_WEIGHTS, self.home / _STATE_FOLDER / "link"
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
            log.warning("%s is up to date, but still holds older weights beside %s: %s", self.path, WEIGHTS, error)

    def close(self) -> None:
        if self._lock is None:
            return
        with suppress(OSError):
            self.spare.unlink(missing_ok=True)
            if self.home != self.path:
                shutil.rmtree(self.home)
            elif not self.was_pulled:
                shutil.rmtree(self.home / _STATE_FOLDER)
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
        log.warning("%s was not written by refit pull, so it is kept as %s.", source, kept)

    def _hash(self, name: str) -> str | None:
        path = self.home / name
        if path.is_file():
            return xxhash.xxh3_128_hexdigest(path.read_bytes())
        return "not a file" if os.path.lexists(path) else None

    def _write(self, path: Path, data: bytes) -> None:
        draft = self.home / _STATE_FOLDER / "draft"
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


class FolderEngine(Engine):
    """Keeps `path` a Hugging Face checkpoint that is whole at every moment.

    An install writes a spare copy of the weights, which one rename then makes `model.safetensors`. Only a single file
    can be swapped that way, so there are no shards. A file that has been swapped in is never written again, because
    readers may have it mapped.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = FolderFiles(Path(path).expanduser().absolute())
        self._spare: _Spare | None = None
        self._due = False  # whether the spare is finished, and differs from the folder's weights

    def shards(self, schema: Schema) -> Sequence[Shard]:
        if self._spare is None or self._spare.schema != schema:
            self._spare = None
            with disk_errors(self._folder.path):
                self._folder.open()
                spare = _Spare(self._folder.spare, schema)
                self._fill(spare)
            self._spare = spare
        return self._spare.shards

    def refresh(self, change: Change) -> None:
        spare, folder, self._due = self._spare, self._folder, False
        if change.version is None or spare is None:
            return
        files = change.files()
        aliases = _aliases(spare.schema, files)
        header = spare.header(change.version, aliases)
        with disk_errors(folder.path):
            folder.write_documents(files)
            unchanged = not change.names and spare.is_copy and header == _header_of(folder.home / WEIGHTS)
            if not unchanged or folder.home != folder.path:
                spare.finish(header, aliases)
                self._due = True

    def resume(self) -> None:
        """The swap comes here because no undo can follow, which would write into the folder's own file."""
        if self._due:
            self._spare, self._due = None, False
            with disk_errors(self._folder.path):
                self._folder.swap_in(foreign=not _is_ours(self._folder))
        if _is_ours(self._folder):
            self._folder.tidy()

    def close(self) -> None:
        self._spare = None
        self._folder.close()

    def _fill(self, spare: "_Spare") -> None:
        """Start from what the folder holds. The subscriber finds out by digests which version that is, if any."""
        found = self._folder.checkpoint()
        ours = _is_ours(self._folder)
        if found is None or (ours and spare.copy(found)):
            return
        try:
            tensors = open_checkpoint(found)[0]
        except IntegrityError:
            if ours:  # damaged, so fetched anew
                return
            raise
        schema = spare.schema
        wanted = {shard.name: shard.tensor for shard in spare.shards}
        faults = [f"{name!r} is not in that version" for name in tensors if name not in schema.index]
        for name, tensor in wanted.items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                faults.append(f"{name!r} is missing there, or has another shape")
        if faults:
            raise ConfigError(
                f"{self._folder.path} holds a checkpoint of another model: {listed(faults, 3)}. It was left as it is; "
                "choose another folder."
            )
        for name, tensor in wanted.items():
            if tensors[name].dtype == tensor.dtype:
                tensor.copy_(tensors[name])


class _Spare:
    """A safetensors file in the making. Tied names go at its end, if a loader needs them written out."""

    def __init__(self, path: Path, schema: Schema) -> None:
        self.path, self.schema, self.is_copy = path, schema, False
        self._places = self._entries(())
        longest = len(encode_header(self._entries(schema.ties), {})) + len(_MARK) + _VERSION_BYTES
        self._header_bytes = -(-longest // mmap.PAGESIZE) * mmap.PAGESIZE
        path.unlink(missing_ok=True)
        with path.open("x+b") as file:
            # A full disk must show here: in a write to the map it would be a SIGBUS.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, self._header_bytes + schema.total_bytes)
            file.truncate(self._header_bytes + schema.total_bytes)
            self._map = mmap.mmap(file.fileno(), 0)
        data = torch.frombuffer(self._map, dtype=torch.uint8)[self._header_bytes :]
        tensors = {n: data[e.start : e.end].view(DTYPES[e.dtype]).reshape(e.shape) for n, e in self._places.items()}
        self.shards = [Shard(name, tensors[name]) for name in schema.names]

    def copy(self, source: Path) -> bool:
        """Take over the bytes of an earlier spare; on a filesystem that shares extents, none move."""
        header, size = _header_of(source), len(self._map)
        with suppress(ValueError, OSError, AttributeError), source.open("rb") as old:
            if len(header) == self._header_bytes and self._places.items() <= decode_header(header)[0].items():
                with self.path.open("r+b") as new:
                    while size and (count := os.copy_file_range(old.fileno(), new.fileno(), size)):
                        size -= count
        self.is_copy = size == 0
        return self.is_copy

    def header(self, version: str, aliases: Iterable[str]) -> bytes:
        label = version if len(json.dumps(version)) < _VERSION_BYTES - len(_PADDING) else ""
        return encode_header(self._entries(aliases), {"format": "pt", "refit.version": label}, self._header_bytes)

    def finish(self, header: bytes, aliases: Iterable[str]) -> None:
        self._map[: len(header)], self.is_copy = header, False
        self._map.flush()
        with self.path.open("r+b") as file:
            file.seek(len(self._map))
            for alias in aliases:
                _, _, start, end = self._places[self.schema.ties[alias]]
                file.write(memoryview(self._map)[self._header_bytes :][start:end])
            file.truncate()
            file.flush()
            os.fsync(file.fileno())

    def _entries(self, aliases: Iterable[str]) -> dict[str, HeaderEntry]:
        schema, end, entries = self.schema, 0, {}
        widest_first = sorted(schema.names, key=lambda name: -schema.widths[schema.index[name]])  # so all are aligned
        for name in (*widest_first, *aliases):
            if name == METADATA:
                raise IntegrityError("A safetensors file cannot hold a tensor named '__metadata__'.")
            at = schema.index[name]
            start, end = end, end + int(schema.nbytes[at])
            entries[name] = HeaderEntry(schema.dtypes[at], schema.shapes[at], start, end)
        return entries


def _aliases(schema: Schema, files: Mapping[str, bytes]) -> list[str]:
    """The tied names to write out: all but the embedding's, where a config lets the loader tie that again."""
    if "config.json" in files and parse_json(files["config.json"], "config.json").get("tie_word_embeddings", True):
        return sorted(alias for alias, name in schema.ties.items() if not re.search("emb|lm_head|wte", alias + name))
    return sorted(schema.ties)


def _is_ours(folder: FolderFiles) -> bool:
    """Whether `model.safetensors` is one that we wrote, even if it has been damaged or cut off since.

    A tool that saves the weights again may keep our metadata, but does not keep the room that we leave in the header.
    """
    try:
        header = _header_of(folder.home / WEIGHTS)
    except FileNotFoundError:
        return False
    start = header[8 : 8 + len(_MARK)]
    if len(header) < max(header_size(header), 8):
        return start == _MARK or (folder.was_pulled and _MARK.startswith(start))
    return start == _MARK and header.endswith(_PADDING)


def _header_of(path: Path) -> bytes:
    with path.open("rb") as file:
        length = file.read(8)
        return length + file.read(min(header_size(length) - 8, 1 << 28))
