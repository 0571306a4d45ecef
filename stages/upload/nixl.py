"""Serving the publisher's base over NIXL. Nothing is sent: generators read it where it lies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch

from refit.pipeline.errors import real_number, seconds
from refit.pipeline.geometry.tensors import TENSOR
from refit.pipeline.history.format import Draft, Entry, Part, Receipt
from refit.pipeline.memory.chunk import Record
from refit.pipeline.memory.streams import synchronize
from refit.pipeline.runtime.child import SharedMemory
from refit.pipeline.stage import Context
from refit.stages.backends.nixl.discovery import TRAINER, Offer, has_store
from refit.stages.backends.nixl.transport import LiveExposure, SharedExposure, installed_package
from refit.stages.upload.objects import Uploader

_LEAST_PATCH_BYTES = 1 << 20


class NixlUpload(Uploader):
    """Each rank registers two flat buffers once: its shard, and the records of the last step if that was a delta.

    A delta over `patch_share` of the shard is served only as whole shards. A commit waits up to `drain_s` for readers
    of the version before. If there is a `uri`, `store` uploads each version there as well.
    """

    serves_base = True
    _offer: Offer
    _device = torch.device("cpu")  # of the base
    _patch = np.empty(0, np.uint8)
    _pending: tuple[Draft, list[Record]] | None = None  # what the next commit will serve

    def __init__(
        self,
        store: Uploader | None = None,
        patch_share: float = 0.125,
        drain_s: float = 60.0,
        heartbeat_s: float | None = None,
    ) -> None:
        self.store, self.heartbeat_s = store, heartbeat_s
        self.patch_share = real_number("upload.patch_share", patch_share)
        self.drain_s = seconds("upload.drain_s", drain_s)
        self.whole_tensors = bool(store and store.whole_tensors)

    def bind(self, context: Context) -> Self:
        installed_package()
        bound = self.with_context(context)
        bound.store = store = self.store.bind(context) if self.store and has_store(context) else None
        bound.snapshots = store.snapshots if store else "never"
        bound.uses_store = bool(store and store.uses_store)
        bound._offer = Offer(context, TRAINER, self.drain_s, self.heartbeat_s)
        return bound

    def check(self, draft: Draft) -> None:
        if self.store:
            self.store.check(draft)

    def allocate(self, nbytes: int, device: torch.device) -> torch.Tensor:
        patch = SharedMemory(max(int(nbytes * self.patch_share), _LEAST_PATCH_BYTES))
        if device.type == "cpu":
            memory = SharedMemory(max(nbytes, 1))
            base = torch.from_numpy(memory.array)
            self._offer.expose(SharedExposure([memory, patch], self.context.timeout_s, self._offer.loopback))
        else:
            base = torch.empty(max(nbytes, 1), dtype=torch.uint8, device=device)
            self._offer.expose(LiveExposure([base, torch.from_numpy(patch.array)], self._offer.loopback))
        self._patch, self._device = patch.array, base.device
        return base[:nbytes]

    def __call__(self, records: list[Record], draft: Draft) -> Receipt:
        receipt = self.store(records, draft) if self.store else self._receipt(records, draft)  # type: ignore[operator]
        if not draft.snapshot:
            self._pending = draft, records if self._is_patch(records, draft) else []
            self._offer.promise(draft.number)
        return receipt

    def _is_patch(self, records: list[Record], draft: Draft) -> bool:
        return draft.base is not None and sum(record.nbytes for record in records) <= len(self._patch)

    def _receipt(self, records: list[Record], draft: Draft) -> Receipt:
        """The records as one object that no store has, so that a reader of stores is told it is missing."""
        patch, table, offset = self._is_patch(records, draft), [], 0
        for record in records:
            table.append((0, offset, record.nbytes, draft.seal(record.data) if patch and record.nbytes else 0))
            offset += record.nbytes
        served = offset if patch else int(draft.grid.sizes @ draft.grid.widths)
        return Receipt(Part.of([draft.key(f"{draft.rank:05d}-served-only-by-graph=nixl")], table), served)

    @contextmanager
    def rewriting(self, entry: Entry | None) -> Iterator[None]:
        pending, self._pending = self._pending, None
        self._offer.withdraw()
        yield
        if entry and pending:
            draft, records = pending
            offset = 0
            for record in records:
                self._patch[offset : offset + record.nbytes] = np.frombuffer(record.data, np.uint8)
                offset += record.nbytes
            synchronize({self._device})
            tensors = len(np.unique(draft.grid.pieces[:, TENSOR]))
            self._offer.advertise(entry, draft.layout.structure, tensors, patch=bool(records))

    def close(self) -> None:
        self._offer.close()
        self._pending, self._patch = None, np.empty(0, np.uint8)
        if self.store:
            self.store.close()
