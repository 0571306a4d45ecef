"""A checkpoint folder as an engine: what `refit pull` installs into."""

import json
import mmap
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from refit.pipeline.contracts.engine import Change, Engine
from refit.pipeline.errors import ConfigError, IntegrityError
from refit.pipeline.geometry.dtypes import DTYPES
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.shard import Shard
from refit.stages.engines.folder_files import WEIGHTS, FolderFiles, disk_errors
from refit.stages.weights.checkpoints import open_checkpoint
from refit.stages.weights.documents import parse_json
from refit.stages.weights.headers import METADATA, HeaderEntry, decode_header, encode_header, header_size
from refit.stages.weights.ties import is_tied_by_config

_MARK = b'{"__metadata__":{"format":"pt","refit.version":'
_VERSION_BYTES = 2048  # room for any name, so that tensors stay where they are from one version to the next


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
        self._starts, self._size = {}, 0
        for name in sorted(schema.names, key=lambda name: -schema.widths[schema.index[name]]):  # so all are aligned
            self._starts[name] = self._size
            self._size += self._nbytes(name)
        longest = len(encode_header(self._entries(schema.ties), {})) + len(_MARK) + _VERSION_BYTES
        self._header_bytes = -(-longest // mmap.PAGESIZE) * mmap.PAGESIZE
        path.unlink(missing_ok=True)
        with path.open("x+b") as file:
            # A full disk must show here: in a write to the map it would be a SIGBUS.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, self._header_bytes + self._size)
            file.truncate(self._header_bytes + self._size)
            self._map = mmap.mmap(file.fileno(), 0)
        data = torch.frombuffer(self._map, dtype=torch.uint8)[self._header_bytes :]
        self.shards = [
            Shard(name, data[self._starts[name] :][: self._nbytes(name)].view(DTYPES[dtype]).reshape(shape))
            for name, dtype, shape in zip(schema.names, schema.dtypes, schema.shapes, strict=True)
        ]

    def copy(self, source: Path) -> bool:
        """Take over the bytes of an earlier spare; on a filesystem that shares extents, none move."""
        header, size = _header_of(source), self._header_bytes + self._size
        with suppress(ValueError, OSError, AttributeError), source.open("rb") as old:
            if len(header) == self._header_bytes and self._entries(()).items() <= decode_header(header)[0].items():
                with self.path.open("r+b") as new:
                    while size and (count := os.copy_file_range(old.fileno(), new.fileno(), size)):
                        size -= count
        self.is_copy = size == 0
        return self.is_copy

    def header(self, version: str, aliases: Iterable[str]) -> bytes:
        label = version if len(json.dumps(version)) < _VERSION_BYTES - 16 else ""
        return encode_header(self._entries(aliases), {"format": "pt", "refit.version": label}, self._header_bytes)

    def finish(self, header: bytes, aliases: Iterable[str]) -> None:
        self._map[: len(header)], self.is_copy = header, False
        self._map.flush()
        with self.path.open("r+b") as file:
            file.seek(len(self._map))
            for alias in aliases:
                start = self._header_bytes + self._starts[self.schema.ties[alias]]
                file.write(memoryview(self._map)[start : start + self._nbytes(alias)])
            file.truncate()
            file.flush()
            os.fsync(file.fileno())

    def _entries(self, aliases: Iterable[str]) -> dict[str, HeaderEntry]:
        starts, end, entries = dict(self._starts), self._size, {}
        for alias in aliases:
            starts[alias], end = end, end + self._nbytes(alias)
        for name, start in starts.items():
            if name == METADATA:
                raise IntegrityError("A safetensors file cannot hold a tensor named '__metadata__'.")
            dtype, shape = self.schema.dtypes[self.schema.index[name]], self.schema.shapes[self.schema.index[name]]
            entries[name] = HeaderEntry(dtype, shape, start, start + self._nbytes(name))
        return entries

    def _nbytes(self, name: str) -> int:
        return int(self.schema.nbytes[self.schema.index[name]])


def _aliases(schema: Schema, files: Mapping[str, bytes]) -> list[str]:
    """The tied names to write out: all but the embedding's, where a config lets the loader tie that again."""
    if "config.json" in files and parse_json(files["config.json"], "config.json").get("tie_word_embeddings", True):
        return sorted(alias for alias, name in schema.ties.items() if not is_tied_by_config(alias, name))
    return sorted(schema.ties)


def _is_ours(folder: FolderFiles) -> bool:
    """Whether `model.safetensors` is one that we wrote, even if it has been cut off since."""
    try:
        with (folder.home / WEIGHTS).open("rb") as file:
            start = file.read(8 + len(_MARK))[8:]
    except FileNotFoundError:
        return False
    return start == _MARK or (folder.was_pulled and _MARK.startswith(start))


def _header_of(path: Path) -> bytes:
    with path.open("rb") as file:
        length = file.read(8)
        return length + file.read(min(header_size(length) - 8, 1 << 28))
