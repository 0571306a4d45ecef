"""A version on its way to the log, as the stages after `encode` see it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refit.pipeline.errors import MissingError
from refit.pipeline.geometry.grid import Grid
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.history import keys
from refit.pipeline.history.entry import Entry, Ref
from refit.pipeline.history.manifest import Part
from refit.pipeline.store import Buffer, Store, size_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Draft:
    """One attempt at one version. Each rank has its own, and they differ only in `rank` and `grid`."""

    version: str
    base: str | None  # the version that this is a delta on; None for a whole version
    number: int  # its place in the log
    counter: int  # as in `Entry`
    attempt: str  # the same on all ranks and in every retry, and in no other draft
    time_s: float
    layout: Layout = field(repr=False)
    rank: int
    grid: Grid = field(repr=False)  # this rank's chunks; a list port has an item for each, in order
    encoding: str  # the encode stage's name
    checksum: str  # the checksum stage's name
    seal: Callable[[Buffer], int] = field(repr=False)  # the checksum stage's `seal`
    metadata: Mapping[str, Any] = field(default_factory=dict)
    previous: Entry | None = field(default=None, repr=False)  # the entry that this one must follow in the log
    snapshot: bool = False  # whether this is a whole copy of a version that is already in the log
    reserved_folder: str | None = None
    # These are known only on the leader, once every rank has uploaded.
    changed_bytes: int = 0
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # config and tokenizer
    stored: Mapping[str, Ref] = field(default_factory=dict, repr=False)  # the layout and files already stored, by hash
    shared: dict[str, Ref] = field(default_factory=dict, repr=False)  # those that this version uses; set by the commit
    _sent: dict[tuple[str, str], tuple[Store, bool]] = field(default_factory=dict, repr=False)  # and whether it arrived

    @property
    def folder(self) -> str:
        """Where the files go, in formats that other tools read."""
        return self.reserved_folder or self.version

    def key(self, name: str) -> str:
        """A key that only this attempt uses, and that clean-up knows as ours. Put `rank` in `name`."""
        return f"{keys.DATA}{self.attempt}/{name}"

    def put(self, store: Store, key: str, parts: list[Buffer]) -> int:
        """Upload an object, unless an earlier try did and it is still there. Returns its size."""
        size = size_of(*parts)
        _, arrived = self._sent.setdefault((store.uri, key), (store, False))
        with contextlib.suppress(MissingError):
            if arrived and store.size(key) == size:
                return size
        store.put(key, parts)
        self._sent[store.uri, key] = store, True
        return size

    def delete_objects(self) -> None:
        """Remove all that `put` has uploaded, or may have. Only for an attempt that is known not to be committed."""
        for uri, store in {uri: store for (uri, _), (store, _) in self._sent.items()}.items():
            store.delete([key for where, key in self._sent if where == uri])
        self._sent.clear()


@dataclass(frozen=True)
class Receipt:
    """What one rank uploaded. `Uploader.receipt` makes one."""

    part: Part  # where each record is
    wire_bytes: int

    def copies(self, receipts: Sequence["Receipt"], digests: np.ndarray, draft: Draft) -> Mapping[str, bytes]:
        """Files that other tools look for, by key, given all ranks' receipts. They are written after the commit."""
        return {}
