"""What a source tells the control plane about its memory."""

from typing import TypeVar

import msgspec
import xxhash

from refit.pipeline.errors import FormatError, IntegrityError
from refit.stages.nixl.exposure import Endpoint

FORMAT = 1
TRAINER, PEER = "trainer", "peer"
COMING = "coming"  # the slot in which a trainer names the version that it is about to serve
BASE, PATCH = 0, 1  # a trainer's regions

T = TypeVar("T")


class Table(msgspec.Struct, frozen=True, kw_only=True):
    """All that stays the same from step to step.

    Names, dtypes, shapes and boxes are given by a digest, and tensors' digests by the version's fingerprint: every
    reader has both from the manifest, and a copy from each rank would grow with tensors times ranks.
    """

    format: int = FORMAT
    kind: str
    layout: str  # a digest of the tensors, and of the boxes that this rank holds
    endpoint: Endpoint
    places: bytes = b""  # a peer's boxes, as int64 rows of (region, offset, row step, column step)


class Note(msgspec.Struct, frozen=True, kw_only=True):
    """What changes with each version."""

    format: int = FORMAT
    fingerprint: str
    patch: bool = False  # whether the PATCH region holds this version's records, one after another


class _Format(msgspec.Struct):
    format: int


def structure_of(packed_table: bytes) -> str:
    """Equal for as long as a plan stays right: it changes when an address moves or an agent starts anew."""
    return xxhash.xxh3_128_hexdigest(packed_table)


def pack(document: Table | Note) -> bytes:
    return msgspec.msgpack.encode(document)


def unpack(data: bytes, kind: type[T]) -> T:
    try:
        if (found := msgspec.msgpack.decode(data, type=_Format).format) > FORMAT:
            raise FormatError(f"it is in format {found}, and this release reads up to {FORMAT}; upgrade rl-refit")
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise IntegrityError(f"it is damaged: {error}") from None
