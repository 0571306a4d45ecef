"""General-purpose compression of one buffer, never unpacked past the size that the caller expects."""

import sys
import threading
from typing import Any

import numpy as np
import zstandard

from refit.pipeline.errors import ConfigError, IntegrityError
from refit.pipeline.store import Buffer

# zstandard unpacks faster, but it cannot set the options below.
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

METHODS = ("none", "zstd", "lz4")  # a method's place here is stored
_threads = threading.local()  # zstd's contexts are not thread-safe, and costly to make
_Option = zstd.CompressionParameter
# Look for a match only at every 24th byte. That would turn Huffman coding off, so ZSTD_c_literalCompressionMode, which
# has only a number here, turns it on again.
_LONG_RUNS_ONLY = {_Option.target_length: 24, _Option.min_match: 7, _Option.hash_log: 6, 1002: 1}


def check(method: str, level: object) -> None:
    if method not in METHODS:
        raise ConfigError(f"encode.compression is {method!r}; it must be one of {', '.join(METHODS)}.")
    if type(level) is not int or not -100 <= level <= 19:
        raise ConfigError(f"encode.level is {level!r}; it must be a whole number from -100 to 19.")


def compress(data: Buffer, method: str, level: int, noisy: bool = False) -> Buffer:
    """`noisy` data has skewed bytes but few repeats, so a search for matches would cost time and even space."""
    if method == "none":
        return data
    if method == "lz4":
        return bytes(_lz4().compress(data))
    compressors = vars(_threads).setdefault("compressors", {})
    if (level, noisy) not in compressors:
        tuned = _LONG_RUNS_ONLY if noisy and level == 1 else {}
        compressors[level, noisy] = zstd.ZstdCompressor(options={_Option.compression_level: level, **tuned})
    return bytes(compressors[level, noisy].compress(data, zstd.ZstdCompressor.FLUSH_FRAME))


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
