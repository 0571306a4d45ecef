"""General-purpose compression of one buffer, never unpacked past the size that the caller expects."""

import sys
import threading
from typing import Any

import numpy as np
import zstandard

from refit.pipeline.errors import ConfigError, IntegrityError
from refit.pipeline.store import Buffer

# `zstd` compresses, because `zstandard` cannot set every option below. `zstandard` decompresses, to an exact size.
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

METHODS = ("none", "zstd", "lz4")  # a method's place here is stored
_threads = threading.local()  # zstd's contexts are not thread-safe, and costly to make
_Option = zstd.CompressionParameter
# For skewed bytes with few repeats, in which a search for short matches would cost time and even space.
NOISY: dict[int, int] = {_Option.min_match: 7, _Option.hash_log: 6}
# For a few common bytes in random order, which match by chance all the time: it searches at only every 24th byte. That
# would turn Huffman coding off, so ZSTD_c_literalCompressionMode, which has no name here, turns it on again.
FEW_SYMBOLS = NOISY | {_Option.target_length: 24, 1002: 1}


def check(method: str, level: object) -> None:
    if method not in METHODS:
        raise ConfigError(f"encode.compression is {method!r}; it must be one of {', '.join(METHODS)}.")
    if type(level) is not int or not -100 <= level <= 19:
        raise ConfigError(f"encode.level is {level!r}; it must be a whole number from -100 to 19.")


def compress(data: Buffer, method: str, level: int, tuning: dict[int, int] | None = None) -> Buffer:
    """`tuning` has options for zstd's level 1. At other levels it is ignored."""
    if method == "none":
        return data
    if method == "lz4":
        return bytes(_lz4().compress(data))
    options = {_Option.compression_level: level, **(tuning if tuning and level == 1 else {})}
    compressors, key = vars(_threads).setdefault("compressors", {}), tuple(options.items())
    compressors[key] = compressor = compressors.get(key) or zstd.ZstdCompressor(options=options)
    return bytes(compressor.compress(data, compressor.FLUSH_FRAME))  # type: ignore[arg-type]


def decompress(data: np.ndarray, method: str, size: int) -> np.ndarray:
    """Exactly `size` bytes, from one frame."""
    if not hasattr(_threads, "decompressor"):
        _threads.decompressor = zstandard.ZstdDecompressor()
    try:
        if method == "lz4":
            out = _lz4().decompress(data, size)
        elif (declared := zstandard.frame_content_size(data.data)) == size:
            out = _threads.decompressor.decompress(data)
        else:
            raise IntegrityError(f"a frame declares {declared:,} bytes where {size:,} belong")
    except (zstandard.ZstdError, OSError, ValueError) as error:
        raise IntegrityError(f"it does not decompress ({error})") from None
    if len(out) != size:
        raise IntegrityError(f"a frame holds {len(out):,} bytes where {size:,} belong")
    return np.frombuffer(out, np.uint8)


def _lz4() -> Any:
    import pyarrow

    return pyarrow.Codec("lz4")
