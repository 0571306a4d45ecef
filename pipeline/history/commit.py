"""Writing a version's metadata, and last of all the entry that makes it exist."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from refit.pipeline.errors import ConflictError, IntegrityError, MissingError, WeightsError
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.history import keys
from refit.pipeline.history.draft import Draft, Receipt
from refit.pipeline.history.entry import Entry, Ref
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import MAX_DOCUMENT_BYTES, Manifest, check_manifest, pack, pack_layout, ref
from refit.pipeline.memory.digest import fingerprint
from refit.pipeline.store import check_key

_packed: WeakKeyDictionary[Layout, bytes] = WeakKeyDictionary()


def commit(
    history: History, draft: Draft, receipts: Sequence[Receipt], digests: np.ndarray, copies: Mapping[str, bytes]
) -> tuple[Entry, Manifest]:
    """Every byte is a function of the arguments, so a retry repeats the same writes."""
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
    )
    tasks: list[Callable[[], object]] = [partial(draft.put, history.catalog, k, [data]) for k, data in objects.items()]
    if draft.previous is not None:
        tasks.append(partial(_check_previous, history, draft.previous, draft.version))
    history.workers.map_io(lambda task: task(), tasks)
    if not draft.snapshot:
        history.log.append(entry)
    elif entry.fingerprint == history.entry(entry.number).fingerprint:
        history.catalog.put(keys.numbered(keys.SNAPSHOTS, entry.number), [msgspec.json.encode(entry)])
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
