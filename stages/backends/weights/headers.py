"""The header of a safetensors file. That library reads and writes whole files, and Refit streams and maps them."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from refit.pipeline.history.format import MAX_DOCUMENT_BYTES
from refit.pipeline.store import Store

METADATA = "__metadata__"  # the one key that is not a tensor's name
_Count = Annotated[int, msgspec.Meta(ge=0)]


class HeaderEntry(NamedTuple):
    """A tensor's dtype, its shape as torch counts it, and its bytes, counted from the end of the header."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class _Written(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[_Count, _Count]


def encode_header(entries: Mapping[str, HeaderEntry], metadata: Mapping[str, str], size: int = 0) -> bytes:
    """The start of a file, padded to `size` bytes if that is given, and so that the tensors are aligned."""
    header: dict[str, object] = {METADATA: metadata}
    for name, (dtype, shape, start, end) in entries.items():
        written = [*shape[:-1], 2 * shape[-1]] if _holds_pairs(dtype, shape) else shape
        header[name] = {"dtype": dtype, "shape": written, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode().ljust(size - 8)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def header_size(start: Any) -> int:
    """Where the tensors begin, given at least the file's first 8 bytes."""
    return 8 + int.from_bytes(bytes(start[:8]), "little")


def decode_header(header: Any) -> tuple[dict[str, HeaderEntry], dict[str, str]]:
    """The entries and the metadata in a file's first `header_size` bytes. Raises ValueError if they are malformed."""
    try:
        raw = msgspec.json.decode(memoryview(header)[8:], type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(raw.pop(METADATA, b"null"), type=dict[str, str] | None)  # type: ignore[call-overload]
        written = {name: msgspec.json.decode(text, type=_Written) for name, text in raw.items()}
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(error) from None
    entries = {n: HeaderEntry(w.dtype, torch_shape(w.dtype, w.shape), *w.data_offsets) for n, w in written.items()}
    return entries, metadata or {}


def stored_header(store: Store, key: str, size: int) -> tuple[dict[str, HeaderEntry], dict[str, str], int]:
    """`decode_header` and `header_size` of an object of `size` bytes."""
    store.read_into(key, 0, length := np.empty(8, np.uint8))
    if (start := header_size(length)) > min(size, MAX_DOCUMENT_BYTES):
        raise ValueError("it is cut off, or is not a safetensors file")
    store.read_into(key, 0, header := np.empty(start, np.uint8))
    return *decode_header(header.data), start


def torch_shape(dtype: str, written: Sequence[int]) -> tuple[int, ...]:
    """The shape that torch gives a tensor whose header says `written`."""
    if not _holds_pairs(dtype, written):
        return tuple(written)
    if written[-1] % 2:
        raise ValueError(f"the 4-bit shape {tuple(written)} is not a whole number of bytes across")
    return (*written[:-1], written[-1] // 2)


def _holds_pairs(dtype: str, shape: Sequence[int]) -> bool:
    """A header counts 4-bit values, where torch counts the bytes that hold two."""
    return dtype == "F4" and len(shape) > 0
