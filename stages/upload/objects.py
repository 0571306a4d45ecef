"""Records one after another in a few objects. The manifest says where each is, so a reader can fetch any alone."""

import copy
from typing import Self

from refit.pipeline.contracts.context import Context
from refit.pipeline.contracts.publishing import Uploader
from refit.pipeline.errors import ConfigError
from refit.pipeline.history.draft import Draft, Receipt
from refit.pipeline.history.manifest import Part
from refit.pipeline.memory.chunk import Record
from refit.pipeline.store import Buffer, size_of


class StoreUpload(Uploader):
    """What uploads to a store have in common."""

    _context: Context

    def bind(self, context: Context) -> Self:
        bound = copy.copy(self)
        bound._context = context
        return bound

    def _put(self, draft: Draft, objects: dict[str, list[Buffer]]) -> int:
        """Upload concurrently; gives the bytes."""
        context, sent = self._context, list[int]()
        total = sum(size_of(*parts) for parts in objects.values())

        def put(key: str) -> None:
            sent.append(draft.put(context.store, key, objects[key]))
            if not draft.snapshot:
                context.progress("upload", sum(sent), total)

        context.workers.map_io(put, list(objects))
        return total

    def _seals(self, draft: Draft, records: list[Record]) -> list[int]:
        if sum(record.nbytes for record in records) < 16 << 20:  # threads would cost more than they save
            return [draft.seal(record.data) if record.nbytes else 0 for record in records]
        return self._context.workers.map(lambda record: draft.seal(record.data) if record.nbytes else 0, records)


def check_size(key: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ConfigError(f"upload.{key} is {value!r}; it must be a whole number of bytes from 1 up.")


class ObjectsUpload(StoreUpload):
    """Fills each object up to `object_bytes`. A version that changes nothing has no objects."""

    def __init__(self, object_bytes: int = 64 << 20) -> None:
        check_size("object_bytes", object_bytes)
        self.object_bytes = object_bytes

    def __call__(self, records: list[Record], draft: Draft) -> Receipt:
        objects: dict[str, list[Buffer]] = {}
        table, offset, key = [], 0, ""
        for record, seal in zip(records, self._seals(draft, records), strict=True):
            if size := record.nbytes:
                if not objects or offset + size > self.object_bytes:
                    key, offset = draft.key(f"{draft.rank:05d}-{len(objects):05d}.bin"), 0
                objects.setdefault(key, []).append(record.data)
            table.append((max(len(objects) - 1, 0), offset, size, seal))
            offset += size
        return Receipt(Part.of(list(objects), table), self._put(draft, objects))
