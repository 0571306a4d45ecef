"""The contracts of the two stages that run on a generator. Every rank of an engine makes the same calls.

    open        transfer.bind, install.bind, transfer.history, install.engine
    stage       install.memory            only when the engine's tensors have moved
                transfer(request)         gives routes, and `transfer.read` fetches the bytes of one
                install(legs, request)    gives a patch, which the subscriber checks against the trainer's digests
    install     transfer.rewriting        is entered, and the engine is paused
                install.write_patch       then the engine refreshes; if either fails, install.undo_patch
                transfer.serving          once the engine has resumed
    close       install.close, transfer.close

A publisher that continues a history stages and writes in the same way, to rebuild its base.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self

import numpy as np

from refit.pipeline.contracts.context import Context
from refit.pipeline.contracts.engine import Engine
from refit.pipeline.contracts.feed import Feed, Leg, Patch, Request, Route, UndoneFeed
from refit.pipeline.contracts.records import RecordFeed
from refit.pipeline.contracts.stage import Stage
from refit.pipeline.geometry.schema import Schema
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import SEED, Version
from refit.pipeline.history.route import Router, blaming, deltas_to_undo, source_of
from refit.pipeline.memory.memory import Memory
from refit.pipeline.memory.rank_memory import RankMemory


class Transferer(Stage):
    """Gets a version's bytes to the rank that needs them.

    For another transport, override `read` alone. This class then picks the cheapest route through the history, asks
    for just the records that overlap this rank, checks and decodes them, and goes round any that are lost or damaged.
    Override `feed` for versions that are not stored as records, and `__call__` to choose the routes yourself.
    """

    range_bytes = 8 << 20  # the most that one `read` is asked for, unless a single record is larger

    def bind(self, context: Context) -> Self:
        return self.with_context(context)

    def read(self, key: str, offset: int, out: np.ndarray) -> None:
        """Fill the uint8 array `out` from the object that the upload stage stored as `key`, from `offset` on.

        It is called from several threads at once, and must end within `context.timeout_s`. Raise `MissingError` if
        there is no such object, `IntegrityError` if it ends too soon, and `StoreError` if a later try may work.
        An `OSError`, such as a reset connection, reaches the caller as a `StoreError`.
        """
        self.context.store.read_into(key, offset, out)

    def feed(self, request: Request, version: Version) -> Feed:
        """The chunks of one version on a route."""
        if version.manifest.encoding == SEED:
            with blaming(source_of(version.entry)):
                return request.read_seed(version)
        plain = type(self).read is Transferer.read
        return RecordFeed(request, version, self.range_bytes, self.read, None if plain else type(self).__name__)

    def __call__(self, request: Request) -> Iterator[Route]:
        """Routes to `request.target`, best first. All ranks must yield equally many.

        If one fails on any rank, its error is added to `request.failures` and the next is asked for. An error that is
        raised here ends the search; see `Route.planned`.
        """
        if request.held and request.held.entry.number > request.target.entry.number:
            yield Route.planned(self._way_back, request, request.held)
        avoid: set[str] = set()
        while True:
            yield Route.planned(self._cheapest_route, request, frozenset(avoid))
            damaged = request.failures[-1].source
            if damaged is None or damaged in avoid:
                return
            avoid.add(damaged)

    def _way_back(self, request: Request, held: Version) -> Route:
        """Undo the deltas since the target, as for a rollback; or if that will not do, take the cheapest route."""
        undrifted = request.live is not None and (request.live == held.digests)[request.wanted].all()
        with request.metrics.timing("index"):
            deltas = deltas_to_undo(request.history, held, request.target) if undrifted else []
        if not deltas or any(_needs_base(request, version) for version in deltas):
            return self._cheapest_route(request, ())
        request.wire_bytes += sum(version.entry.manifest.size for version in deltas[1:])
        return Route([Leg([UndoneFeed(self.feed(request, version)) for version in deltas], request.wanted)])

    def _cheapest_route(self, request: Request, avoid: Collection[str]) -> Route:
        needs_base = partial(_needs_base, request)
        router = Router(request.history, request.target, request.live, request.wanted, request.held, avoid, needs_base)
        with request.metrics.timing("index"):
            stretches = router.stretches()
        request.wire_bytes += router.wire_bytes
        return Route([Leg([self.feed(request, version) for version in s.versions], s.tensors) for s in stretches])

    def history(self, own: History) -> History:
        """The history to follow, given the one that the index stage keeps."""
        return own

    def rewriting(self) -> AbstractContextManager[object]:
        """Surrounds every write to the live weights, and the pause with it: stop offering them to others here."""
        return nullcontext()

    def serving(self, entry: Entry, rank_memory: RankMemory) -> None:
        """The live weights are proven to be `entry`, after an install or an undo. Must not raise."""


def _needs_base(request: Request, version: Version) -> bool:
    decoder = request.context.decoders.get(version.manifest.encoding)
    return bool(decoder and decoder.needs_base)


class Installer(Stage):
    """Turns a route's legs into a patch while the engine serves, and writes that patch in the pause.

    The subscriber owns the order of pause, write, proof, refresh and undo, so no stage can leave one out. To change
    only how the bits are written, derive from `InPlaceInstall` and override `write_patch` and `undo_patch`.
    """

    check_base = True  # whether all live weights are read at each stage, to notice drift
    check_result = False  # whether they are all read again in the pause, after the write
    partial = False  # whether the engine may hold tensors that a version does not have; they are left as they are

    def engine(self, target: Any) -> Engine:
        """The engine for what the user passed to `refit.subscriber`."""
        raise NotImplementedError

    def memory(self, schema: Schema, shards: Sequence[Shard]) -> Memory:
        """The back end that reads, digests and writes these shards."""
        raise NotImplementedError

    def __call__(self, legs: Sequence[Leg], request: Request) -> Patch:
        """Resolve the legs into the values that this rank must hold. It must not write to live memory."""
        raise NotImplementedError

    def write_patch(self, patch: Patch, request: Request) -> None:
        """Write the patch into live memory. The engine is paused. No write may still be running when this ends."""
        request.context.workers.map(lambda write: write.apply(), patch.writes)

    def undo_patch(self, patch: Patch, request: Request) -> None:
        """Put the old bits back, however far `write_patch` got, or if it never began. The result is then proven."""
        for write in reversed(patch.writes):
            write.undo()
