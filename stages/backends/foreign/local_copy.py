"""A copy on local disk of a foreign history's weights, and applying that history's deltas to it.

Their deltas and checksums cover whole tensors, whatever part of them an engine holds, so they are applied here first.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import numpy as np
import torch
import xxhash
import zstandard

from refit.pipeline.errors import IntegrityError, RefitError, WeightsError, optional_module
from refit.pipeline.geometry.tensors import DTYPES, dtype_name
from refit.pipeline.history.history import byte_ranges
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.runtime.threads import ThreadPools
from refit.stages.backends.foreign.listing import Listing, ShardEntry, Stored, entries_of, shards_of

BLOCK = 1 << 20
BATCH_BYTES = 64 << 20


def foreign_checksum(kind: str, data: np.ndarray) -> str:
    if kind == "adler32":
        return f"{zlib.adler32(data.data):08x}"
    if kind == "xxh3-128":
        return xxhash.xxh3_128_hexdigest(data.data)
    blake3 = optional_module("blake3", "A history with blake3 checksums", "slime")
    return blake3.blake3(data.data).hexdigest()


def apply_delta(encoding: str, packed: np.ndarray, data: np.ndarray, kind: str, expected: str) -> None:
    """Change `data` in place into the bytes that have the `expected` checksum. After our errors it is as it was."""
    with (_xor if encoding == "xor" else _overwrite)(packed, data):
        if (found := foreign_checksum(kind, data)) != expected.lower():
            raise IntegrityError(
                f"its {kind} is {found} after the delta, and should be {expected}. The shard is damaged, or seed= is "
                "not the checkpoint that the trainer started from"
            )


@contextmanager
def _xor(packed: np.ndarray, data: np.ndarray) -> Iterator[None]:
    """Applies the delta, and undoes that if it is damaged or the block refuses the result."""

    def flip() -> None:
        done = 0
        for block in _blocks(packed, data.size):
            data[done : done + block.size] ^= block
            done += block.size
        if done != data.size:
            raise IntegrityError(f"its delta has {done:,} bytes, and the tensor {data.size:,}")

    try:
        flip()
        yield
    except RefitError:
        with suppress(IntegrityError):  # a damaged delta stops at the same byte as before
            flip()
        raise


@contextmanager
def _overwrite(packed: np.ndarray, data: np.ndarray) -> Iterator[None]:
    """A count, that many byte offsets, and that many new bytes. Undone if the block refuses the result."""
    raw = np.concatenate([np.empty(0, np.uint8), *_blocks(packed, 4 + 5 * data.size)])
    count = int.from_bytes(raw[:4].tobytes(), "little")
    if raw.size != 4 + 5 * count:
        raise IntegrityError(f"its delta has {raw.size:,} bytes, which does not fit its count of {count:,} changes")
    offsets = raw[4 : 4 + 4 * count].view("<u4")
    if count and int(offsets.max()) >= data.size:
        raise IntegrityError(f"its delta writes past the tensor's {data.size:,} bytes")
    old = data[offsets]
    data[offsets] = raw[4 + 4 * count :]
    try:
        yield
    except RefitError:
        data[offsets] = old
        raise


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


@dataclass
class _Held:
    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray
    borrowed: bool = False  # the seed's own memory, copied before its first change


class LocalCopy:
    """After a failure, the next `load` goes on from where that one stopped. `seed` opens the seed's tensors."""

    def __init__(
        self, listing: Listing, workers: ThreadPools, seed: Callable[[], Mapping[str, torch.Tensor]], folder: str | None
    ) -> None:
        self._listing, self._store, self._workers = listing, listing.store, workers
        self._seed, self._folder = seed, folder
        self.version: Stored | None = None
        self.full: Stored | None = None  # the seed or full version that the present weights were built on
        self.wire_bytes, self.wire_seconds = 0, 0.0  # of the last load
        self._held: dict[str, _Held] = {}
        self._spool = Spool(0, folder)
        self._begun: Stored | None = None  # a delta that only the tensors in `_done` have had
        self._done: set[str] = set()

    def load(self, target: Stored) -> dict[str, torch.Tensor]:
        """The tensors of `target`. They are this copy's own memory, and the next load changes them."""
        self.wire_bytes, self.wire_seconds = 0, 0.0
        start, *deltas = self._listing.chain(target, self.version)
        going_on = self.version is not None and start.identity == self.version.identity
        # A delta that was left half done can only be finished. Any other way starts from a full version.
        if going_on and self._done and (not deltas or not self._begun or deltas[0].identity != self._begun.identity):
            going_on, (start, *deltas) = False, self._listing.chain(target, None)
        if not going_on:
            self.version, self._held, self._done, self._spool = None, {}, set(), Spool(0, self._folder)
            self._held = self._read_seed() if start.folder is None else self._read_full(start)
            self.version = self.full = start
        for delta in deltas:
            self._begun = delta
            self._apply(delta)
            self.version, self._done = delta, set()
        return {name: _tensor(held) for name, held in self._held.items()}

    def is_seeds(self, name: str) -> bool:
        """Whether no version has written to this tensor."""
        return self._held[name].borrowed

    def _read_seed(self) -> dict[str, _Held]:
        return {
            name: _Held(dtype_name(tensor.dtype, name), tuple(tensor.shape), _bytes(tensor), borrowed=True)
            for name, tensor in self._seed().items()
        }

    def _read_full(self, version: Stored) -> dict[str, _Held]:
        held: dict[str, _Held] = {}
        for key, batch, data in self._batches(version, self._spool.allocate):
            for entry in batch:
                if entry.name in held:
                    raise IntegrityError(f"{self._store.uri}/{version.folder} has {entry.name!r} in two shards.")
                part = data[entry.start - batch[0].start :][: entry.size]
                aligned = part.ctypes.data % DTYPES[entry.dtype].itemsize == 0
                held[entry.name] = _Held(entry.dtype, entry.shape, part if aligned else self._spool.keep(part))
            if version.checksum:
                self._workers.map(partial(self._check, key, version.checksum, held), batch)
        if not held:
            raise IntegrityError(f"{self._store.uri}/{version.folder} is a full version with no tensors.")
        return held

    def _check(self, key: str, kind: str, held: Mapping[str, _Held], entry: ShardEntry) -> None:
        if (found := foreign_checksum(kind, held[entry.name].data)) != str(entry.checksum).lower():
            raise IntegrityError(
                f"{self._store.uri}/{key} is damaged: {entry.name!r} has the {kind} {found}, not {entry.checksum}."
            )

    def _apply(self, delta: Stored) -> None:
        for key, batch, data in self._batches(delta, lambda size: np.empty(size, np.uint8)):
            self._workers.map(partial(self._patch, delta, key, data, batch[0].start), batch)

    def _patch(self, delta: Stored, key: str, data: np.ndarray, origin: int, entry: ShardEntry) -> None:
        held = self._held.get(entry.name)
        if held is None:
            raise WeightsError(
                f"{self._store.uri}/{key} changes {entry.name!r}, which the checkpoint that it builds on does not "
                "have. Check that seed= is the checkpoint that the trainer started from."
            )
        if held.borrowed:
            held.data, held.borrowed = self._spool.keep(held.data), False
        packed = data[entry.start - origin :][: entry.size]
        try:
            apply_delta(str(delta.encoding), packed, held.data, str(delta.checksum), str(entry.checksum))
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


def _tensor(held: _Held) -> torch.Tensor:
    if not held.data.size:
        return torch.empty(held.shape, dtype=DTYPES[held.dtype])
    return torch.from_numpy(held.data).view(DTYPES[held.dtype]).reshape(held.shape)
