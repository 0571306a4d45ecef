"""One foreign version: a folder with an index and safetensors shards. What is read is not trusted."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, TypeVar

import msgspec

from refit.pipeline.errors import FormatError, IntegrityError
from refit.pipeline.geometry.dtypes import DTYPES
from refit.pipeline.history.keys import INDEX
from refit.pipeline.history.manifest import MAX_DOCUMENT_BYTES, MAX_MODEL_BYTES
from refit.pipeline.store import Listed, Store
from refit.stages.weights.headers import stored_header

ENCODINGS, CHECKSUMS = ("xor", "overwrite"), ("adler32", "xxh3-128", "blake3")
SLIME_FOLDER = re.compile(r"weight_v([0-9]{1,15})")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Stored:
    """A version as its folder describes it. A version with no folder is the seed."""

    name: str
    folder: str | None = None
    base: str | None = None  # None for a whole version
    encoding: str | None = None
    checksum: str | None = None
    stamp: tuple[Listed, ...] = ()  # differs if the folder is written anew, as slime does when it restarts
    number: int = 0
    damage: str | None = None  # why it cannot be read; it then hides no other version

    @property
    def identity(self) -> object:
        return self.folder, self.stamp

    @property
    def indexed(self) -> bool:
        return any(listed.key.endswith(INDEX) for listed in self.stamp)


@dataclass(frozen=True)
class Span:
    """An entry of a shard."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the object
    size: int
    checksum: str | None


class _Metadata(msgspec.Struct):
    version: str | int | None = None
    base_version: str | int | None = None
    delta_encoding: str | None = None
    compression_format: str | None = None
    checksum_format: str | None = None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: _Metadata | None = None


def folder_name(folder: str) -> str:
    slime = SLIME_FOLDER.fullmatch(folder)
    return slime[1] if slime else folder


def describe(store: Store, index: Listed) -> Stored:
    folder = index.key.removesuffix(f"/{INDEX}")
    try:
        said = _read_index(store, folder).metadata or _Metadata()
        if said.delta_encoding is None:
            return Stored(folder_name(folder), folder, checksum=said.checksum_format, stamp=(index,))
        if said.version is None or said.base_version is None or said.checksum_format is None:
            raise IntegrityError(
                f"{store.uri}/{index.key} is a delta without version, base_version or checksum_format."
            )
    except IntegrityError as error:
        return Stored(folder_name(folder), folder, stamp=(index,), damage=str(error))
    encoding = said.delta_encoding + ("" if said.compression_format == "zstd" else f" in {said.compression_format}")
    return Stored(str(said.version), folder, str(said.base_version), encoding, said.checksum_format, (index,))


def check_readable(version: Stored, uri: str) -> None:
    if version.damage:
        raise IntegrityError(version.damage)
    for what, found, known in (("encoding", version.encoding, ENCODINGS), ("checksum", version.checksum, CHECKSUMS)):
        if found is not None and found not in known:
            raise FormatError(
                f"{uri}/{version.folder} has the {what} {found!r}; this release reads {', '.join(known)}."
            )


def shards_of(store: Store, version: Stored) -> Mapping[str, list[str] | None]:
    """The key of each shard, with the tensors to take from it; None means all."""
    if not version.indexed:
        return {listed.key: None for listed in version.stamp}
    shards: dict[str, Any] = {}
    for name, file in _read_index(store, str(version.folder)).weight_map.items():
        if "/" in file or not file.endswith(".safetensors"):
            raise IntegrityError(f"{store.uri}/{version.folder}/{INDEX} names {file!r}, which is no shard beside it.")
        shards.setdefault(f"{version.folder}/{file}", []).append(name)
    return shards


def spans_of(store: Store, key: str, names: list[str] | None, version: Stored) -> list[Span]:
    """A shard's entries, in the order of their bytes."""
    where, size = f"{store.uri}/{key}", store.size(key)
    try:
        entries, checksums, start = stored_header(store, key, size)
    except ValueError as error:
        raise IntegrityError(f"{where} is damaged: {error}.") from None
    spans = []
    for name in entries if names is None else names:
        if name not in entries or (version.checksum and name not in checksums):
            raise IntegrityError(f"{where} lacks {name!r} or its checksum, though the index lists it there.")
        dtype, shape, first, end = entries[name]
        if dtype not in DTYPES:
            raise FormatError(f"{where} has {name!r} in the dtype {dtype!r}, which this release does not know.")
        if prod(length or 1 for length in shape) > MAX_MODEL_BYTES:
            raise IntegrityError(f"{where} is damaged: {name!r} has the shape {shape}.")
        if end - first != prod(shape) * DTYPES[dtype].itemsize or start + end > size:
            raise IntegrityError(f"{where} is cut off or damaged: the bytes of {name!r} are not all there.")
        spans.append(Span(name, dtype, shape, start + first, end - first, checksums.get(name)))
    if sum(span.size for span in spans) > size:
        raise IntegrityError(f"{where} is damaged: its entries overlap.")
    return sorted(spans, key=lambda span: span.start)


def _read_index(store: Store, folder: str) -> _Index:
    key = f"{folder}/{INDEX}"
    return _decode(store.get(key, MAX_DOCUMENT_BYTES).removeprefix(b"\xef\xbb\xbf"), _Index, f"{store.uri}/{key}")


def _decode(data: Any, kind: type[_T], where: str) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise IntegrityError(f"{where} is damaged: {error}.") from None
