"""From captured shards to chunks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import memmove
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from operator import attrgetter, eq, itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.layout import Grid
from refit.pipeline.geometry.placement import tiles_of
from refit.pipeline.geometry.plan import Finder
from refit.pipeline.geometry.tensors import (
    ADDRESS,
    CHUNK,
    COL,
    COL_STEP,
    COLS,
    DTYPES,
    INTEGERS,
    OFFSET,
    ROW,
    ROW_STEP,
    ROWS,
    STRIDE,
    TILE,
    Box,
    Captured,
    Schema,
    Shard,
    box_of,
    check_memory,
    listed,
)
from refit.pipeline.memory.bits import Bits, at_address, integers, nan_bits, place, round_to_bfloat16, scratch, to_torch
from refit.pipeline.memory.chunk import Content, Delta, Scanned
from refit.pipeline.memory.host import READ, move
from refit.pipeline.memory.streams import finish_current, synchronize
from refit.pipeline.runtime.jit import kernel
from refit.pipeline.runtime.spool import Spool

master_nan = partial(nan_bits, torch.float32, torch.bfloat16, "cpu")
_SMALL_BYTES = 2 << 20  # one thread copies a smaller block, as torch's threads spin afterwards and slow the scan


@dataclass(eq=False)
class Scattered:
    """A chunk's bits where the trainer has them. The scan follows the spans, so joining and casting cost no copy.

    Each span is one run of host memory, and one run of the chunk. They are in the chunk's order. A span whose
    elements are further apart than `itemsize` holds float32 masters, which are published as bfloat16.
    """

    spans: np.ndarray
    size: int
    itemsize: int

    @property
    def is_cast(self) -> np.ndarray:
        """A flag for each span."""
        return self.spans[:, COL_STEP] != self.itemsize

    def joined(self) -> np.ndarray:
        """A new array of the bits."""
        bits, cast = scratch(self.size, self.itemsize), self.is_cast
        move(self.spans[~cast], bits, READ)
        if cast.any():
            _cast_spans(self.spans[cast], bits, master_nan())
        return bits


def joined(filled: Bits | Scattered) -> Bits:
    return filled.joined() if isinstance(filled, Scattered) else filled


def by_piece(digests: np.ndarray, spans: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """From a digest for each of a chunk's spans, one for each of its pieces."""
    if len(pieces) == len(digests):
        return digests
    return np.add.reduceat(digests, np.searchsorted(spans[:, OFFSET], pieces[:, OFFSET]))


@kernel
def _cast_spans(spans: np.ndarray, bits: np.ndarray, nan: int) -> None:
    for span in spans:
        count = span[ROWS] * span[COLS]
        if span[OFFSET] < 0 or span[OFFSET] + count > len(bits):
            raise IndexError("a span lies outside its chunk")
        round_to_bfloat16(span[ADDRESS], np.int64(bits.ctypes.data) + 2 * span[OFFSET], count, nan)


Filled: TypeAlias = Content | Scattered
Job = tuple[int, Callable[[], Filled]]  # a chunk's number, and how a worker gets its bits


class Sources(NamedTuple):
    """Where one step's shards hold the chunks. `spans` is the same object from step to step, until memory moves."""

    spans: np.ndarray  # in the chunks' order; steps are -1 where only torch can follow a tensor's strides
    owners: np.ndarray  # the shard of each span
    read: Callable[[int], Bits | Scattered]  # gives any chunk, on any thread


def in_place(captured: Captured) -> bool:
    """Whether all the shards exist at once. Otherwise an iterator makes them, and they can be read only once."""
    return isinstance(captured.buckets, list | tuple)


def settled(captured: Captured, spool: Spool) -> Captured:
    """The same weights in a form that can be read twice and in any order: an iterator's are copied."""
    if in_place(captured):
        return captured
    shards = []
    for bucket in captured.buckets:
        for shard in bucket:
            dtype = DTYPES[box_of(shard)[1]]
            room = spool.allocate(shard.tensor.numel() * dtype.itemsize)
            flat = torch.from_numpy(room).view(dtype) if len(room) else torch.empty(0, dtype=dtype)
            copy = flat.view(shard.tensor.shape)
            integers(copy).copy_(integers(shard.tensor.detach().to(dtype)))
            shards.append(shard._replace(tensor=copy, dtype=None))
    return replace(captured, buckets=[shards])


def flattened(captured: Captured) -> list[Shard]:
    return [shard for bucket in captured.buckets for shard in bucket]


class ShardCheck:
    """Checks one step's shards off against the boxes that are expected, and names all that is amiss at the end."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._places = {box: number for number, box in enumerate(boxes)}
        self._seen: Counter[Box] = Counter()

    def check(self, shard: Shard) -> int | None:
        """The shard's place among the boxes; None if it has none or has come before."""
        box = box_of(shard)
        self._seen[box] += 1
        return self._places.get(box) if self._seen[box] == 1 else None

    def close(self) -> None:
        absent = {box[0]: box for box in self._places if box not in self._seen}
        known = {box[0] for box in self._places}
        problems = []
        for box, count in self._seen.items():
            name = box[0]
            if box in self._places:
                problems += [f"{name!r} is repeated"] * (count > 1 and (0 not in box[4] or box[2] == box[4]))
            elif name in absent:
                problems.append(f"{name!r} is {_spelled(box)}, not {_spelled(absent.pop(name))}")
            else:
                problems.append(f"{name!r} is {f'repeated as {_spelled(box)}' if name in known else 'unknown'}")
        if problems := problems + [f"{name!r} is missing" for name in absent]:
            raise WeightsError(
                f"publish: these are not the tensors of the earlier versions: {listed(problems)}. No version was made. "
                "Another model needs another uri."
            )


def _spelled(box: Box) -> str:
    _, dtype, shape, offset, size = box
    return f"{dtype} {shape}" + ("" if size == shape else f" (the box {size} at {offset})")


def _traits(shards: Sequence[Shard]) -> list[Iterator[Any]]:
    """What describes the shards, less their addresses. Lazy, since many new objects set off the garbage collector."""
    tensors = list(map(itemgetter(1), shards))
    return [
        map(itemgetter(0, 2, 3, 4), shards),
        map(attrgetter("dtype", "shape", "is_cpu"), tensors),
        map(torch.Tensor.stride, tensors),
    ]


def _steps_of(tensor: torch.Tensor) -> tuple[int, int]:
    width = tensor.itemsize
    if tensor.is_complex():  # it may be a conjugated view, whose memory is not its values
        return -1, -1
    if tensor.is_contiguous():
        return prod(tensor.shape[-1:]) * width, width
    return (tensor.stride(0) * width, tensor.stride(-1) * width) if tensor.dim() <= 2 else (-1, -1)


class Chunker:
    """Fills the chunks of `grid` from shards with these `boxes`. With a `device`, chunks are tensors there."""

    def __init__(self, schema: Schema, grid: Grid, boxes: Sequence[Box], device: torch.device | None = None) -> None:
        self.boxes, self.grid, self.device = boxes, grid, device
        self._tiles, self._box_of, self._first_row = tiles_of(boxes, schema.index)
        self._blocks = Finder(self._tiles, len(schema)).blocks(grid)
        self._blocks = self._blocks[np.lexsort((self._blocks[:, OFFSET], self._blocks[:, CHUNK]))]
        self._bounds = np.searchsorted(self._blocks[:, CHUNK], np.arange(len(grid) + 1))
        self._traits: list[list[Any]] | None = None  # of the last step's shards: a like step is not checked again
        self._order: list[int] = []  # the shard of each box
        self._steps = np.empty((0, 2), np.int64)  # by box, in bytes, down and across
        self._direct = np.empty(0, bool)  # by box, whether numba can read it where it is
        self._masters = np.empty(0, bool)  # by box, whether numba also casts it, from float32 to bfloat16
        self._addresses: np.ndarray | None = None  # of each box, when what follows was worked out
        self._spans = self._owners = self._indirect = self._strided = np.empty(0)
        self._devices: set[torch.device] = set()

    def reader(self, shards: Sequence[Shard]) -> Callable[[int], Bits]:
        """Gives any chunk's bits, on any thread, for as long as the shards stay as they are."""
        find = self.sources(shards).read
        return lambda chunk: joined(find(chunk))

    def sources(self, shards: Sequence[Shard]) -> Sources:
        """Checks the shards, and waits for whatever is still writing them."""
        if not self._is_known(shards):
            self._learn(shards)
        ordered = list(map(shards.__getitem__, self._order))
        addresses = np.fromiter(map(torch.Tensor.data_ptr, map(itemgetter(1), ordered)), np.int64, len(ordered))
        if self._addresses is None or not np.array_equal(addresses, self._addresses):
            self._place(ordered, addresses)
        if self._devices:  # we read on other streams, and the trainer may have used any of its own
            synchronize(self._devices)
        spans, indirect, strided = self._spans, self._indirect, self._strided
        pinned = any(device.type == "cuda" for device in self._devices)

        def read(chunk: int) -> Bits | Scattered:
            parts = spans[self._bounds[chunk] : self._bounds[chunk + 1]]
            size, width = int(self.grid.sizes[chunk]), int(self.grid.widths[chunk])
            if indirect[chunk]:
                return self._through_torch(parts, ordered, size, width, pinned)
            if strided[chunk]:
                move(parts, bits := scratch(size, width), READ)
                return bits
            if len(parts) == 1 and parts[0, COL_STEP] == width:
                return at_address(int(parts[0, ADDRESS]), size, width)
            return Scattered(parts, size, width)

        return Sources(spans, self._owners, read)

    def _place(self, ordered: Sequence[Shard], addresses: np.ndarray) -> None:
        self._addresses = None
        for shard in ordered:
            check_memory(shard)
        steps, boxes = self._steps[self._box_of], self._box_of[self._blocks[:, TILE]]
        places = np.column_stack([addresses[self._box_of] + self._first_row * steps[:, 0], steps])
        spans = place(self._blocks, self._tiles, places)
        masters, chunks = self._masters[boxes], spans[:, CHUNK]
        widths = np.where(masters, torch.float32.itemsize, self.grid.widths[chunks])  # as the trainer holds them
        indirect, strided = np.zeros((2, len(self.grid)), bool)
        gaps = (spans[:, ROW_STEP] != spans[:, COLS] * widths) | (spans[:, STRIDE] != spans[:, COLS])
        strided[chunks[(spans[:, COL_STEP] != widths) | (gaps & (spans[:, ROWS] > 1))]] = True
        indirect[chunks[~self._direct[boxes] | (masters & strided[chunks])]] = True
        self._spans, self._indirect, self._strided = spans, indirect, strided
        self._owners = np.array(self._order, np.int64)[boxes]
        self._devices = {shard.tensor.device for shard in ordered} if indirect.any() else set()
        self._addresses = addresses

    def _is_known(self, shards: Sequence[Shard]) -> bool:
        known = self._traits
        return (
            known is not None
            and len(known[0]) == len(shards)
            and all(all(map(eq, now, before)) for now, before in zip(_traits(shards), known, strict=True))
        )

    def _learn(self, shards: Sequence[Shard]) -> None:
        expected = ShardCheck(self.boxes)
        found = {expected.check(shard): number for number, shard in enumerate(shards)}
        expected.close()
        self._traits = self._addresses = None
        first = {box: number for number, box in enumerate(self.boxes)}
        self._order = [found[first[box]] for box in self.boxes]
        ordered = [shards[number] for number in self._order]
        self._steps = np.array([_steps_of(shard.tensor) for shard in ordered], np.int64).reshape(-1, 2)
        casts = [(shard.tensor.dtype, shard.dtype or shard.tensor.dtype) for shard in ordered]
        self._masters = np.array([cast == (torch.float32, torch.bfloat16) for cast in casts], bool)
        plain = np.array([stored == published for stored, published in casts], bool)
        on_host = np.array([shard.tensor.is_cpu for shard in ordered], bool) & (self.device is None)
        self._direct = on_host & (plain | self._masters) & (self._steps[:, 1] >= 0)
        self._traits = list(map(list, _traits(shards)))

    def _buffer(self, size: int, width: int, pinned: bool) -> Bits:
        if self.device:
            return torch.empty(size, dtype=INTEGERS[width], device=self.device)
        return scratch(size, width, pinned)

    def _through_torch(self, blocks: np.ndarray, shards: Sequence[Shard], size: int, width: int, pinned: bool) -> Bits:
        if self.device and len(blocks) == 1:
            block = blocks[0].tolist()
            shard = shards[self._box_of[block[TILE]]]
            cast = self._view(block, shard).to(shard.dtype or shard.tensor.dtype)
            return integers(cast).to(self.device).contiguous().view(-1)
        bits = self._buffer(size, width, pinned)
        for block in blocks.tolist():
            self._copy(block, shards[self._box_of[block[TILE]]], bits)
        return bits

    def _view(self, block: list[int], shard: Shard) -> torch.Tensor:
        """A block of a shard as a matrix, not yet cast."""
        tile = self._tiles[block[TILE]].tolist()
        row, col = int(self._first_row[block[TILE]]) + block[ROW] - tile[ROW], block[COL] - tile[COL]
        tensor = shard.tensor.detach()
        if tensor.dim() > 2:  # reshaping may copy, so first narrow to the leading slices that the block touches
            inner = prod(tensor.shape[1:-1])
            tensor, row = tensor[row // inner : (row + block[ROWS] - 1) // inner + 1], row % inner
        return tensor.reshape(-1, prod(tensor.shape[-1:]))[row : row + block[ROWS], col : col + block[COLS]]

    def _copy(self, block: list[int], shard: Shard, bits: Bits) -> None:
        place = to_torch(bits).as_strided((block[ROWS], block[COLS]), (block[STRIDE], 1), block[OFFSET])
        view, dtype = self._view(block, shard), shard.dtype or shard.tensor.dtype
        if dtype != view.dtype and place.device == view.device:  # one pass casts and copies
            place.view(dtype).copy_(view)
        elif view.nbytes < _SMALL_BYTES and all(side.is_cpu and side.is_contiguous() for side in (place, view)):
            memmove(place.data_ptr(), (plain := integers(view)).data_ptr(), plain.nbytes)
        else:  # between devices, torch would send the wider type and cast on the host
            place.copy_(integers(view.to(dtype)))

    def streamed(self, buckets: Iterable[Sequence[Shard]]) -> Iterator[Job]:
        """Copy each shard as it comes. An iterator is always drained, as other ranks may be in its collectives."""
        owners = self._box_of[self._blocks[:, TILE]]
        by_box = np.argsort(owners, kind="stable")
        bounds = np.searchsorted(owners[by_box], np.arange(len(self.boxes) + 1))
        missing = np.diff(self._bounds)  # blocks that each chunk waits for
        filling: dict[int, Bits] = {}
        expected = ShardCheck(self.boxes)
        for bucket in buckets:
            for shard in bucket:
                if (number := expected.check(shard)) is None:
                    continue
                for block in self._blocks[by_box[bounds[number] : bounds[number + 1]]].tolist():
                    chunk = block[CHUNK]
                    if chunk not in filling:
                        size, width = int(self.grid.sizes[chunk]), int(self.grid.widths[chunk])
                        filling[chunk] = self._buffer(size, width, shard.tensor.is_cuda)
                    self._copy(block, shard, filling[chunk])
                    missing[chunk] -= 1
                    if not missing[chunk]:
                        if self.device:
                            finish_current(self.device)
                        yield chunk, [filling.pop(chunk)].pop  # a job that lets go of the bits once it has run
        expected.close()


class Scanner:
    """How a step's weights become the chunks that stages get: `jobs` for the step, then `scan` for each chunk.

    This one only fills them. A built-in diff stage brings one that digests and compares them in a single pass.
    `base` has the bits of each chunk in the last version, and is None if this version is a full one.
    """

    batched = False  # whether `jobs` itself makes the pass, and it has ended on the device when the last chunk is done

    def __init__(self, chunker: Chunker) -> None:
        self.chunker = chunker

    def jobs(self, captured: Captured, base: Sequence[Bits] | None, spool: Spool) -> Iterator[Job]:
        if not in_place(captured):
            return self.chunker.streamed(captured.buckets)
        read = self.chunker.sources(flattened(captured)).read
        return ((chunk, partial(read, chunk)) for chunk in range(len(self.chunker.grid)))

    def scan(self, chunk: int, filled: Filled, base: Sequence[Bits] | None, spool: Spool) -> Content:
        """Called on a worker thread, with what the chunk's job gave."""
        return filled if isinstance(filled, Scanned) else joined(filled)

    def pin(self, base: torch.Tensor) -> None:
        """Called once with the buffer of a base that is on the host."""

    def advance(self, base: Sequence[Bits], deltas: Sequence[tuple[int, Delta]]) -> Sequence[tuple[int, Delta]]:
        """Apply whichever deltas it can apply together to a base that is on a device. Gives those that are left."""
        return deltas
