"""The versions that another tool has stored: which exist, in what order, and each one's index and shards.

What is read is not trusted.
"""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import msgspec

from refit.pipeline.errors import ConfigError, FormatError, IntegrityError, MissingError, StoreError
from refit.pipeline.geometry.tensors import DTYPES
from refit.pipeline.history.format import MAX_DOCUMENT_BYTES, MAX_MODEL_BYTES
from refit.pipeline.history.keys import INDEX, ROOT
from refit.pipeline.stage import Context
from refit.pipeline.store import Listed, Store
from refit.stages.backends.weights.headers import stored_header

ENCODINGS, CHECKSUMS = ("xor", "overwrite"), ("adler32", "xxh3-128", "blake3")
SLIME_FOLDER = re.compile(r"weight_v([0-9]{1,15})")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,15})")
_SHARD = re.compile(r".*-([0-9]+)-of-([0-9]+)\.safetensors")


@dataclass(frozen=True)
class Stored:
    """A version as its folder describes it. A version with no folder is the seed."""

    name: str
    folder: str | None = None
    base: str | None = None  # None for a full version
    encoding: str | None = None
    checksum: str | None = None
    stamp: tuple[Listed, ...] = ()  # differs if the folder is written anew, as slime does when it restarts
    number: int = 0
    damage: str | None = None  # why it cannot be read; it then hides no other version

    @property
    def identity(self) -> object:
        return self.folder, self.stamp


@dataclass(frozen=True)
class ShardEntry:
    """A tensor, or its delta, in a safetensors file."""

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
    if not any(listed.key.endswith(INDEX) for listed in version.stamp):
        return {listed.key: None for listed in version.stamp}
    shards: dict[str, Any] = {}
    for name, file in _read_index(store, str(version.folder)).weight_map.items():
        if "/" in file or not file.endswith(".safetensors"):
            raise IntegrityError(f"{store.uri}/{version.folder}/{INDEX} names {file!r}, which is no shard beside it.")
        shards.setdefault(f"{version.folder}/{file}", []).append(name)
    return shards


def entries_of(store: Store, key: str, names: list[str] | None, version: Stored) -> list[ShardEntry]:
    """A shard's entries, in the order of their bytes."""
    where, size = f"{store.uri}/{key}", store.size(key)
    try:
        header, checksums, start = stored_header(store, key, size)
    except ValueError as error:
        raise IntegrityError(f"{where} is damaged: {error}.") from None
    entries = []
    for name in header if names is None else names:
        if name not in header or (version.checksum and name not in checksums):
            raise IntegrityError(f"{where} lacks {name!r} or its checksum, though the index lists it there.")
        dtype, shape, first, end = header[name]
        if dtype not in DTYPES:
            raise FormatError(f"{where} has {name!r} in the dtype {dtype!r}, which this release does not know.")
        if prod(length or 1 for length in shape) > MAX_MODEL_BYTES:
            raise IntegrityError(f"{where} is damaged: {name!r} has the shape {shape}.")
        if end - first != prod(shape) * DTYPES[dtype].itemsize or start + end > size:
            raise IntegrityError(f"{where} is cut off or damaged: the bytes of {name!r} are not all there.")
        entries.append(ShardEntry(name, dtype, shape, start + first, end - first, checksums.get(name)))
    if sum(entry.size for entry in entries) > size:
        raise IntegrityError(f"{where} is damaged: its entries overlap.")
    return sorted(entries, key=lambda entry: entry.start)


def _read_index(store: Store, folder: str) -> _Index:
    key = f"{folder}/{INDEX}"
    try:
        return msgspec.json.decode(store.get(key, MAX_DOCUMENT_BYTES).removeprefix(BOM_UTF8), type=_Index)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise IntegrityError(f"{store.uri}/{key} is damaged: {error}.") from None


@dataclass(frozen=True)
class ServerRecord:
    """What a ModelExpress server knows of a version."""

    uri: str  # of its index
    key: str | None  # of that, if it is in this store
    ready: bool
    seed: bool  # then nothing is stored there


class Listing:
    """`seed_id` is the seed's, where that is not plain. A ModelExpress server is asked too, if there is one."""

    def __init__(self, context: Context, seed_id: str | None) -> None:
        self.store, self._context, self._seed_id = context.store, context, seed_id
        self.versions: list[Stored] = []  # oldest first
        self.sizes: Counter[str | None] = Counter()  # of each folder's objects
        self._described: dict[Listed, Stored] = {}
        self._named: dict[str, Stored] = {}
        self._indexes: dict[str, Listed] = {}
        self._ids: dict[object, str] = {}  # from the server: a full version's index does not say its id

    def refresh(self) -> None:
        objects = list(self.store.list(""))
        if any(listed.key.startswith(ROOT) for listed in objects):  # our own, caught in its first commit
            objects = []
        self.sizes = Counter()
        for listed in objects:
            self.sizes[listed.key.rpartition("/")[0]] += listed.size
        self._indexes = {listed.key: listed for listed in objects if listed.key.endswith(f"/{INDEX}")}
        # Deeper folders may be other runs, and are read only when a server points to them.
        indexes = [listed for key, listed in self._indexes.items() if key.count("/") == 1]
        new = [index for index in indexes if index not in self._described]
        described = self._context.workers.map_io(partial(describe, self.store), new)
        known = self._described | dict(zip(new, described, strict=True))
        self._described = {index: known[index] for index in indexes if not known[index].damage}
        found = [*(known[index] for index in indexes), *self._unindexed(objects)]
        self.versions = _ordered([replace(each, name=self._ids.get(each.identity, each.name)) for each in found])
        self._named = {name: each for each in self.versions for name in (str(each.folder), each.name)}

    def newest(self) -> Stored | None:
        for version in reversed(self.versions):
            record = self._look_up(version.name)
            if record is None or record.ready or record.key != f"{version.folder}/{INDEX}":
                return version
        return None

    def find(self, name: str) -> Stored | None:
        """By id or by folder; slime's versions also by any spelling of their number."""
        record = self._look_up(name)
        if record and record.key and record.seed:
            return Stored(name)
        if record and record.key:
            return self._recorded(name, record.key) if record.ready else None
        if found := self._listed(name):
            return found
        if record and not record.seed:
            raise ConfigError(f"The version {name!r} is at {record.uri}, which does not lie under {self.store.uri}/.")
        bases = {version.base for version in self.versions if version.base and not self._listed(version.base)}
        return next((Stored(base) for base in bases if self._same(base, name) and self._is_seed(base, bases)), None)

    def chain(self, target: Stored, held: Stored | None) -> list[Stored]:
        """Oldest first: `held`, the seed or a full version, and then the deltas up to `target`."""
        chain, seen = [target], set()
        while (version := chain[-1]).identity != (held and held.identity):
            check_readable(version, self.store.uri)
            if version.base is None:
                break
            if version.identity in seen:
                raise IntegrityError(f"The bases of {target.name} in {self.store.uri} form a loop at {version.name}.")
            seen.add(version.identity)
            base = self._base(version.base) or (held if held and held.name == version.base else None)
            if base is None:
                raise MissingError(
                    f"{target.name} cannot be rebuilt from {self.store.uri}: the base of {version.name}, "
                    f"{version.base!r}, is not there. If seed= is that version, say transfer.foreign.seed_version="
                    f"{version.base}; if a ModelExpress server gave that id, give its control.address."
                )
            chain.append(base)
        return chain[::-1]

    def _base(self, name: str) -> Stored | None:
        """A base is usable whatever its state, so the server is asked only about ids that no folder has."""
        if found := self._listed(name):
            return found
        record = self._look_up(name)
        return self._recorded(name, record.key) if record and record.key and not record.seed else self.find(name)

    def _look_up(self, name: str) -> ServerRecord | None:
        if (control := self._context.control) is None:
            return None
        from refit.protos import modelexpress_pb2 as pb
        from refit.stages.backends.control.connection import MODELEXPRESS  # a store alone needs no gRPC

        try:
            reply = control.call("GetWeightVersion", pb.GetWeightVersionRequest(uid=name), 2.0, MODELEXPRESS)
        except StoreError:  # it has no such record, or is away; the folders alone usually tell
            return None
        ready = reply.version.state != pb.WEIGHT_VERSION_STATE_STAGING
        seed = reply.version.payload_format == pb.WEIGHT_PAYLOAD_FORMAT_FULL_TENSOR
        uri, prefix = reply.version.object_storage.uri, self.store.uri.rstrip("/") + "/"
        return ServerRecord(uri, uri.removeprefix(prefix) if uri.startswith(prefix) else None, ready, seed)

    def _recorded(self, name: str, key: str) -> Stored | None:
        if (index := self._indexes.get(key)) is None:
            return None
        version = self._named.get(key.removesuffix(f"/{INDEX}"))
        if version is None or version.stamp != (index,):
            earlier = sum(other.modified_s <= index.modified_s for other in self._indexes.values())
            version = replace(describe(self.store, index), number=earlier)
        self._ids[version.identity] = name
        return replace(version, name=name)

    def _listed(self, name: str) -> Stored | None:
        digits = re.fullmatch(r"v?([0-9]{1,15})", name)
        return self._named.get(name) or (digits and self._named.get(f"weight_v{int(digits[1]):06d}")) or None

    def _same(self, base: str, name: str) -> bool:
        digits = re.fullmatch(r"(?:weight_v|v)?([0-9]{1,15})", name)
        return base == name or bool(digits and base == f"{int(digits[1]):06d}")

    def _is_seed(self, base: str, absent: set[str]) -> bool:
        """A base that was deleted must not pass for the seed: tensors that later deltas leave alone would be stale."""
        if self._seed_id is not None:
            return self._same(base, self._seed_id)
        first, numbered = self.versions[0], _NUMBERED.fullmatch(base)
        if numbered and (child := _NUMBERED.fullmatch(first.name)) and child[1] == numbered[1]:
            return int(numbered[2]) == 0
        return first.base == base and len(absent) == 1

    def _unindexed(self, objects: Iterable[Listed]) -> list[Stored]:
        """slime's full versions need no index. Its deltas have none either until they are complete."""
        folders: dict[str, list[Listed]] = {}
        for listed in objects:
            folder, _, file = listed.key.rpartition("/")
            if SLIME_FOLDER.fullmatch(folder) and file.endswith(".safetensors") and not file.startswith("."):
                folders.setdefault(folder, []).append(listed)
        return [
            Stored(folder_name(folder), folder, stamp=tuple(sorted(shards, key=lambda listed: listed.key)))
            for folder, shards in folders.items()
            if f"{folder}/{INDEX}" not in self._indexes and _all_there(shards)
        ]


def _all_there(shards: list[Listed]) -> bool:
    """A checkpoint's shards count from 1, and a delta's from 0."""
    numbered = [found for listed in shards if (found := _SHARD.fullmatch(listed.key))]
    numbers = sorted(int(found[1]) for found in numbered)
    return not numbered or (numbers == list(range(1, len(numbers) + 1)) and int(numbered[0][2]) == len(numbers))


def _ordered(versions: list[Stored]) -> list[Stored]:
    """By number where the folders are one numbered series. Else by time, a base always before its deltas."""
    parts = [_NUMBERED.fullmatch(str(version.folder)) for version in versions]
    if all(parts) and len({part[1] for part in parts if part}) == 1:
        counted = [replace(version, number=int(part[2])) for version, part in zip(versions, parts, strict=True) if part]
        return sorted(counted, key=lambda version: version.number)
    named, placed = {version.name: version for version in versions}, dict[Stored, None]()
    for version in sorted(versions, key=lambda each: (max(listed.modified_s for listed in each.stamp), each.name)):
        line: dict[Stored, None] = {}
        ancestor: Stored | None = version
        while ancestor is not None and ancestor not in placed and ancestor not in line:
            line[ancestor], ancestor = None, named.get(ancestor.base or "")
        placed |= dict.fromkeys(reversed(line))
    return [replace(version, number=number) for number, version in enumerate(placed, 1)]
