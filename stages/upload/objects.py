"""The upload stage's base class, and its default: records one after another in a few objects.

The manifest says where each record is, so a reader can fetch any one alone.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Self

from refit.pipeline.errors import whole_number
from refit.pipeline.history.format import Draft, Entry, Part, Receipt
from refit.pipeline.stage import Context, Stage
from refit.pipeline.store import Buffer, size_of

if TYPE_CHECKING:  # `refit gc` asks for `uses_store`, and does not import torch for that
    import torch

    from refit.pipeline.memory.chunk import Record


_THREADED_BYTES = 16 << 20  # to checksum less than this, threads cost more than they save
_LEAST_SHARE_BYTES = 4 << 20  # a smaller file does not repay a thread of its own


class Uploader(Stage):
    """Puts one rank's records where the transfer stage will find them.

    1. `bind(context)`, once. By default it returns a copy that has `self.context`.
    2. `check(draft)`, on the leader, before each version.
    3. `__call__(records: list[Record], draft: Draft) -> Receipt`, on every rank. It stores the records in objects
       whose keys come from `draft.key(name)`, and returns `self.receipt(records, draft, keys)`. After a failure it may
       be called again with the same arguments. For a snapshot it is called on a background thread, while later
       versions are being uploaded.
    4. `close()`.

    `serves_base`, `allocate` and `rewriting` are only for a transport whose readers read the publisher's own memory.
    """

    slot = "upload"
    uses_store = False  # whether the objects go to `context.store`; then `uri` is required, and they are checked there
    whole_tensors = False  # whether each tensor must be whole on one rank, in chunks of its own
    snapshots = "beside"  # the `snapshot.mode` that suits this format
    serves_base = False  # whether readers read the publisher's base, which is then kept under any diff

    def bind(self, context: Context) -> Self:
        return self.with_context(context)

    def check(self, draft: Draft) -> None:
        """Refuse a version that this format cannot hold, by raising."""

    def receipt(self, records: Sequence["Record"], draft: Draft, keys: str | Sequence[str]) -> Receipt:
        """The receipt for records that were stored one after another, with nothing between them.

        `keys` is the one object that holds them all, or the object of each record.
        """
        numbers: dict[str, int] = {}
        ends: dict[str, int] = {}
        table, number, end = [], 0, 0
        each = [keys] * len(records) if isinstance(keys, str) else keys
        for record, key, seal in zip(records, each, self._seals(records, draft), strict=True):
            if record.nbytes:
                number = numbers.setdefault(key, len(numbers))
                end = ends[key] = ends.get(key, 0) + record.nbytes
            table.append((number, end - record.nbytes, record.nbytes, seal))
        return Receipt(Part.of(list(numbers), table), sum(ends.values()))

    def _seals(self, records: Sequence["Record"], draft: Draft) -> list[int]:
        """The checksum of each record; 0 for an empty one."""
        data = [record.data for record in records if record.nbytes]
        threaded = size_of(*data) >= _THREADED_BYTES
        checksums = iter(self.context.workers.map(draft.seal, data) if threaded else map(draft.seal, data))
        return [next(checksums) if record.nbytes else 0 for record in records]

    def _put(self, draft: Draft, objects: dict[str, list[Buffer]]) -> int:
        """Upload to `context.store`, concurrently; gives the bytes."""
        context, sent = self.context, list[int]()
        total = sum(size_of(*parts) for parts in objects.values())

        def put(key: str) -> None:
            sent.append(draft.put(context.store, key, objects[key]))
            if not draft.snapshot:
                context.progress("upload", sum(sent), total)

        context.workers.map_io(put, list(objects))
        return total

    def allocate(self, nbytes: int, device: "torch.device") -> "torch.Tensor":
        """The flat uint8 memory of this rank's base. Called once, at the first step."""
        import torch

        from refit.pipeline.memory.bits import uninherited

        return uninherited(nbytes) if device.type == "cpu" else torch.empty(nbytes, dtype=torch.uint8, device=device)

    def rewriting(self, entry: Entry | None) -> AbstractContextManager[object]:
        """Surrounds every write to the base. If the block ends well the base holds `entry`, or with None no version."""
        return nullcontext()


class ObjectsUpload(Uploader):
    """Fills each object up to `object_bytes`. A version that changes nothing has no objects.

    On a local disk, where requests are free and one thread writes slowly, a large version is shared among the workers.
    """

    uses_store = True

    def __init__(self, object_bytes: int = 64 << 20) -> None:
        self.object_bytes = whole_number("upload.object_bytes", object_bytes)

    def __call__(self, records: list["Record"], draft: Draft) -> Receipt:
        objects: dict[str, list[Buffer]] = {}
        keys, filled, key = [], 0, ""
        sizes = [record.nbytes for record in records]
        writers = self.context.workers.count if getattr(self.context.store, "is_local", False) else 1
        share = max(sum(sizes) / max(writers, 1), _LEAST_SHARE_BYTES)
        for record, size in zip(records, sizes, strict=True):
            if size:
                if not objects or filled >= share or filled + size > self.object_bytes:
                    key, filled = draft.key(f"{draft.rank:05d}-{len(objects):05d}.bin"), 0
                objects.setdefault(key, []).append(record.data)
                filled += size
            keys.append(key)
        self._put(draft, objects)
        return self.receipt(records, draft, keys)
