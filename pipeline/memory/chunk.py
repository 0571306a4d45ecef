"""What flows between the stages that work a chunk at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from refit.pipeline.geometry.tensors import COLS, ROWS, TENSOR, Schema, Shard, box_of, matrix
from refit.pipeline.memory.bits import Bits, combined, integers, to_host, to_torch
from refit.pipeline.memory.digest import digest_pieces
from refit.pipeline.runtime.jit import AHEAD, kernel, prefetch, prefetchable, width_of
from refit.pipeline.store import Buffer, size_of

SPARSE = 8  # a chunk's changes are listed if at most one element in so many has changed


class Changes(NamedTuple):
    """The elements of a chunk whose bits differ from the base's. All three arrays are on the host."""

    positions: np.ndarray  # ascending uint32
    old: np.ndarray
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

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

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
        return self.content.nbytes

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

    @property
    def changed_bytes(self) -> int:
        return (len(self.values) if self.changed is None else self.changed) * self.values.itemsize

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.positions is None else self.positions.nbytes)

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


class Whole(Delta):
    """Every element's new bits: what a version with no base is made of."""

    @classmethod
    def of(cls, chunk: Chunk) -> "Whole":
        return cls(chunk.size, chunk.host_bits)


class XorDelta(Delta):
    """A delta whose `op` is always `Op.XOR`."""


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
        tensors, at = np.unique(
            np.concatenate([np.empty(0, np.int64), *(p.tensors for p in parts)]), return_inverse=True
        )
        digests = np.zeros(len(tensors), np.uint64)
        np.add.at(digests, at, np.concatenate([np.empty(0, np.uint64), *(part.digests for part in parts)]))
        return Sums(tensors, digests)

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
