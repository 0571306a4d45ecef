"""Records one after another in a few objects. The manifest says where each is, so a reader can fetch any alone."""

from refit.pipeline.contracts.publishing import Uploader
from refit.pipeline.history.draft import Draft, Receipt
from refit.pipeline.memory.chunk import Record
from refit.pipeline.runtime.checks import whole_number
from refit.pipeline.store import Buffer, size_of


class StoreUpload(Uploader):
    """What uploads to a store have in common."""

    uses_store = True

    def _put(self, draft: Draft, objects: dict[str, list[Buffer]]) -> int:
        """Upload concurrently; gives the bytes."""
        context, sent = self.context, list[int]()
        total = sum(size_of(*parts) for parts in objects.values())

        def put(key: str) -> None:
            sent.append(draft.put(context.store, key, objects[key]))
            if not draft.snapshot:
                context.progress("upload", sum(sent), total)

        context.workers.map_io(put, list(objects))
        return total


class ObjectsUpload(StoreUpload):
    """Fills each object up to `object_bytes`. A version that changes nothing has no objects."""

    def __init__(self, object_bytes: int = 64 << 20) -> None:
        self.object_bytes = whole_number("upload.object_bytes", object_bytes)

    def __call__(self, records: list[Record], draft: Draft) -> Receipt:
        objects: dict[str, list[Buffer]] = {}
        keys, filled, key = [], 0, ""
        for record in records:
            if size := record.nbytes:
                if not objects or filled + size > self.object_bytes:
                    key, filled = draft.key(f"{draft.rank:05d}-{len(objects):05d}.bin"), 0
                objects.setdefault(key, []).append(record.data)
                filled += size
            keys.append(key)
        self._put(draft, objects)
        return self.receipt(records, draft, keys)
