"""Capture, diff, encode and checksum: the stages that see the weights, a chunk at a time."""

import struct
import zlib
from collections.abc import Callable, Mapping

import numpy as np
import torch

import refit

_HEADER = struct.Struct("<B?I")  # the operation, whether there are positions, and the count of values


class StateDictCapture(refit.Stage):
    """A module's state dict, or a mapping of names to tensors, read in place."""

    def __call__(self, weights: torch.nn.Module | Mapping[str, torch.Tensor]) -> refit.Captured:
        tensors = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
        return refit.Captured([[refit.Shard(name, tensor) for name, tensor in tensors.items()]])


class NumpyDiff(refit.Stage):
    """The position and the new bits of each element that changed."""

    def __call__(self, chunk: refit.Chunk, base: refit.Chunk) -> refit.Delta:
        bits = chunk.bits
        positions = np.flatnonzero(bits != base.bits).astype(np.uint32)
        return refit.Delta(chunk.size, bits[positions], positions)


class DeflateEncode(refit.Encoder):
    """Positions and values, under zlib."""

    name = "deflate"

    def __init__(self, level: int = 1) -> None:
        self.level = level

    def __call__(self, delta: refit.Delta) -> refit.Record:
        if not len(delta.values):
            return refit.Record(b"")
        positions = b"" if delta.positions is None else delta.positions.tobytes()
        header = _HEADER.pack(delta.op, bool(positions), len(delta.values))
        return refit.Record(header + zlib.compress(positions + delta.values.tobytes(), self.level))

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> refit.Delta:
        """The record is not trusted, so nothing in it may claim more room than the chunk has."""
        try:
            op, sparse, count = _HEADER.unpack_from(data)
            stream = zlib.decompressobj()
            body = stream.decompress(data[_HEADER.size :], size * (4 + width) + 1)
            positions = np.frombuffer(body, np.uint32, count) if sparse else None
            values = np.frombuffer(body, f"u{width}", offset=4 * count * sparse)
            fits = (
                count == size if positions is None else positions[-1] < size and (positions[1:] > positions[:-1]).all()
            )
            if not (stream.eof and fits and len(values) == count):
                raise ValueError("it does not fit its chunk")
            return refit.Delta(size, values.copy(), None if positions is None else positions.copy(), refit.Op(op))
        except (struct.error, zlib.error, ValueError, IndexError) as error:
            raise refit.IntegrityError(str(error)) from None


class Crc32Checksum(refit.Checksummer):
    """CRC-32 on each stored record. The tensors' digests are inherited, as generators must compute the same."""

    name = "crc32"

    def seal(self, data: bytes | np.ndarray) -> int:
        return zlib.crc32(data)
