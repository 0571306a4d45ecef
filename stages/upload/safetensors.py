"""Safetensors files in a folder named for the version: a Hugging Face checkpoint, or a ModelExpress XOR delta."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import zstandard

from refit.pipeline.errors import ConflictError, MissingError, WeightsError, whole_number
from refit.pipeline.geometry.tensors import TENSOR
from refit.pipeline.history.format import FORMAT, Draft, Part, Receipt
from refit.pipeline.history.keys import INDEX
from refit.pipeline.store import Buffer, size_of
from refit.stages.backends.weights.headers import METADATA, HeaderEntry, encode_header
from refit.stages.upload.objects import Uploader

if TYPE_CHECKING:  # as in objects.py, importing this stage does not import torch
    from refit.pipeline.memory.chunk import Sums, TensorBytes

_ADLER = 65521


@dataclass(frozen=True)
class _FilesReceipt(Receipt):
    weight_map: Mapping[str, str]  # the file of each of this rank's tensors
    metadata: Mapping[str, str]

    def copies(self, receipts: Sequence[Receipt], digests: np.ndarray, draft: Draft) -> Mapping[str, bytes]:
        """The index of the version's files, and in a whole version the config and tokenizer."""
        schema, whole = draft.layout.schema, draft.base is None
        place = {"total_size": schema.total_bytes} if whole else {"version": draft.version, "base_version": draft.base}
        maps = [receipt.weight_map for receipt in receipts if isinstance(receipt, _FilesReceipt)]
        index = {
            "metadata": {**self.metadata, **place},
            "weight_map": {name: file for weight_map in maps for name, file in weight_map.items()},
            "refit": {
                "format": FORMAT,
                "digests": {n: f"{d:016x}" for n, d in zip(schema.names, digests.tolist(), strict=True)},
            },
        }
        text = json.dumps(index, sort_keys=True, separators=(",", ":")).encode()
        return {
            f"{draft.folder}/{name}": data for name, data in {**(draft.files if whole else {}), INDEX: text}.items()
        }


class SafetensorsUpload(Uploader):
    """A whole version is split into files of at most `shard_bytes`; a delta has one file for each rank with changes."""

    uses_store = True
    whole_tensors = True
    snapshots = "inline"  # other readers of these files see only the chain

    def __init__(self, shard_bytes: int = 4 << 30) -> None:
        self.shard_bytes = whole_number("upload.shard_bytes", shard_bytes)

    def check(self, draft: Draft) -> None:
        if METADATA in draft.layout.schema.index:
            raise WeightsError("publish: a safetensors file cannot hold a tensor named '__metadata__'.")
        store = self.context.store
        try:
            store.size(f"{draft.folder}/{INDEX}")
        except MissingError:
            return
        raise ConflictError(
            f"publish: {store.uri}/{draft.folder} already exists, and this format keeps a version under its name. "
            "Nothing was overwritten; choose another name."
        )

    def __call__(self, records: list["TensorBytes"], sums: list["Sums"], draft: Draft) -> Receipt:
        schema, chunks = draft.layout.schema, defaultdict[int, list[int]](list)
        for chunk, tensor in enumerate(draft.grid.pieces[:, TENSOR].tolist()):
            chunks[tensor].append(chunk)
        seals, table = self._seals(records, draft), [(0, 0, 0, 0)] * len(records)
        with_adler32 = draft.checksum == "adler32"
        objects: dict[str, list[Buffer]] = {}
        weight_map = {}
        for file, tensors in self._files(draft, chunks, records).items():
            entries, notes = {}, {"format": "pt"} if draft.base is None else {}
            parts: list[Buffer] = []
            places, end = [], 0
            for tensor in sorted(tensors, key=lambda tensor: -schema.widths[tensor]):  # keeps each aligned
                name, start = schema.names[tensor], end
                for chunk in chunks[tensor]:
                    parts.append(records[chunk].data if records[chunk].nbytes else _no_change(_nbytes(draft, chunk)))
                    places.append((chunk, end))
                    end += size_of(parts[-1])
                kind = (schema.dtypes[tensor], schema.shapes[tensor]) if draft.base is None else ("U8", (end - start,))
                entries[name] = HeaderEntry(*kind, start, end)
                if with_adler32:
                    notes[name] = _adler32([(sums[n], _nbytes(draft, n)) for n in chunks[tensor]])
                weight_map[name] = file
            head = encode_header(entries, notes)
            for chunk, offset in places:
                table[chunk] = (len(objects), len(head) + offset, records[chunk].nbytes, seals[chunk])
            objects[f"{draft.folder}/{file}"] = [head, *parts]
        metadata = {"checksum_format": "adler32"} if with_adler32 else {}
        if draft.base is not None:
            metadata |= {"compression_format": "zstd", "delta_encoding": "xor"}
        return _FilesReceipt(Part.of(list(objects), table), self._put(draft, objects), weight_map, metadata)

    def _files(
        self, draft: Draft, chunks: dict[int, list[int]], records: Sequence["TensorBytes"]
    ) -> dict[str, list[int]]:
        """This rank's files and their tensors. The attempt is in each name, so that debris never blocks."""
        placement, schema = draft.layout.placement, draft.layout.schema
        if draft.base is not None:
            changed = [tensor for tensor, numbers in chunks.items() if any(records[chunk].nbytes for chunk in numbers)]
            file = f"model-{draft.rank:05d}-of-{placement.ranks:05d}-{draft.attempt}.safetensors"
            return {file: changed} if changed else {}
        owners = np.array([table[0, 0] if len(table) else 0 for table in placement.tables])[placement.table_of]
        files: list[tuple[int, list[int]]] = []
        room = 0
        for tensor in np.argsort(owners, kind="stable").tolist():
            if not files or files[-1][0] != owners[tensor] or schema.nbytes[tensor] > room:
                files.append((owners[tensor], []))
                room = self.shard_bytes
            files[-1][1].append(tensor)
            room -= schema.nbytes[tensor]
        return {
            f"model-{number:05d}-of-{len(files):05d}-{draft.attempt}.safetensors": tensors
            for number, (owner, tensors) in enumerate(files, 1)
            if owner == draft.rank
        }


def _nbytes(draft: Draft, chunk: int) -> int:
    return int(draft.grid.sizes[chunk] * draft.grid.widths[chunk])


@lru_cache(64)
def _no_change(nbytes: int) -> bytes:
    """The frame of a chunk that did not change, in a tensor that did."""
    return zstandard.compress(bytes(nbytes), 1)


def _adler32(chunks: Sequence[tuple["Sums", int]]) -> str:
    """The checksum of a tensor, from its chunks' and their lengths."""
    from refit.pipeline.memory.chunk import Adler32Sums

    low, high = 1, 0
    for sums, length in chunks:
        assert isinstance(sums, Adler32Sums)
        high = (high + (sums.adler32 >> 16) + length * (low - 1)) % _ADLER
        low = (low + (sums.adler32 & 0xFFFF) - 1) % _ADLER
    return f"{high << 16 | low:08x}"
