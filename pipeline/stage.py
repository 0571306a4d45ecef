"""What the core and the stages agree on: a stage's context, the engine, and the data that passes between stages.

Each slot's base class and default are in that stage's own file under `stages/`. A step calls them in this order:

    publish    every rank     capture                  while the trainer waits
               every chunk    diff, checksum, encode   on worker threads, while the trainer waits
               every rank     upload
               the leader     index, then announce     once every rank has uploaded; index is the commit
    sync       every rank     transfer, then install   while the engine serves; these give a verified `Patch`
               every rank     install.write_patch      in the pause

A publisher that continues a history uses its transfer and install stages in the same way, to rebuild its base.

The base is the weights that a delta is taken against, and the leader is rank 0. Tiles, pieces, blocks and spans are
defined in `geometry/tensors.py`, and digests in `memory/digest.py`.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

import numpy as np

from refit.pipeline.errors import ConfigError, DeadlineError, IntegrityError, RefitError, StoreError
from refit.pipeline.geometry.layout import BandSettings, Layout
from refit.pipeline.geometry.tensors import Schema, Shard
from refit.pipeline.history.format import Draft, Entry, Version
from refit.pipeline.history.history import History, RecordChecksum
from refit.pipeline.runtime.group import Group
from refit.pipeline.runtime.report import Metrics
from refit.pipeline.runtime.spool import DEVICE_BYTES, Spool
from refit.pipeline.runtime.threads import ThreadPools
from refit.pipeline.store import Store

if TYPE_CHECKING:  # the control plane and the commands that touch no tensor use this module, without torch
    import torch

    from refit.pipeline.geometry.plan import Window
    from refit.pipeline.memory.chunk import Delta
    from refit.pipeline.memory.memory import Memory, RankMemory, Write

Progress = Callable[[str, int, int], None]  # an activity, its bytes done, its bytes in all; called from any thread

ROUTE_ERRORS = (StoreError, IntegrityError, DeadlineError)  # after one of these, another route may still work


class Decoder(Protocol):
    """What the core needs of an `Encoder`."""

    name: str
    needs_base: bool

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> Delta: ...


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a stage is given in `bind`: the stores, the ranks, the threads and the settings of its side."""

    role: Literal["publisher", "subscriber"]
    store: Store  # payloads
    catalog: Store  # the log, manifests and layouts; the same store, unless that cannot commit
    open_store: Callable[[str], Store]  # another, by its uri, with the same settings; the caller closes it
    control: Any = None  # the control plane's client, if there is an address
    run: str
    name: str  # of this generator or trainer
    seed: str | None = None
    timeout_s: float
    group: Group
    workers: ThreadPools
    chunk_bytes: int
    memory_bytes: int
    device_bytes: int = DEVICE_BYTES
    spill_dir: str | None = None
    band_settings: BandSettings = field(default_factory=BandSettings)  # the `layout` node
    # Stored data names its encoding and its checksum; only these can answer to those names.
    decoders: Mapping[str, Decoder] = field(default_factory=dict)
    checksums: Mapping[str, RecordChecksum] = field(default_factory=dict)
    progress: Progress = lambda activity, done, total: None

    def spool(self) -> Spool:
        """Room for one version in flight."""
        return Spool(self.memory_bytes, self.spill_dir)

    def deadline_s(self, timeout_s: object) -> float:
        """The seconds that a caller's `timeout_s` stands for."""
        if timeout_s is None:
            return self.timeout_s
        if isinstance(timeout_s, bool) or not isinstance(timeout_s, int | float) or not abs(timeout_s) < math.inf:
            raise ConfigError(f"wait: timeout_s is {timeout_s!r}; it must be a finite number of seconds, or None.")
        return min(max(timeout_s, 0), 1e9)


class Stage:
    """A node of the graph. Its constructor's arguments are its configuration, and `__call__` does its work.

    The parameters of `__call__` are its input ports and the return value is its output; their annotations are the
    ports' types. A stage that takes single chunks is called from several threads at once, and must not keep a
    chunk's bits after it returns. What it returns must not be changed by it afterwards.
    """

    slot: str | None = None  # the slot that a base class is for; a branch has none
    context: Context  # on a copy made by `with_context`

    def bind(self, context: Context) -> Self:
        """The object that one publisher or subscriber will call.

        It never changes `self`, so that the graph can be used again: a stage that needs the context, connections or
        state starts from `self.with_context(context)`, and any other returns itself.
        """
        return self

    def with_context(self, context: Context) -> Self:
        """A shallow copy of this stage, whose `context` is set."""
        bound = copy.copy(self)
        bound.context = context
        return bound

    def close(self) -> None:
        """Release what `bind` acquired."""

    def __repr__(self) -> str:
        shown = {key: value for key, value in vars(self).items() if not key.startswith("_") and key != "context"}
        arguments = ", ".join(f"{key}={value!r}" for key, value in shown.items())
        return f"{type(self).__name__}({arguments})"


def slot_of(stage: object) -> str | None:
    """The slot whose base class `stage` derives from, if any."""
    return stage.slot if isinstance(stage, Stage) else None


@dataclass(frozen=True)
class Change:
    """What an install has just written, or just put back."""

    version: str | None  # what the shards now hold; None after undoing a first install
    names: Sequence[str]  # the checkpoint tensors whose bits changed on any rank
    files: Callable[[], Mapping[str, bytes]]  # that version's config and tokenizer, fetched when called


class Engine(ABC):
    """One rank's memory under checkpoint names, and the hooks around the pause.

    An install calls `pause`, writes the shards, calls `refresh`, then `resume`. If the write or `refresh` fails on any
    rank, every rank restores its old bits, calls `refresh` again, then `resume`. If that fails too, `resume` is not
    called: the engine is out of service until a later install succeeds.
    """

    @abstractmethod
    def shards(self, schema: Schema) -> Sequence[Shard]:
        """Where this rank keeps its boxes of `schema`'s tensors: views of memory that is written in place.

        Called at every stage and install, maybe from a background thread. Return the same object for as long as
        the memory has not moved: a new object is checked and planned for again.
        """

    def ignores(self, name: str) -> bool:
        """Whether a published tensor that no rank holds may be left out. Otherwise it is an error."""
        return False

    def drifted_outside_shards(self) -> Sequence[str]:
        """Live tensors outside the shards, such as repacked weights, that are not as the last `refresh` left them.

        Asked at every stage, after `shards`. Any name makes the subscriber install, and `refresh` must restore it.
        """
        return ()

    def engine_to_check(self) -> Engine:
        """The engine whose shards `subscriber.check` reads, which must be views of the memory that is computed with.

        If it is another object, any tensor that its ranks do not hold in full is reported as unchecked.
        """
        return self

    def model_config(self) -> Mapping[str, Any]:
        """The config.json that the engine computes with, if it has one. A version that changes it is then refused."""
        return {}

    def pause(self) -> None:  # noqa: B027
        """Stop reading the weights."""

    def refresh(self, change: Change) -> None:  # noqa: B027
        """Bring whatever derives from the shards up to date: transformed weights, caches, a version label."""

    def resume(self) -> None:  # noqa: B027
        """Serve again."""

    def close(self) -> None:  # noqa: B027
        """Called when the subscriber closes."""


class Feed:
    """One version's chunks. The calls are `fetch`, then `changes` and `delta` for each chunk, then `close`.

    A `Window` names a chunk of the trainer that overlaps this rank, by `.rank` and `.chunk`, with its `.size` in
    elements and their `.width` in bytes.
    """

    layout: Layout  # how the trainer cut this version into chunks
    whole: bool  # whether the deltas hold every element, and so need no earlier version
    needs_base = False  # whether `delta` calls `base`

    def fetch(self, windows: Sequence[Window]) -> None:
        """Start to fetch. Called once, with every chunk that will be asked for."""

    def changes(self, window: Window) -> bool:
        """Whether this version changes that chunk."""
        return True

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        """Called once for each chunk that changes, from several threads. `base` gives the chunk's old bits.

        The caller takes over the arrays. If they are writable views on memory from `Request.spool`, they are not
        copied again.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Stop any read that is still running. The deltas that were given out stay valid."""


@dataclass(frozen=True, eq=False)
class Leg:
    """Versions to apply in order, to some of the tensors. Only the first may be a full version."""

    feeds: Sequence[Feed]
    tensors: np.ndarray  # a flag for each tensor of the version, like `Request.wanted`


@dataclass(eq=False)
class Patch:
    """One rank's part of an install, ready to be written."""

    writes: list[Write]  # each has `apply()` and `undo()`; no two touch the same element
    changes: np.ndarray | None  # what it adds to each tile's digest; with None, all is measured after the write
    changed_bytes: int
    close: Callable[[], None] = lambda: None  # called once, whether or not it was installed


@dataclass(frozen=True, eq=False)
class Route:
    """One way to reach a version: from the live weights or from a snapshot, then through the deltas after it.

    Most routes have one leg. Tensors that have drifted start elsewhere than the rest, and get a leg of their own.
    """

    legs: Sequence[Leg] = ()
    patch: Patch | None = None  # in place of legs, from a transport that reads straight into live memory in the pause
    failure: RefitError | None = None  # in place of both, if this rank could not plan the route

    @classmethod
    def planned(cls, plan: Callable[..., Self], *arguments: Any) -> Self:
        """`plan(*arguments)`, or a failed route if that raises an error which another route may avoid."""
        try:
            return plan(*arguments)
        except ROUTE_ERRORS as error:
            return cls(failure=error)


@dataclass(kw_only=True, eq=False)
class Request:
    """What one rank needs, to get from the weights that it has to `target`."""

    context: Context
    history: History
    rank_memory: RankMemory  # where this rank's weights lie
    target: Version
    last_verified: Version | None  # what the weights last were, even if they have drifted since
    live: np.ndarray | None  # their digests now, over all ranks; None if they are not worth looking at
    wanted: np.ndarray  # flags the tensors that the engine holds and that differ from the target's
    spool: Spool  # memory for what is fetched, which spills to disk past `memory_bytes`
    metrics: Metrics
    read_seed: Callable[[Version], Feed]  # for a manifest whose encoding is "seed"
    failures: list[RefitError] = field(default_factory=list)  # of the routes so far, the same on all ranks
    wire_bytes: int = 0  # feeds add what they fetch to these two
    wire_seconds: float = 0

    @property
    def version(self) -> str:
        """The name of the target."""
        return self.target.entry.version

    @property
    def shards(self) -> list[Shard]:
        """This rank's live shards of the tensors that the install will change."""
        index = self.rank_memory.schema.index
        return [shard for shard in self.rank_memory.memory.shards if self.wanted[index[shard.name]]]


@dataclass(frozen=True)
class Reserved:
    """The folder in which an orchestrator expects a version's safetensors files, and whether it expects a full one."""

    folder: str
    whole: bool


@dataclass(frozen=True)
class GeneratorState:
    """What a generator last said of itself."""

    generator: str
    version: str | None  # None until a version is verified, and while out of service
    number: int | None  # that version's place in the log
    pause_seconds: float | None = None
    error: str | None = None
    alive: bool = True
    fingerprint: str | None = None  # that version's, since a history that begins again has the same numbers


class UploadSlot(Protocol):
    """What the core calls on an `Uploader`, besides the node itself."""

    uses_store: bool
    whole_tensors: bool
    snapshots: str
    serves_base: bool

    def check(self, draft: Draft) -> None: ...
    def allocate(self, nbytes: int, device: torch.device) -> torch.Tensor: ...
    def rewriting(self, entry: Entry | None) -> AbstractContextManager[object]: ...


class AnnounceSlot(Protocol):
    """What the core calls on an `Announcer`."""

    def reserved(self, draft: Draft) -> Reserved | None: ...
    def __call__(self, entry: Entry) -> None: ...
    def wait(self, after: int, timeout_s: float) -> None: ...
    def acknowledge(self, state: GeneratorState) -> None: ...
    def lease(self, entry: Entry) -> AbstractContextManager[object]: ...
    def leased(self) -> Collection[int]: ...
    def release(self, below: int) -> None: ...
    def standings(self) -> Sequence[GeneratorState]: ...


class TransferSlot(Protocol):
    """What the core calls on a `Transferer`."""

    def __call__(self, request: Request) -> Iterator[Route]: ...
    def history(self, indexed: History) -> History: ...
    def rewriting(self) -> AbstractContextManager[object]: ...
    def serving(self, entry: Entry, rank_memory: RankMemory) -> None: ...


class InstallSlot(Protocol):
    """What the core calls on an `Installer`."""

    check_base: bool
    check_result: bool
    partial: bool

    def engine(self, target: Any) -> Engine: ...
    def memory(self, schema: Schema, shards: Sequence[Shard]) -> Memory: ...
    def __call__(self, legs: Sequence[Leg], request: Request) -> Patch: ...
    def write_patch(self, patch: Patch, request: Request) -> None: ...
    def undo_patch(self, patch: Patch, request: Request) -> None: ...
