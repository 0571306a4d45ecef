"""Applying one tensor's foreign delta, and the checksums that come with it."""

import zlib
from collections.abc import Iterator

import numpy as np
import xxhash
import zstandard

from refit.pipeline.errors import ConfigError, IntegrityError

BLOCK = 1 << 20


def checksum(kind: str, data: np.ndarray) -> str:
    if kind == "adler32":
        return f"{zlib.adler32(data.data):08x}"
    if kind == "xxh3-128":
        return xxhash.xxh3_128_hexdigest(data.data)
    try:
        from blake3 import blake3
    except ImportError:
        raise ConfigError("This history has blake3 checksums. Run: pip install 'rl-refit[slime]'") from None
    return blake3(data.data).hexdigest()


def apply(encoding: str, packed: np.ndarray, data: np.ndarray, kind: str, expected: str) -> None:
    """Change `data` in place into the bytes that have the `expected` checksum, or leave it as it was."""
    undo = (_xor if encoding == "xor" else _overwrite)(packed, data)
    next(undo)
    try:
        if (found := checksum(kind, data)) != expected.lower():
            raise IntegrityError(
                f"its {kind} is {found} after the delta, and should be {expected}. The shard is damaged, or seed= is "
                "not the checkpoint that the trainer started from"
            )
    except BaseException:
        next(undo, None)
        raise


def _xor(packed: np.ndarray, data: np.ndarray) -> Iterator[None]:
    """Applies it and yields; resumed, it undoes that."""
    done = 0

    def flip(limit: int) -> None:
        nonlocal done
        done = 0
        for block in _blocks(packed, data.size) if limit else ():
            data[done : done + block.size] ^= block
            done += block.size
            if done == limit:
                break

    try:
        flip(data.size + 1)
        if done != data.size:
            raise IntegrityError(f"its delta has {done:,} bytes, and the tensor {data.size:,}")
    except IntegrityError:
        flip(done)
        raise
    yield
    flip(done)


def _overwrite(packed: np.ndarray, data: np.ndarray) -> Iterator[None]:
    """A count, that many byte offsets, and that many new bytes. Applies it and yields; resumed, it undoes that."""
    raw = np.concatenate([np.empty(0, np.uint8), *_blocks(packed, 4 + 5 * data.size)])
    count = int.from_bytes(raw[:4].tobytes(), "little")
    if raw.size != 4 + 5 * count:
        raise IntegrityError(f"its delta has {raw.size:,} bytes, which does not fit its count of {count:,} changes")
    offsets = raw[4 : 4 + 4 * count].view("<u4")
    if count and int(offsets.max()) >= data.size:
        raise IntegrityError(f"its delta writes past the tensor's {data.size:,} bytes")
    old = data[offsets]
    data[offsets] = raw[4 + 4 * count :]
    yield
    data[offsets] = old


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
