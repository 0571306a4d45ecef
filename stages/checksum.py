"""The checksum stage. Each variant digests the captured bits, never the diff's output; they differ in what they add."""

import zlib
from typing import TYPE_CHECKING

import xxhash

from refit.pipeline.geometry.tensors import TENSOR
from refit.pipeline.history.format import Draft
from refit.pipeline.stage import Stage
from refit.pipeline.store import Buffer

if TYPE_CHECKING:  # `refit gc` checks records, and does not import torch for that
    from refit.pipeline.memory.chunk import Chunk, Sums


class Checksummer(Stage):
    """Protects each stored record with a checksum. A subscriber needs a stage of the same `name` in its graph.

    1. `__call__(chunk)` gives the chunk's share of its tensors' digests, for each chunk, on worker threads. Generators
       compute the same digests from their live weights, so an override must return what this one returns.
    2. `seal(data)` gives the checksum of a record as it is uploaded. The manifest stores it.
    3. A generator calls `seal(data)` on each record that it has fetched, and refuses one whose checksum differs.
    """

    slot = "checksum"
    name: str  # stored in manifests

    def __call__(self, chunk: "Chunk") -> "Sums":
        from refit.pipeline.memory.chunk import Sums

        return Sums(chunk.pieces[:, TENSOR], chunk.digests())

    def seal(self, data: Buffer) -> int:
        """An unsigned 32-bit checksum of `data`; always 0 for none."""
        return 0


class DigestChecksum(Checksummer):
    """The digest alone. Damage is still found before any write, but is named by tensor, not by object."""

    name = "digest"


class Xxh3Checksum(DigestChecksum):
    """The digest, and xxh3 on each stored record."""

    name = "xxh3"

    def seal(self, data: Buffer) -> int:
        return xxhash.xxh3_64_intdigest(data) & 0xFFFFFFFF  # type: ignore[arg-type]


class Adler32Checksum(DigestChecksum):
    """The digest, adler32 on each stored record, and in safetensors files the adler32 that ModelExpress checks."""

    name = "adler32"

    def __call__(self, chunk: "Chunk", draft: Draft | None = None) -> "Sums":
        from refit.pipeline.memory.bits import to_host
        from refit.pipeline.memory.chunk import Adler32Sums

        sums = super().__call__(chunk)
        if draft and draft.layout.packed:  # no format with packed chunks has a place for it
            return sums
        return Adler32Sums(sums.tensors, sums.digests, zlib.adler32(to_host(chunk.bits)))  # type: ignore[arg-type]

    def seal(self, data: Buffer) -> int:
        return zlib.adler32(data)  # type: ignore[arg-type]
