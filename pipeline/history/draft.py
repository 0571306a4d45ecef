"""A version on its way to the log, as the stages after `encode` see it."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from refit.pipeline.errors import MissingError
from refit.pipeline.geometry.grid import Grid
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.history import keys
from refit.pipeline.history.entry import Ref
from refit.pipeline.history.manifest import Part
from refit.pipeline.store import Buffer, Store, size_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Draft:
    version: str
    base: str | None  # None for a whole version
    number: int
    counter: int
    attempt: str  # the same on all ranks and in every retry, and in no other draft
    time_s: float
    layout: Layout = field(repr=False)
    rank: int
    grid: Grid = field(repr=False)  # this rank's; a list port has an item for each of its chunks, in order
    encoding: str
    checksum: str
    seal: Callable[[Buffer], int] = field(repr=False)
    snapshot: bool = False  # a whole copy of a version that is already in the log
    reserved_folder: str | None = None
    # Known only once every rank has reported:
    changed_bytes: int = 0
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    stored: Mapping[str, Ref] = field(default_factory=dict, repr=False)  # by hash, what the newest version shares
    shared: dict[str, Ref] = field(default_factory=dict, repr=False)  # the commit fills in what this one shares
    _sent: set[str] = field(default_factory=set, repr=False)

    @property
    def folder(self) -> str:
        """For formats that other tools read."""
        return self.reserved_folder or self.version

    def key(self, name: str) -> str:
        """A key that only this attempt uses, and that clean-up knows as ours."""
        return f"{keys.DATA}{self.attempt}/{name}"

    def put(self, store: Store, key: str, parts: list[Buffer]) -> int:
        """Upload an object, unless an earlier try did and it is still there. Returns its size."""
        size = size_of(*parts)
        mark = f"{store.uri}/{key}"
        with contextlib.suppress(MissingError):
            if mark in self._sent and store.size(key) == size:
                return size
        store.put(key, parts)
        self._sent.add(mark)
        return size


@dataclass(frozen=True)
class Receipt:
    """What one rank uploaded."""

    part: Part
    wire_bytes: int
    weight_map: Mapping[str, str] | None = None  # for a safetensors index: the file of each tensor
    metadata: Mapping[str, str] = field(default_factory=dict)  # for the same index
