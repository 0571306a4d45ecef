"""The index stage: it writes a version's manifest, and last of all the log entry that commits it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self
from weakref import WeakKeyDictionary

import numpy as np

from refit.pipeline.errors import ConflictError, IntegrityError, MissingError, WeightsError
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.history import keys
from refit.pipeline.history.format import (
    MAX_DOCUMENT_BYTES,
    Draft,
    Entry,
    Manifest,
    Receipt,
    Ref,
    check_manifest,
    fingerprint,
    pack,
    pack_layout,
    ref,
)
from refit.pipeline.history.history import History
from refit.pipeline.stage import Context, Stage
from refit.pipeline.store import Store, check_key

if TYPE_CHECKING:
    from refit.pipeline.memory.chunk import Sums


_packed: WeakKeyDictionary[Layout, bytes] = WeakKeyDictionary()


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

    slot = "index"

    def catalog(self, run: str) -> Store | None:
        """Open the store that holds the log and the manifests of the history named `run`. The caller closes it.

        With None they are kept under `uri`, or in the control plane if there is no `uri` that can commit.
        """
        return None

    def bind(self, context: Context) -> Self:
        return self.with_context(context)

    def __call__(self, receipts: list[Receipt], sums: "Sums | None", draft: Draft) -> Entry:
        """Write the manifest, and then the entry. `ConflictError` if the history has moved on meanwhile."""
        count = len(draft.layout.schema)
        digests = sums.by_tensor(count) if sums else np.zeros(count, np.uint64)
        copies = {} if draft.snapshot else receipts[0].copies(receipts, digests, draft)
        entry, manifest = commit(self._history, draft, receipts, digests, copies)
        if copies:
            self._history.complete(manifest, self.context.store, copies)
        return entry

    @cached_property
    def _history(self) -> History:
        return History(self.context.catalog, self.context.workers)


class LogIndex(Indexer):
    """A numbered log beside the versions, under `uri`. It is in the control plane if no `uri` can commit."""


def commit(
    history: History, draft: Draft, receipts: Sequence[Receipt], digests: np.ndarray, copies: Mapping[str, bytes]
) -> tuple[Entry, Manifest]:
    """Store the manifest and its documents, then the entry. A retry with the same arguments writes the same bytes."""
    objects: dict[str, bytes] = {}

    def store(name: str, data: bytes) -> Ref:
        """Equal bytes are stored once, and shared with the version before."""
        if len(data) > MAX_DOCUMENT_BYTES:
            raise WeightsError(f"publish: {name} has {len(data):,} bytes; the limit is {MAX_DOCUMENT_BYTES:,}.")
        new = ref(check_key(draft.key(name)), data)
        found = draft.shared.setdefault(new.hash, draft.stored.get(new.hash, new))
        if found == new:
            objects[new.key] = data
        return found

    if draft.layout not in _packed:
        _packed[draft.layout] = pack_layout(draft.layout)
    draft.shared.clear()
    manifest = Manifest(
        version=draft.version,
        base=draft.base,
        encoding=draft.encoding,
        checksum=draft.checksum,
        layout=store("layout.json.zst", _packed[draft.layout]),
        digests=digests.astype("<u8").tobytes(),
        parts=tuple(receipt.part for receipt in receipts),
        files={name: store(f"files/{name}", data) for name, data in sorted(draft.files.items())},
        copies={key: store(f"copies/{key.partition('/')[2]}", data) for key, data in sorted(copies.items())},
    )
    check_manifest(manifest, f"publish: {draft.version}", WeightsError)
    entry = Entry(
        number=draft.number,
        version=draft.version,
        parent=draft.base,
        counter=draft.counter,
        manifest=store("manifest.json.zst", pack(manifest)),
        fingerprint=fingerprint(draft.layout.schema, digests),
        total_bytes=draft.layout.schema.total_bytes,
        changed_bytes=draft.changed_bytes,
        wire_bytes=sum(receipt.wire_bytes for receipt in receipts)
        + sum(map(len, (*objects.values(), *copies.values()))),
        time_s=draft.time_s,
        metadata=dict(draft.metadata),
        run=draft.run,
        repeated=draft.repeated,
        out_of_order=draft.out_of_order,
    )
    tasks: list[Callable[[], object]] = [partial(draft.put, history.catalog, k, [data]) for k, data in objects.items()]
    if draft.previous is not None:
        tasks.append(partial(_check_previous, history, draft.previous, draft.version))
    history.workers.map_io(lambda task: task(), tasks)
    if not draft.snapshot:
        history.log.append(entry)
    elif entry.fingerprint == history.log.entry(entry.number).fingerprint:
        history.log.write(keys.SNAPSHOTS, entry)
    else:
        raise IntegrityError(f"The snapshot of {entry.version} does not have that version's digests, and was dropped.")
    return entry, manifest


def _check_previous(history: History, previous: Entry, version: str) -> None:
    """A version builds on the one before: on its weights if it is a delta, and in any case on its layout and files."""
    try:
        if history.log.read(keys.LOG, previous.number).manifest == previous.manifest:
            return
    except IntegrityError:  # damage is no sign of another history, and a snapshot will get readers past it
        return
    except MissingError:
        if history.log.refresh_floor() > previous.number:  # another publisher has cleaned up, as the commit will find
            return
    raise ConflictError(
        f"publish: {previous.version} is no longer in {history.uri}, so {version} was not published. Was the history "
        "moved, deleted or begun again? The next step continues from whatever is there."
    )
