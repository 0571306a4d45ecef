"""The versions that ModelExpress or slime wrote in a store that has no log of ours, rebuilt in a copy on local disk.

Their deltas and checksums cover whole tensors, whatever part of them an engine holds, so the copy gets them first.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from time import perf_counter

import numpy as np
import torch
import xxhash
import zstandard

from refit.pipeline.errors import IntegrityError, MissingError, RefitError, WeightsError, optional_module
from refit.pipeline.feeds import LocalFeed, LocalVersion
from refit.pipeline.geometry.layout import lay_out
from refit.pipeline.geometry.placement import Claim, combine
from refit.pipeline.geometry.plan import Window
from refit.pipeline.geometry.tensors import DTYPES, Shard, box_of
from refit.pipeline.history.format import FOREIGN, MAX_DOCUMENT_BYTES, Entry, Manifest, Part, Ref, Version
from refit.pipeline.history.history import byte_ranges
from refit.pipeline.memory.bits import viewed
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.stage import Context
from refit.stages.backends.foreign.listing import Listing, ShardEntry, Stored, entries_of, shards_of
from refit.stages.backends.weights.checkpoints import open_checkpoint
from refit.stages.backends.weights.documents import PATTERNS
from refit.stages.backends.weights.modules import HEAD

BLOCK = 1 << 20
BATCH_BYTES = 64 << 20


class _CopyingFeed(LocalFeed):
    """Hands out copies, as the local copy may move on before a staged update is installed."""

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        whole = super().delta(window, base)
        return replace(whole, values=whole.values.copy())


class ForeignHistory:
    """A foreign version's digests are taken from the local copy, once the writer's checksums have passed there."""

    def __init__(self, context: Context, seed_version: str | None = None) -> None:
        self._context, self._uri = context, context.store.uri
        self._listing = Listing(context, None if seed_version is None else str(seed_version))
        self._copy = LocalCopy(self._listing, context)
        self._files: tuple[Stored | None, dict[str, bytes]] = None, {}

    def newest(self) -> Entry | None:
        self._listing.refresh()
        return _entry(self._listing.newest())

    def entries(self, above: int) -> Iterator[Entry]:
        listed = [each for each in reversed(self._listing.versions) if each.number > above]
        return filter(None, (_entry(each, self._listing.sizes[each.folder]) for each in listed))

    def find(self, version: str) -> Entry | None:
        return _entry(self._listing.find(version))

    def version(self, entry: Entry) -> Version:
        if self._context.group.rank:  # the leader has just listed
            self._listing.refresh()
        stored = self._listing.find(entry.version)
        if stored is None or _ref(stored) != entry.manifest:
            raise MissingError(
                f"{entry.version} was removed from {self._uri}, or written anew, while it was being read."
            )
        tensors = self._copy.load(stored)
        ties = self._ties(tensors)
        shards = [Shard(name, tensor) for name, tensor in tensors.items() if name not in ties]
        schema, held = combine([Claim.of(list(map(box_of, shards)), ties)])
        feed = _CopyingFeed(lay_out(schema, held, self._context.chunk_bytes, False), shards)
        self._read_files()
        manifest = Manifest(
            version=entry.version,
            base=entry.parent,
            encoding=stored.encoding or "raw",
            checksum=stored.checksum or "",
            layout=entry.manifest,
            digests=feed.digests(self._context.workers).astype("<u8").tobytes(),
            parts=(Part(),),
        )
        return LocalVersion(entry, manifest, feed.layout, feed, self._copy.wire_bytes, self._copy.wire_seconds)

    def files(self) -> dict[str, bytes]:
        return dict(self._files[1])

    def _ties(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
        """A tied head that the seed spells out follows its embedding, unless the history writes to it too."""
        seed = self._copy.seed[0]
        if HEAD not in seed or tensors.get(HEAD, seed[HEAD]) is not seed[HEAD]:
            return {}
        return next(({HEAD: name} for name, tensor in seed.items() if name != HEAD and tensor is seed[HEAD]), {})

    def _read_files(self) -> None:
        """Config and tokenizer: those beside the full version, if it has any, over the seed's."""
        full, store = self._copy.full, self._context.store
        if full is None or full == self._files[0]:
            return
        files = dict(self._copy.seed[1])
        for item in store.list(f"{full.folder}/") if full.folder else ():
            name = item.key.removeprefix(f"{full.folder}/")
            if "/" not in name and any(fnmatchcase(name, pattern) for pattern in PATTERNS):
                files[name] = store.get(item.key, MAX_DOCUMENT_BYTES)
        self._files = full, files


def _ref(stored: Stored) -> Ref:
    return Ref(FOREIGN + (stored.folder or ""), 0, xxhash.xxh3_128_hexdigest(repr(stored.identity).encode()))


def _entry(stored: Stored | None, wire_bytes: int = 0) -> Entry | None:
    """What only reading the weights could tell is left blank."""
    if stored is None:
        return None
    return Entry(
        number=stored.number,
        version=stored.name,
        parent=stored.base,
        counter=stored.number,
        manifest=_ref(stored),
        fingerprint="",
        total_bytes=0,
        changed_bytes=0,
        wire_bytes=wire_bytes,
        time_s=max((listed.modified_s for listed in stored.stamp), default=0.0),
    )


class LocalCopy:
    """After a failure, the next `load` goes on from where that one stopped."""

    def __init__(self, listing: Listing, context: Context) -> None:
        self._listing, self._context, self._store, self._workers = listing, context, context.store, context.workers
        self.version: Stored | None = None
        self.full: Stored | None = None  # the seed or full version that the present weights were built on
        self.wire_bytes, self.wire_seconds = 0, 0.0  # of the last load
        self._held: dict[str, torch.Tensor] = {}
        self._spool = Spool(0, context.spill_dir)
        self._begun: Stored | None = None  # a delta that only the tensors in `_done` have had
        self._done: set[str] = set()

    @cached_property
    def seed(self) -> tuple[dict[str, torch.Tensor], dict[str, bytes]]:
        """Its tensors and its files."""
        return open_checkpoint(self._context.seed) if self._context.seed else ({}, {})

    def load(self, target: Stored) -> dict[str, torch.Tensor]:
        """The tensors of `target`. They are this copy's own memory, which the next load changes, or the seed's."""
        self.wire_bytes, self.wire_seconds = 0, 0.0
        start, *deltas = self._listing.chain(target, self.version)
        going_on = self.version is not None and start.identity == self.version.identity
        # A delta that was left half done can only be finished. Any other way starts from a full version.
        if going_on and self._done and (not deltas or not self._begun or deltas[0].identity != self._begun.identity):
            going_on, (start, *deltas) = False, self._listing.chain(target, None)
        if not going_on:
            if start.folder is None and not self._context.seed:
                raise MissingError(
                    f"The history in {self._store.uri} starts from a checkpoint that is not stored there. Give "
                    "seed=DIR, the checkpoint that its trainer started from."
                )
            self.version, self._held, self._done, self._spool = None, {}, set(), Spool(0, self._context.spill_dir)
            self._held = dict(self.seed[0]) if start.folder is None else self._read_full(start)
            self.version = self.full = start
        for delta in deltas:
            self._begun = delta
            for key, batch, data in self._batches(delta, lambda size: np.empty(size, np.uint8)):
                self._workers.map(partial(self._patch, delta, key, data, batch[0].start), batch)
            self.version, self._done = delta, set()
        return dict(self._held)

    def _read_full(self, version: Stored) -> dict[str, torch.Tensor]:
        held: dict[str, torch.Tensor] = {}
        for key, batch, data in self._batches(version, self._spool.allocate):
            for entry in batch:
                if entry.name in held:
                    raise IntegrityError(f"{self._store.uri}/{version.folder} has {entry.name!r} in two shards.")
                part, dtype = data[entry.start - batch[0].start :][: entry.size], DTYPES[entry.dtype]
                aligned = part.ctypes.data % dtype.itemsize == 0
                held[entry.name] = viewed(part if aligned else self._spool.copy(part), dtype, entry.shape)
            if version.checksum:
                self._workers.map(partial(self._check, key, version.checksum, held), batch)
        if not held:
            raise IntegrityError(f"{self._store.uri}/{version.folder} is a full version with no tensors.")
        return held

    def _check(self, key: str, kind: str, held: Mapping[str, torch.Tensor], entry: ShardEntry) -> None:
        if (found := foreign_checksum(kind, _bytes(held[entry.name]))) != str(entry.checksum).lower():
            raise IntegrityError(
                f"{self._store.uri}/{key} is damaged: {entry.name!r} has the {kind} {found}, not {entry.checksum}."
            )

    def _patch(self, delta: Stored, key: str, data: np.ndarray, origin: int, entry: ShardEntry) -> None:
        held = self._held.get(entry.name)
        if held is None:
            raise WeightsError(
                f"{self._store.uri}/{key} changes {entry.name!r}, which the checkpoint that it builds on does not "
                "have. Check that seed= is the checkpoint that the trainer started from."
            )
        if self.full and self.full.folder is None and held is self.seed[0][entry.name]:  # the seed must not change
            held = self._held[entry.name] = viewed(self._spool.copy(_bytes(held)), held.dtype, held.shape)
        packed = data[entry.start - origin :][: entry.size]
        try:
            apply_delta(str(delta.encoding), packed, _bytes(held), str(delta.checksum), str(entry.checksum))
            self._done.add(entry.name)
        except IntegrityError as error:
            raise IntegrityError(f"{entry.name!r} in {self._store.uri}/{key}: {error}.") from None
        except (KeyboardInterrupt, MemoryError):
            self.version = None  # the tensor may be half changed, so the next load starts afresh
            raise

    def _batches(
        self, version: Stored, allocate: Callable[[int], np.ndarray]
    ) -> Iterator[tuple[str, Sequence[ShardEntry], np.ndarray]]:
        """Runs of entries that are not done yet, each with its bytes from one read."""
        shards = list(shards_of(self._store, version).items())
        headers = self._workers.map_io(lambda shard: entries_of(self._store, *shard, version), shards)
        for (key, _), entries in zip(shards, headers, strict=True):
            wanted = [entry for entry in entries if entry.name not in self._done]
            for run in byte_ranges([(key, entry.start, entry.size) for entry in wanted], 0, BATCH_BYTES):
                data = allocate(run.stop - run.start)
                started = perf_counter()
                self._store.read_into(key, run.start, data)
                self.wire_seconds += perf_counter() - started
                self.wire_bytes += data.size
                yield key, [wanted[member] for member in run.members], data


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def foreign_checksum(kind: str, data: np.ndarray) -> str:
    if kind == "adler32":
        return f"{zlib.adler32(data.data):08x}"
    if kind == "xxh3-128":
        return xxhash.xxh3_128_hexdigest(data.data)
    blake3 = optional_module("blake3", "A history with blake3 checksums", "slime")
    return blake3.blake3(data.data).hexdigest()


def apply_delta(encoding: str, packed: np.ndarray, data: np.ndarray, kind: str, expected: str) -> None:
    """Change `data` in place into the bytes that have the `expected` checksum. After our errors it is as it was."""
    undo = partial(_xor, packed, data) if encoding == "xor" else _overwrite(packed, data)
    try:
        if encoding == "xor":
            _xor(packed, data)
        if (found := foreign_checksum(kind, data)) != expected.lower():
            raise IntegrityError(
                f"its {kind} is {found} after the delta, and should be {expected}. The shard is damaged, or seed= is "
                "not the checkpoint that the trainer started from"
            )
    except RefitError:
        with suppress(IntegrityError):  # a damaged XOR delta stops at the same byte as before
            undo()
        raise


def _xor(packed: np.ndarray, data: np.ndarray) -> None:
    done = 0
    for block in _blocks(packed, data.size):
        data[done : done + block.size] ^= block
        done += block.size
    if done != data.size:
        raise IntegrityError(f"its delta has {done:,} bytes, and the tensor {data.size:,}")


def _overwrite(packed: np.ndarray, data: np.ndarray) -> Callable[[], None]:
    """Apply a count, that many byte offsets, and that many new bytes. Gives a call that undoes this."""
    raw = np.concatenate([np.empty(0, np.uint8), *_blocks(packed, 4 + 5 * data.size)])
    count = int.from_bytes(raw[:4].tobytes(), "little")
    if raw.size != 4 + 5 * count:
        raise IntegrityError(f"its delta has {raw.size:,} bytes, which does not fit its count of {count:,} changes")
    offsets = raw[4 : 4 + 4 * count].view("<u4")
    if count and int(offsets.max()) >= data.size:
        raise IntegrityError(f"its delta writes past the tensor's {data.size:,} bytes")
    undo = partial(data.put, offsets, data[offsets])
    data[offsets] = raw[4 + 4 * count :]
    return undo


def _blocks(packed: np.ndarray, limit: int) -> Iterator[np.ndarray]:
    """The contents of all zstd frames, and never more than `limit` bytes."""
    try:
        with zstandard.ZstdDecompressor().stream_reader(packed.data, read_across_frames=True) as reader:
            while block := reader.read(min(BLOCK, limit + 1)):
                if len(block) > limit:
                    raise IntegrityError("its delta is longer than the tensor allows")
                limit -= len(block)
                yield np.frombuffer(block, np.uint8)
    except zstandard.ZstdError as error:
        raise IntegrityError(f"its delta does not decompress ({error})") from None
