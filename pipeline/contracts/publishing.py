"""The contracts of the publisher's slots. The announce stage's is in `announcer`.

A step starts at `Publisher.publish` (publishing/publisher.py), which is `stage` and then the staged version's
`publish`. It calls them in this order:

    every rank    capture                          in `stage`, while the trainer waits
    every chunk   diff, checksum, encode           in `stage`, on worker threads
    every rank    upload                           in `publish`
    the leader    index, which commits; announce   in `publish`, once every rank has uploaded
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, Self, runtime_checkable

import numpy as np
import torch

from refit.pipeline.contracts.stage import Stage
from refit.pipeline.geometry.tiles import TENSOR
from refit.pipeline.history.commit import commit
from refit.pipeline.history.draft import Draft, Receipt
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Part
from refit.pipeline.memory.chunk import Chunk, Delta, Record, Sums
from refit.pipeline.memory.uninherited import uninherited
from refit.pipeline.store import Buffer, Store

if TYPE_CHECKING:
    from refit.pipeline.contracts.context import Context

_THREADED_BYTES = 16 << 20  # to checksum less than this, threads cost more than they save


@runtime_checkable
class Differ(Protocol):
    """What a diff stage may declare. Any callable from a chunk and its base to a `Delta` can fill that slot."""

    base: str  # "device" to have the base kept where the weights are, and to be given chunks there


class BatchedDiffer(Stage):
    """A diff stage that lets one pass on a GPU digest all of a step's chunks, and compare them with the base.

    It is still called for each chunk. The chunk then carries what the pass found, and fetches its bits only if asked.
    """

    backend = "auto"  # the `diff.backend` setting


class Encoder(Stage):
    """Turns a `Delta` into a `Record`, and back. A subscriber needs a stage of the same `name` in its graph.

    The publisher calls `__call__(delta)` for each chunk, and the generator calls `decode` for each record that is not
    empty, both on worker threads. Decoding must give back exactly the trainer's bits. The publisher checks that
    before it commits, unless the diff and the encoder are both built in.
    """

    name: str  # stored in manifests
    needs_base = False  # whether `decode` calls `base`

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> Delta:
        """The delta in a record of a chunk with `size` elements of `width` bytes. `data` is not trusted.

        `base` gives the chunk's bits before the change, and is None in a whole version.
        """
        raise NotImplementedError


class Checksummer(Stage):
    """Protects each stored record with a checksum. A subscriber needs a stage of the same `name` in its graph.

    1. `__call__(chunk)` gives the chunk's share of its tensors' digests, for each chunk, on worker threads. Generators
       compute the same digests from their live weights, so an override must return what this one returns.
    2. `seal(data)` gives the checksum of a record as it is uploaded. The manifest stores it.
    3. A generator calls `seal(data)` on each record that it has fetched, and refuses one whose checksum differs.
    """

    name: str  # stored in manifests

    def __call__(self, chunk: Chunk) -> Sums:
        return Sums(chunk.pieces[:, TENSOR], chunk.digests())

    def seal(self, data: Buffer) -> int:
        """An unsigned 32-bit checksum of `data`; always 0 for none."""
        return 0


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

    uses_store = False  # whether the objects go to `context.store`; then `uri` is required, and they are checked there
    whole_tensors = False  # whether each tensor must be whole on one rank, in chunks of its own
    snapshots = "beside"  # the `snapshot.mode` that suits this format
    serves_base = False  # whether readers read the publisher's base, which is then kept under any diff

    def bind(self, context: "Context") -> Self:
        return self.with_context(context)

    def check(self, draft: Draft) -> None:
        """Refuse a version that this format cannot hold, by raising."""

    def receipt(self, records: Sequence[Record], draft: Draft, keys: str | Sequence[str]) -> Receipt:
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

    def _seals(self, records: Sequence[Record], draft: Draft) -> list[int]:
        def seal(record: Record) -> int:
            return draft.seal(record.data) if record.nbytes else 0

        if sum(record.nbytes for record in records) < _THREADED_BYTES:
            return list(map(seal, records))
        return self.context.workers.map(seal, records)

    def allocate(self, nbytes: int, device: torch.device) -> torch.Tensor:
        """The flat uint8 memory of this rank's base. Called once, at the first step."""
        return uninherited(nbytes) if device.type == "cpu" else torch.empty(nbytes, dtype=torch.uint8, device=device)

    def rewriting(self, entry: Entry | None) -> AbstractContextManager[object]:
        """Surrounds every write to the base. If the block ends well the base holds `entry`, or with None no version."""
        return nullcontext()


class Indexer(Stage):
    """Keeps the log of versions. A version exists from the moment that its entry is in the log.

    1. `catalog(run)`, before `bind`, wherever the history is opened: by publishers, generators and commands.
    2. `bind(context)`, once on each rank of a publisher. By default it returns a copy that has `self.context`.
    3. `__call__(receipts, sums, draft)`, on the leader, for every commit: each version, the seed (`draft.number` is
       0), and each snapshot (`draft.snapshot` is true, and the call is on a background thread). After a failure it may
       be called again with the same arguments.
    4. `close()`.

    To keep the log elsewhere, override `catalog`. To act on each commit, wrap `__call__`.
    """

    def catalog(self, run: str) -> Store | None:
        """Open the store that holds the log and the manifests of the history named `run`. The caller closes it.

        With None they are kept under `uri`, or in the control plane if there is no `uri` that can commit.
        """
        return None

    def bind(self, context: "Context") -> Self:
        return self.with_context(context)

    def __call__(self, receipts: list[Receipt], sums: Sums | None, draft: Draft) -> Entry:
        """Write the manifest, and then the entry. `ConflictError` if the history has moved on meanwhile."""
        digests = (sums or Sums.merge([])).by_tensor(len(draft.layout.schema))
        copies = {} if draft.snapshot else receipts[0].copies(receipts, digests, draft)
        entry, manifest = commit(self._history, draft, receipts, digests, copies)
        self._history.complete(manifest, self.context.store, copies)
        return entry

    @cached_property
    def _history(self) -> History:
        return History(self.context.catalog, self.context.workers)
