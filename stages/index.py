"""The index stage: the manifest, and the log entry that commits it."""

import copy
import json
from typing import Self

import numpy as np

from refit.pipeline.contracts.context import Context
from refit.pipeline.contracts.stage import Stage
from refit.pipeline.history.commit import commit
from refit.pipeline.history.draft import Draft, Receipt
from refit.pipeline.history.entry import FORMAT, Entry
from refit.pipeline.history.history import History
from refit.pipeline.history.keys import INDEX
from refit.pipeline.memory.chunk import Sums


class LogIndex(Stage):
    """Where the receipts describe safetensors files, it also writes their index, once this attempt has won."""

    _context: Context
    _history: History

    def bind(self, context: Context) -> Self:
        bound = copy.copy(self)
        bound._context, bound._history = context, History(context.catalog, context.workers)
        return bound

    def __call__(self, receipts: list[Receipt], sums: Sums | None, draft: Draft) -> Entry:
        digests = (sums or Sums.merge([])).by_tensor(len(draft.layout.schema))
        copies = {}
        if receipts[0].weight_map is not None:
            files = {**(draft.files if draft.base is None else {}), INDEX: _index(receipts, digests, draft)}
            copies = {f"{draft.folder}/{name}": data for name, data in files.items()}
        entry, manifest = commit(self._history, draft, receipts, digests, copies)
        self._history.complete(manifest, self._context.store, copies)
        return entry


def _index(receipts: list[Receipt], digests: np.ndarray, draft: Draft) -> bytes:
    schema = draft.layout.schema
    place = (
        {"total_size": schema.total_bytes}
        if draft.base is None
        else {"version": draft.version, "base_version": draft.base}
    )
    index = {
        "metadata": {**receipts[0].metadata, **place},
        "weight_map": {name: file for receipt in receipts for name, file in (receipt.weight_map or {}).items()},
        "refit": {
            "format": FORMAT,
            "digests": {n: f"{d:016x}" for n, d in zip(schema.names, digests.tolist(), strict=True)},
        },
    }
    return json.dumps(index, sort_keys=True, separators=(",", ":")).encode()
