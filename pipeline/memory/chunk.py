"""What flows between the stages that work a chunk at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from refit.pipeline.geometry.tensors import COLS, ROWS, TENSOR, Schema, Shard, box_of, matrix
from refit.pipeline.memory.bits import UNSIGNED, Bits, combined, integers, to_host, to_torch
from refit.pipeline.memory.digest import digest_pieces
from refit.pipeline.runtime.jit import AHEAD, inlined, kernel, prefetch, prefetchable, width_of
from refit.pipeline.store import Buffer, size_of

SPARSE = 4  # a chunk's changes are listed if at most one element in so many has changed
GAP_BYTES = 4
STRETCH = 1024  # changes between two of a delta's `milestones`
NO_PLANE, _NO_POSITIONS = np.frombuffer(b"", np.uint8), np.empty(0, np.uint32)


class Changes(NamedTuple):
    """The elements of a chunk whose bits differ from the base's, on the host."""

    delta: "Delta"  # sparse, and by `Op.ADD`
    new: np.ndarray


@dataclass(eq=False)
class Scanned:
    """What the diff stage's pass found in a chunk. The built-in stages need no more, unless much has changed."""

    size: int
    itemsize: int
    digests: np.ndarray  # of each piece of the captured bits; never of a base and a delta, which would be circular
    source: np.ndarray | Callable[[], np.ndarray]  # the captured bits, or how to make a copy if a stage asks for them
    device: torch.device | None = None  # where the base is, and so where stages expect the bits; None for numpy arrays
    base: Bits | None = None  # what the chunk was compared with
    changes: Changes | None = None  # None with no base, or if too much changed
    changed: int | None = None  # how many elements differ, if they were counted
    _copy: np.ndarray | None = None

    def on_host(self) -> np.ndarray:
        if isinstance(self.source, np.ndarray):
            return self.source
        if self._copy is None:
            self._copy = self.source()
        return self._copy


Content: TypeAlias = Bits | Scanned


@dataclass(frozen=True, eq=False)
class Chunk:
    """A cache-sized run of one tensor, or several small tensors joined. Stages read it and never write to it."""

    content: Content
    pieces: np.ndarray = field(repr=False)
    schema: Schema = field(repr=False)

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str = "tensor") -> "Chunk":
        """A whole tensor as one chunk, to try a stage on."""
        _, dtype, shape, _, _ = box_of(Shard(name, tensor))
        rows, cols = matrix(shape)
        bits = integers(tensor).contiguous().view(-1)
        pieces = np.array([[0, 0, rows, 0, cols, 0, 0]] if rows * cols else [], np.int64).reshape(-1, 7)
        return cls(to_host(bits) if tensor.is_cpu else bits, pieces, Schema((name,), (dtype,), (shape,)))

    @property
    def bits(self) -> Bits:
        """Flat unsigned numpy integers of the elements' width; a torch tensor with diff.base=device."""
        if not isinstance(content := self.content, Scanned):
            return content
        return content.on_host() if content.device is None else to_torch(content.on_host()).to(content.device)

    @property
    def host_bits(self) -> np.ndarray:
        """The bits as numpy integers, wherever the base is."""
        return self.content.on_host() if isinstance(self.content, Scanned) else to_host(self.bits)

    @property
    def size(self) -> int:
        return self.content.size if isinstance(self.content, Scanned) else len(self.content)

    @property
    def nbytes(self) -> int:
        return self.size * self.content.itemsize

    @property
    def names(self) -> list[str]:
        """The tensor of each piece, in order."""
        return [self.schema.names[tensor] for tensor in self.pieces[:, TENSOR]]

    @property
    def sizes(self) -> np.ndarray:
        """The elements in each piece."""
        return self.pieces[:, ROWS] * self.pieces[:, COLS]

    def digests(self) -> np.ndarray:
        """The digest of each piece. The bits are read for it, unless the diff stage's pass has taken it."""
        return self.content.digests if isinstance(self.content, Scanned) else digest_pieces(self.pieces, self.content)


class Op(IntEnum):
    """How a delta's values combine with the base's. The numbers are stored."""

    SET = 0
    ADD = 1  # as integers, wrapping around
    XOR = 2


@dataclass(frozen=True, eq=False)
class Delta:
    """How a chunk differs from its base."""

    size: int  # elements in the chunk
    values: np.ndarray  # unsigned, of the elements' width
    positions: np.ndarray | None = None  # ascending uint32; None means every element
    op: Op = Op.SET
    changed: int | None = None  # how many elements differ, if fewer than there are values
    # `Planes` knows these without working out its arrays.
    count: int = field(init=False, repr=False)
    width: int = field(init=False, repr=False)
    sparse: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        vars(self).update(count=len(self.values), width=self.values.itemsize, sparse=self.positions is not None)

    @property
    def changed_bytes(self) -> int:
        return (self.count if self.changed is None else self.changed) * self.width

    @property
    def nbytes(self) -> int:
        return self.count * (self.width + GAP_BYTES * self.sparse)

    def joined(self) -> "Delta":
        """The same delta, with its arrays at hand."""
        return self

    def apply(self, bits: Bits) -> None:
        """Turn the base's bits into the new ones, in place."""
        if not len(self.values):
            return
        if isinstance(bits, torch.Tensor):
            values = to_torch(self.values).to(bits.device)
            at = None if self.positions is None else to_torch(self.positions).to(bits.device).long()
            touched = bits if at is None else bits[at]
            if self.op is Op.SET:
                touched.copy_(values)
            else:
                (touched.add_ if self.op is Op.ADD else touched.bitwise_xor_)(values)
            if at is not None:
                bits[at] = touched
        elif self.positions is not None:
            _scatter(bits, self.positions, self.values, int(self.op))
        elif self.op is Op.SET:
            np.copyto(bits, self.values)
        else:
            (np.add if self.op is Op.ADD else np.bitwise_xor)(bits, self.values, out=bits)


class Planes(Delta):
    """A delta as it is stored, and as a device makes and takes it. It is joined only if its arrays are asked for.

    A plane holds the lowest byte of every value, or the next, and so on. Four more hold the gaps: how many elements are
    skipped before each position. A plane that would be all zero is empty. Alike bytes compress better side by side.
    """

    rows: tuple[np.ndarray, ...]

    def __new__(cls, *_: Any, **fields: Any) -> Any:
        """`dataclasses.replace` passes the arrays, and gets a plain delta."""
        return Delta(**fields) if "values" in fields else super().__new__(cls)

    def __init__(self, size: int, rows: Sequence[np.ndarray], count: int, op: Op, sparse: bool = True) -> None:
        for row in rows:
            row.flags.writeable = False  # the kernels take arrays of one type
        vars(self).update(size=size, rows=tuple(rows), width=len(rows) - GAP_BYTES, count=count, op=op, sparse=sparse)

    @classmethod
    def of(cls, delta: Delta) -> "Planes":
        if isinstance(delta, Planes):
            return cls(delta.size, delta.rows, delta.count, delta.op, delta.sparse)
        # Large arrays from numpy get huge pages, which those that a kernel makes do not.
        rows = np.empty((delta.width + GAP_BYTES, delta.count), np.uint8)
        used = _split(delta.values, int(delta.op), delta.positions if delta.sparse else _NO_POSITIONS, rows)
        planes = [row if used[number] else NO_PLANE for number, row in enumerate(rows)]
        return cls(delta.size, planes, delta.count, delta.op, delta.sparse)

    def joined(self) -> Delta:
        values, positions = np.empty(self.count, UNSIGNED[self.width]), np.empty(self.count * self.sparse, np.uint32)
        _join(self.rows, int(self.op), values, positions)
        return Delta(self.size, values, positions if self.sparse else None, self.op)

    @property
    def milestones(self) -> np.ndarray:
        """One past the position of the change before each run of `STRETCH` changes; and one past the last change."""
        if "milestones" not in vars(self):  # in Python 3.11, `cached_property` would let in one thread at a time
            vars(self)["milestones"] = _milestones(self.rows[self.width :], self.count)
        return np.asarray(vars(self)["milestones"])

    _plain = cached_property(joined)
    values: Any = property(lambda self: self._plain.values)
    positions: Any = property(lambda self: self._plain.positions)

    def apply(self, bits: Bits) -> None:
        self.joined().apply(bits)


def presence(planes: Sequence[np.ndarray]) -> int:
    """A bit for each plane that is not all zero."""
    return sum(1 << number for number, plane in enumerate(planes) if len(plane))


class Whole(Delta):
    """Every element's new bits: what a version with no base is made of."""

    @classmethod
    def of(cls, chunk: Chunk) -> "Whole":
        return cls(chunk.size, chunk.host_bits)


class XorDelta(Delta):
    """A delta whose `op` is always `Op.XOR`."""

    @classmethod
    def of(cls, delta: Delta) -> "XorDelta":
        return cls(delta.size, delta.values, delta.positions, Op.XOR, delta.changed)


@dataclass(frozen=True, eq=False)
class Record:
    """An encoded delta. Empty data means that the chunk did not change, and is never decoded."""

    data: Buffer

    @property
    def nbytes(self) -> int:
        return size_of(self.data)


class TensorBytes(Record):
    """A record that, joined with the others of its tensor, is that tensor's entry in a safetensors file."""


@dataclass(frozen=True, eq=False)
class Sums:
    """What some pieces add to their tensors' digests."""

    tensors: np.ndarray
    digests: np.ndarray

    @staticmethod
    def merge(parts: Sequence["Sums"]) -> "Sums":
        """The same sums, with each tensor once."""
        parts = [Sums(np.empty(0, np.int64), np.empty(0, np.uint64)), *parts]
        tensors, at = np.unique(np.concatenate([part.tensors for part in parts]), return_inverse=True)
        return Sums(tensors, Sums(at, np.concatenate([part.digests for part in parts])).by_tensor(len(tensors)))

    def by_tensor(self, count: int) -> np.ndarray:
        digests = np.zeros(count, np.uint64)
        np.add.at(digests, self.tensors, self.digests)
        return digests


@dataclass(frozen=True, eq=False)
class Adler32Sums(Sums):
    adler32: int = 1  # of the chunk's new bytes


@kernel
def _scatter(bits: np.ndarray, positions: np.ndarray, values: np.ndarray, op: int) -> None:
    if len(positions) != len(values):
        raise IndexError("a delta needs one value for each position")
    outside = False
    for at in range(np.uint64(len(positions))):
        outside |= positions[at] >= len(bits)
    if outside:
        raise IndexError("a position lies outside its chunk")
    start = np.int64(bits.ctypes.data)
    for at in range(prefetchable(positions)):
        prefetch(start + np.int64(positions[at + AHEAD]) * width_of(bits))
        bits[positions[at]] = combined(bits[positions[at]], values[at], op)
    for at in range(prefetchable(positions), np.uint64(len(positions))):
        bits[positions[at]] = combined(bits[positions[at]], values[at], op)


@kernel
def _split(values: np.ndarray, op: int, positions: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Fill the planes of the values, and then of the gaps. Gives flags for those that are not all zero.

    A value's sign moves to its lowest bit, which gives the exponent of a bfloat16 or a float32 a byte of its own. A
    negative difference is also inverted, so that small ones become small numbers. Values of `Op.XOR` stay as they are.
    """
    if len(positions) not in (0, len(values)):
        raise IndexError("a delta needs one value for each position")
    used = np.zeros(len(planes), np.bool_)
    words, gaps = np.empty(STRETCH, values.dtype), np.empty(STRETCH, np.uint32)  # small, so that they stay cached
    one, kind, top = np.uint64(1), values.dtype.type, np.uint64(8 * width_of(values) - 1)
    for start in range(0, len(values), STRETCH):
        some, places = values[start : start + STRETCH], positions[start : start + STRETCH]
        for at in range(len(some)):
            sign = some[at] >> top
            word = kind(some[at] << one) ^ kind(np.uint64(0) - sign if op == Op.ADD.value else sign)
            words[at] = some[at] if op == Op.XOR.value else word
        _spread(words[: len(some)], planes, used, 0, start)
        if len(places):
            gaps[0] = places[0] - positions[start - 1] - one if start else places[0]
            for at in range(1, len(places)):
                gaps[at] = places[at] - places[at - 1] - one
            _spread(gaps[: len(places)], planes, used, width_of(values), start)
    return used


@inlined
def _spread(words: np.ndarray, planes: np.ndarray, used: np.ndarray, first: int, start: int) -> None:
    """Put the words' bytes into the planes from `first` on. A plane is left untouched until a byte is not zero."""
    kind = words.dtype.type
    seen = kind(0)
    for at in range(len(words)):
        seen = kind(seen | words[at])
    for byte in range(width_of(words)):
        plane, shift = planes[first + byte], np.uint8(8 * byte)
        if np.uint8(seen >> shift) and not used[first + byte]:
            plane[:start], used[first + byte] = 0, True
        part = plane[start:]
        for at in range(len(words) * used[first + byte]):
            part[at] = words[at] >> shift


@kernel
def _join(planes: tuple[np.ndarray, ...], op: int, values: np.ndarray, positions: np.ndarray) -> None:
    """Undo `_split`, into `values` and `positions`."""
    _merge(planes, 0, values)
    _merge(planes, values.itemsize, positions)
    one, kind, top = np.uint64(1), values.dtype.type, np.uint64(8 * width_of(values) - 1)
    for at in range(len(values) * (op != Op.XOR.value)):
        sign = values[at] & one
        values[at] = kind(values[at] >> one) ^ kind(np.uint64(0) - sign if op == Op.ADD.value else sign << top)
    position: Any = -1
    for at in range(len(positions)):
        position += np.int64(positions[at]) + 1
        positions[at] = position


@kernel
def _merge(planes: tuple[np.ndarray, ...], first: int, out: np.ndarray) -> None:
    kind = out.dtype.type
    for at in range(len(out)):
        out[at] = 0
    for byte in range(out.itemsize):
        plane, shift = planes[first + byte], np.uint64(8 * byte)
        if len(plane) not in (0, len(out)):
            raise IndexError("a plane needs one byte for each value")
        for at in range(len(plane)):
            out[at] |= kind(np.uint64(plane[at]) << shift)


@kernel
def _milestones(gaps: tuple[np.ndarray, ...], count: int) -> np.ndarray:
    found = np.zeros((count + STRETCH - 1) // STRETCH + 1, np.int64)
    for number in range(len(found) - 1):
        found[number + 1] = found[number] + min(STRETCH, count - number * STRETCH)
        for byte, plane in enumerate(gaps):
            part, total = plane[number * STRETCH :][:STRETCH], np.uint32(0)
            for at in range(len(part)):
                total = np.uint32(total + part[at])
            found[number + 1] += np.int64(total) << 8 * byte
    return found
