"""The checksum stage. Each variant digests the captured bits, never the diff's output; they differ in what they add."""

import zlib

import xxhash

from refit.pipeline.contracts.publishing import Checksummer
from refit.pipeline.history.draft import Draft
from refit.pipeline.memory.bits import to_host
from refit.pipeline.memory.chunk import Chunk, Sums
from refit.pipeline.store import Buffer
from refit.stages.weights.interchange import Adler32Sums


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

    def __call__(self, chunk: Chunk, draft: Draft | None = None) -> Sums:
        sums = super().__call__(chunk)
        if draft and draft.layout.packed:  # no format with packed chunks has a place for it
            return sums
        return Adler32Sums(sums.tensors, sums.digests, zlib.adler32(to_host(chunk.bits)))  # type: ignore[arg-type]

    def seal(self, data: Buffer) -> int:
        return zlib.adler32(data)  # type: ignore[arg-type]
