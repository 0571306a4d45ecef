"""What a version stores: its log entry, and its manifest and layout as zstd-compressed JSON.

Writing the entry is what commits a version. What is read back is not trusted.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import xxhash
import zstandard

from refit.pipeline.errors import ConfigError, FormatError, IntegrityError, MissingError, RefitError, WeightsError
from refit.pipeline.geometry.layout import MAX_BANDS, Bands, Grid, Layout, Split
from refit.pipeline.geometry.placement import Placement
from refit.pipeline.geometry.tensors import WIDTHS, Schema, is_known, matrix
from refit.pipeline.history import keys
from refit.pipeline.history.keys import is_file_name, is_name
from refit.pipeline.runtime.group import MAX_RANKS
from refit.pipeline.store import Buffer, Store, check_key, size_of

FORMAT = 1  # of manifests, and of the records beside the log
ENTRY_FORMAT = 2  # an entry in format 1 names no run
LAYOUT_FORMAT = 2  # only a layout with bands needs it; the others are still written in format 1
SEED = "seed"  # the encoding of a version that is a checkpoint which both sides have, and so is not stored
DIGESTS = "digests"  # the encoding of a version that has digests and no weights, as graph=audit publishes
FOREIGN = "//foreign/"  # begins the manifest key of an entry that describes another tool's version; no valid key does
MAX_METADATA_BYTES = 4096
MAX_DOCUMENT_BYTES = 256 << 20  # a manifest or a layout, stored or unpacked; also a config or tokenizer file
MAX_VALUES, MAX_LISTS = 1 << 24, 1 << 22  # in a document: parsed, each takes far more room than its few bytes
MAX_FILES, MAX_FILES_BYTES = 1024, 1 << 30  # config and tokenizer files of a version
MAX_TENSORS = 1 << 20
MAX_TILES = 1 << 26  # in a layout
MAX_CHUNKS = 1 << 24  # in a version
MAX_MODEL_BYTES = 1 << 48
MIN_CHUNK_BYTES, MAX_CHUNK_BYTES = 8, 256 << 20

T = TypeVar("T")
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_MODEL_BYTES)]
_RECORD = np.dtype([("object", "<u4"), ("offset", "<i8"), ("size", "<u4"), ("checksum", "<u4")])


class Ref(msgspec.Struct, frozen=True):
    """An object in the catalog, with what is needed to check it."""

    key: str
    size: int
    hash: str  # xxh3-128, in hex

    def read(self, store: Store, key: str | None = None) -> bytes:
        """The object, or its copy at `key`, checked."""
        key = check_key(key or self.key)
        if not 0 <= self.size <= MAX_DOCUMENT_BYTES:
            raise IntegrityError(f"{key!r} is said to have {self.size:,} bytes; the limit is {MAX_DOCUMENT_BYTES:,}.")
        data = store.get(key, self.size)
        if ref(self.key, data) != self:
            raise IntegrityError(f"{store.uri}/{key} is damaged or cut off: it does not match its hash.")
        return data

    def is_intact(self, store: Store, key: str | None = None) -> bool:
        with contextlib.suppress(MissingError, IntegrityError):
            self.read(store, key)
            return True
        return False


class TrainerRun(msgspec.Struct, frozen=True, kw_only=True):
    """One start of a trainer: the entries that its publisher adds to the log, until another publisher adds one."""

    first: int  # the number of its first entry
    first_version: str
    trainer: str  # the publisher's `name`
    time_s: float  # of its first version, since the epoch


class Entry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One version. A delta's base is the entry numbered one lower."""

    format: int = msgspec.field(default_factory=lambda: ENTRY_FORMAT)  # a factory, so that it is never omitted
    number: int  # the place in the log: 0 for a seed, then 1, 2, ...; newest means highest
    version: str
    parent: str | None  # the base's name; None for a full version
    counter: int  # the next version that is not named will be v{counter + 1}
    manifest: Ref
    fingerprint: str  # of all tensors' digests: equal weights have equal fingerprints
    total_bytes: int
    changed_bytes: int
    wire_bytes: int
    time_s: float  # since the epoch
    metadata: dict[str, Any] = {}  # the trainer's own notes; not stored if empty
    run: TrainerRun | None = None  # None in format 1
    repeated: bool = False  # whether an earlier version may have had this name
    out_of_order: bool = False  # whether the name is new, and lower than an earlier one of its run and series

    def __hash__(self) -> int:
        return hash((self.number, self.manifest))

    @property
    def unique_name(self) -> str:
        """A spelling that means this entry whatever is published later, such as `step-11@25`."""
        return f"{self.version}@{self.number}"

    @property
    def label(self) -> str:
        """What engines call these weights. No other version of the history has the same label."""
        return self.unique_name if self.repeated else self.version

    def supersedes(self, version: str) -> bool:
        """Whether earlier versions of that name no longer count, because the trainer went back to this lower one."""
        return self.run is not None and not self.out_of_order and keys.comes_after(version, self.version)

    @property
    def foreign(self) -> bool:
        """Whether another tool wrote this version. It is then in no log, and has no stored digests or fingerprint."""
        return self.manifest.key.startswith(FOREIGN)


def fingerprint(schema: Schema, digests: np.ndarray) -> str:
    """One short value for all of a model's digests, which are in the order of their names."""
    return xxhash.xxh3_64_hexdigest(digests.tobytes(), seed=len(schema))


def no_weights(version: str, uri: str) -> ConfigError:
    """The error for an attempt to read the weights of a version whose encoding is `DIGESTS`."""
    return ConfigError(
        f"{version} in {uri} was published with graph=audit, so it has digests and no weights. Compare weights with it "
        "by `refit check` or subscriber.check(); to send weights, publish with another graph."
    )


def checked_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What readers will get back: a scalar of numpy or torch becomes a number, and NaN or infinity becomes None."""
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise ConfigError(f"publish: metadata must map strings to JSON values; found {metadata!r:.200}.")
    try:
        text = msgspec.json.encode(metadata, enc_hook=_as_json)
        if len(text) > MAX_METADATA_BYTES:
            raise ConfigError(
                f"publish: metadata has {len(text):,} bytes as JSON; the limit is {MAX_METADATA_BYTES:,}."
            )
        return msgspec.json.decode(text)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise ConfigError(f"publish: metadata cannot be stored as JSON: {error}.") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if getattr(value, "shape", None) == ():
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")


class Part(msgspec.Struct, frozen=True):
    """Where one rank's records are. The tables have a little-endian word for each chunk, split into byte planes."""

    objects: tuple[str, ...] = ()
    table: bytes = b""  # empty if no chunk changed

    @classmethod
    def of(cls, objects: list[str], records: list[tuple[int, int, int, int]]) -> "Part":
        """From each chunk's (object, offset, size, checksum); size 0 is no change."""
        table = np.array(records, _RECORD)
        if not table["size"].any():
            return cls()
        table["offset"][1:] -= (table["offset"] + table["size"])[:-1]  # mostly zero, as records follow each other
        return cls(tuple(objects), table.view(np.uint8).reshape(len(table), -1).T.tobytes())

    def records(self) -> np.ndarray:
        """A row for each chunk, with the fields `object`, `offset`, `size` and `checksum`; no rows if none changed."""
        if len(self.table) % _RECORD.itemsize:
            raise IntegrityError("its table of records is cut off")
        table = np.frombuffer(self.table, np.uint8).reshape(_RECORD.itemsize, -1).T.copy().view(_RECORD)[:, 0]
        table["offset"] = np.cumsum(table["offset"] + table["size"]) - table["size"]
        used = table[table["size"] > 0]
        if ((used["object"] >= len(self.objects)) | (used["offset"] < 0) | (used["offset"] > MAX_MODEL_BYTES)).any():
            raise IntegrityError("its table of records points outside its objects")
        return table

    def spans(self) -> dict[str, tuple[int, int]]:
        """For each object that has records, where the first starts and the last ends."""
        table, spans = self.records(), {}
        for number, key in enumerate(self.objects):
            if len(used := table[(table["object"] == number) & (table["size"] > 0)]):
                spans[key] = int(used["offset"].min()), int((used["offset"] + used["size"]).max())
        return spans


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    version: str
    base: str | None  # None for a full version
    encoding: str  # an encode stage's name, or "seed"
    checksum: str
    layout: Ref
    digests: bytes  # a little-endian uint64 for each tensor of the layout
    parts: Annotated[tuple[Part, ...], msgspec.Meta(max_length=MAX_RANKS)]  # one for each rank
    files: dict[str, Ref] = {}  # config and tokenizer
    copies: dict[str, Ref] = {}  # made after the commit, under keys that other tools look for

    @classmethod
    def unpack(cls, data: bytes, where: str) -> "Manifest":
        return check_manifest(unpack(data, cls, where), where, IntegrityError)


@dataclass(frozen=True, eq=False)
class Version:
    """An entry with all that describes it. For a snapshot, `entry` is the snapshot's own."""

    entry: Entry
    manifest: Manifest
    layout: Layout

    @cached_property
    def digests(self) -> np.ndarray:
        return np.frombuffer(self.manifest.digests, "<u8")


class _StoredBands(msgspec.Struct):
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_BANDS)]
    splits: list[Split]
    groups: list[_Count]


class _StoredLayout(msgspec.Struct, kw_only=True, omit_defaults=True):
    format: int
    names: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_TENSORS)]
    dtypes: tuple[str, ...]
    shapes: tuple[Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)], ...]
    ties: dict[str, str]
    ranks: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
    tables: list[list[tuple[_Count, _Count, _Count, _Count, _Count]]]  # rank, row, rows, col, cols
    table_of: list[_Count]
    chunk_bytes: Annotated[int, msgspec.Meta(ge=MIN_CHUNK_BYTES, le=MAX_CHUNK_BYTES)]
    packed: bool
    bands: _StoredBands | None = None  # in format 2


class _Format(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


_NEWEST_FORMATS: dict[type, int] = {Entry: ENTRY_FORMAT, _StoredLayout: LAYOUT_FORMAT}


def parse(data: bytes, kind: type[T], where: str) -> T:
    """Typed JSON. The format is looked at first, since a newer one may differ in any other way."""
    try:
        found = msgspec.json.decode(data, type=_Format).format
        if found > (newest := _NEWEST_FORMATS.get(kind, FORMAT)):
            raise FormatError(f"{where} is in format {found}, and this release reads up to {newest}. Upgrade rl-refit.")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise IntegrityError(f"{where} is damaged, or past a limit: {error}.") from None


def pack(document: Any) -> bytes:
    text = msgspec.json.encode(document)
    _check_text(text, "publish: the description of this version", WeightsError)
    return zstandard.compress(text, 3)


def _check_text(text: bytes, where: str, error: type[RefitError]) -> None:
    found = [("bytes", len(text), MAX_DOCUMENT_BYTES)]
    if len(text) > MAX_LISTS:
        found += [("values", text.count(b","), MAX_VALUES), ("lists", text.count(b"[") + text.count(b"{"), MAX_LISTS)]
    _within(found, where, error)


def _within(counts: Iterable[tuple[str, int, int]], where: str, error: type[RefitError]) -> None:
    for what, found, limit in counts:
        if found > limit:
            raise error(f"{where} has {found:,} {what}; the limit is {limit:,}.")


def unpack(data: bytes, kind: type[T], where: str) -> T:
    try:
        size = zstandard.frame_content_size(data)
        if not 0 <= size <= MAX_DOCUMENT_BYTES:
            raise IntegrityError(f"{where} declares {size:,} bytes; the limit is {MAX_DOCUMENT_BYTES:,}.")
        text = zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise IntegrityError(f"{where} is damaged: {error}.") from None
    _check_text(text, where, IntegrityError)
    return parse(text, kind, where)


def check_entry(entry: Entry, where: str) -> Entry:
    counts = (entry.counter, entry.manifest.size, entry.total_bytes, entry.changed_bytes, entry.wire_bytes)
    if not all(0 <= count < 1 << 62 for count in counts) or not 0 <= entry.time_s < 1e11:
        raise IntegrityError(f"{where} is damaged: one of its numbers is out of range.")
    if entry.run and not (0 <= entry.run.first <= entry.number and 0 <= entry.run.time_s < 1e11):
        raise IntegrityError(f"{where} is damaged: its run cannot have begun where it says.")
    for name in (entry.version, entry.parent, entry.run.first_version if entry.run else None):
        if name is not None and not is_name(name):
            raise IntegrityError(f"{where} is damaged: {name[:200]!r} cannot name a version.")
    _check_keys([entry.manifest.key], where, IntegrityError)
    return entry


def check_manifest(manifest: Manifest, where: str, error: type[RefitError]) -> Manifest:
    """Every path in it stays where it belongs: objects in the store, files in one folder, copies in a version's."""
    files, refs = manifest.files, [manifest.layout, *manifest.files.values(), *manifest.copies.values()]
    counts = [
        ("config and tokenizer files", max(len(files), len(manifest.copies) - 1), MAX_FILES),
        ("bytes of config and tokenizer files", sum(abs(file.size) for file in files.values()), MAX_FILES_BYTES),
    ]
    _within(counts, where, error)
    objects = [key for part in manifest.parts for key in part.objects]
    _check_keys([*objects, *files, *manifest.copies, *(ref.key for ref in refs)], where, error)
    for name in files:
        if not is_file_name(name):
            raise error(f"{where} lists {name!r}, which is no plain file name.")
    for key in manifest.copies:
        folder, _, name = key.partition("/")
        if not (is_name(folder) and name and is_file_name(name)):
            raise error(f"{where} lists {key!r}, which is no file in a version's folder.")
    return manifest


def _check_keys(keys: Iterable[str], where: str, error: type[RefitError]) -> None:
    for key in keys:
        try:
            _within([("characters in a key", len(key), 1024)], "it", IntegrityError)
            check_key(key)
        except IntegrityError as cause:
            raise error(f"{where} cannot be used: {cause}") from None


def ref(key: str, data: bytes) -> Ref:
    return Ref(key, len(data), xxhash.xxh3_128_hexdigest(data))


def pack_layout(layout: Layout) -> bytes:
    schema, placement, bands = layout.schema, layout.placement, layout.bands
    return pack(
        _StoredLayout(
            format=LAYOUT_FORMAT if bands else FORMAT,
            names=schema.names,
            dtypes=schema.dtypes,
            shapes=schema.shapes,
            ties=dict(schema.ties),
            ranks=placement.ranks,
            tables=[table.tolist() for table in placement.tables],
            table_of=placement.table_of.tolist(),
            chunk_bytes=layout.chunk_bytes,
            packed=layout.packed,
            bands=_StoredBands(bands.count, bands.splits.tolist(), bands.groups.tolist()) if bands else None,
        )
    )


def unpack_layout(data: bytes, where: str) -> Layout:
    stored = unpack(data, _StoredLayout, where)
    names = stored.names
    bands = stored.bands
    if (bands is None) != (stored.format == FORMAT):
        raise IntegrityError(f"{where} is damaged: a layout has bands in format 2, and only there.")
    lists = (stored.dtypes, stored.shapes, stored.table_of, *((bands.splits, bands.groups) if bands else ()))
    if any(len(values) != len(names) for values in lists):
        raise IntegrityError(f"{where} is damaged: its lists differ in length.")
    if unknown := [dtype for dtype in set(stored.dtypes) if not is_known(dtype)]:
        raise FormatError(f"{where} has the dtype {min(unknown)!r}, which this release and this torch do not know.")
    if list(names) != sorted(set(names)) or not set(stored.ties.values()) <= set(names):
        raise IntegrityError(f"{where} is damaged: its names are repeated, out of order or tied to nothing.")
    tables = [np.array(table, np.int64).reshape(-1, 5) for table in stored.tables]
    if max(stored.table_of, default=-1) >= len(tables) or not all(_sound(table, stored.ranks) for table in tables):
        raise IntegrityError(f"{where} is damaged: it has a tile that is empty, repeated or on no rank.")
    placement = Placement(stored.ranks, tables, np.array(stored.table_of, np.int64))
    layout = Layout(
        Schema(names, stored.dtypes, stored.shapes, stored.ties), placement, stored.chunk_bytes, stored.packed
    )
    check_limits(layout, where, IntegrityError)
    if bands:  # only now are the shapes known to fit in 64 bits
        layout = replace(layout, bands=Bands.of(layout.schema, bands.count, bands.splits, bands.groups))
        check_limits(layout, where, IntegrityError)
    # A table is checked against one matrix only, or a small layout could ask for hours of checking.
    flat, first = replace(layout.schema, shapes=tuple(map(matrix, stored.shapes))), dict[int, tuple[int, ...]]()
    for name, table, shape in zip(names, stored.table_of, flat.shapes, strict=True):
        if len(tables[table]) and first.setdefault(table, shape) != shape:
            raise IntegrityError(f"{where} is damaged: {name!r} has the tiles of a tensor of another shape.")
    for tensor, fault in placement.faults(flat).items():
        raise IntegrityError(f"{where} is damaged: {names[tensor]!r} {fault}.")
    return layout


def _sound(table: np.ndarray, ranks: int) -> bool:
    distinct = len({row.tobytes() for row in table[:, 1:]}) == len(table)
    return distinct and bool((table[:, 0] < ranks).all() and table[:, 2].all() and table[:, 4].all())


def check_limits(layout: Layout, where: str, error: type[RefitError]) -> None:
    """Both sides apply the same limits, so nothing is published that could not be read."""
    schema, placement = layout.schema, layout.placement
    sizes = zip(schema.shapes, schema.dtypes, strict=True)
    nbytes = [(prod(n or 1 for n in shape) * WIDTHS[dtype], 0 not in shape) for shape, dtype in sizes]
    tiles = np.array([len(table) for table in placement.tables], np.int64)[placement.table_of]
    if layout.bands:
        tiles = np.where(layout.bands.splits < Split.REPLICATED, tiles * layout.bands.count, tiles)
    counts = (
        ("tensors", len(schema), MAX_TENSORS),
        ("ranks", placement.ranks, MAX_RANKS),
        ("bytes", sum(size for size, _ in nbytes), MAX_MODEL_BYTES),
        ("chunks", sum(size for size, real in nbytes if real) // layout.chunk_bytes, MAX_CHUNKS),
        ("tiles", int(tiles.sum()), MAX_TILES),
    )
    _within(counts, where, error)


@dataclass(frozen=True, kw_only=True, eq=False)
class Draft:
    """One attempt at one version. Each rank has its own, and they differ only in `rank` and `grid`."""

    version: str
    base: str | None  # the version that this is a delta on; None for a full version
    number: int  # its place in the log
    counter: int  # as in `Entry`
    attempt: str  # the same on all ranks and in every retry, and in no other draft
    time_s: float
    layout: Layout = field(repr=False)
    rank: int
    grid: Grid = field(repr=False)  # this rank's chunks; a list port has an item for each, in order
    encoding: str  # the encode stage's name
    checksum: str  # the checksum stage's name
    seal: Callable[[Buffer], int] = field(repr=False)  # the checksum stage's `seal`
    metadata: Mapping[str, Any] = field(default_factory=dict)
    previous: Entry | None = field(default=None, repr=False)  # the entry that this one must follow in the log
    snapshot: bool = False  # whether this is a full copy of a version that is already in the log
    reserved_folder: str | None = None
    # These are known only on the leader, once every rank has uploaded.
    changed_bytes: int = 0
    run: TrainerRun | None = field(default=None, repr=False)  # this and the next two are as in `Entry`
    repeated: bool = field(default=False, repr=False)
    out_of_order: bool = field(default=False, repr=False)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # config and tokenizer
    stored: Mapping[str, Ref] = field(default_factory=dict, repr=False)  # the layout and files already stored, by hash
    shared: dict[str, Ref] = field(default_factory=dict, repr=False)  # those that this version uses; set by the commit
    _sent: dict[tuple[str, str], tuple[Store, bool]] = field(default_factory=dict, repr=False)  # and whether it arrived

    @property
    def folder(self) -> str:
        """Where the files go, in formats that other tools read."""
        return self.reserved_folder or self.version

    def key(self, name: str) -> str:
        """A key that only this attempt uses, and that clean-up knows as ours. Put `rank` in `name`."""
        return f"{keys.DATA}{self.attempt}/{name}"

    def put(self, store: Store, key: str, parts: list[Buffer]) -> int:
        """Upload an object, unless an earlier try did and it is still there. Returns its size."""
        size = size_of(*parts)
        _, arrived = self._sent.setdefault((store.uri, key), (store, False))
        with contextlib.suppress(MissingError):
            if arrived and store.size(key) == size:
                return size
        store.put(key, parts)
        self._sent[store.uri, key] = store, True
        return size

    def delete_objects(self) -> None:
        """Remove all that `put` has uploaded, or may have. Only for an attempt that is known not to be committed."""
        for uri, store in {uri: store for (uri, _), (store, _) in self._sent.items()}.items():
            store.delete([key for where, key in self._sent if where == uri])
        self._sent.clear()


@dataclass(frozen=True)
class Receipt:
    """What one rank uploaded. `Uploader.receipt` makes one."""

    part: Part  # where each record is
    wire_bytes: int

    def copies(self, receipts: Sequence["Receipt"], digests: np.ndarray, draft: Draft) -> Mapping[str, bytes]:
        """Files that other tools look for, by key, given all ranks' receipts. They are written after the commit."""
        return {}
