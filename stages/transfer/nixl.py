"""Reading versions straight from the memory of the trainer or of other generators."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self

from refit.pipeline.errors import ConfigError, MissingError, RefitError, log, seconds, whole_number
from refit.pipeline.history.format import Entry, Version, fingerprint
from refit.pipeline.history.history import History
from refit.pipeline.memory.memory import RankMemory
from refit.pipeline.stage import ROUTE_ERRORS, Context, Feed, Leg, Patch, Request, Route
from refit.stages.backends.nixl.discovery import PEER, TRAINER, Offer, has_store
from refit.stages.backends.nixl.feeds import Link, PatchFeed, PeerBoxes, PeerWrite, ShardFeed
from refit.stages.transfer.store import Transferer

_STORE = "store"
_NO_STORE = "With no uri, a version is gone once its trainer is."
_SOURCES = (PEER, TRAINER, _STORE)
_PATIENCE = 0.75  # of timeout_s, for a trainer: over the half that it may spend on slow readers
_HEALING_S = 5.0  # a trainer replaces its lost serving process in about a second


class NixlTransfer(Transferer):
    """Tries `sources` in order. `store` reads the store, if there is a `uri`.

    A peer is read inside the pause and cannot be undone, so a generator that holds a version tries peers last, unless
    `peers_while_serving`. With `serve`, this generator is a peer to others.
    """

    _link: Link | None = None
    _offer: Offer | None = None
    _boxes: PeerBoxes | None = None  # of the engine's present memory
    _exposed: PeerBoxes | None = None  # those that `_offer` serves

    def __init__(
        self,
        store: Transferer | None = None,
        sources: Sequence[str] = _SOURCES,
        peers_while_serving: bool = False,
        serve: bool = True,
        stall_s: float = 20.0,
        drain_s: float = 10.0,
        window_bytes: int = 16 << 20,
        gap_bytes: int = 16 << 10,
    ) -> None:
        names = sources.split(",") if isinstance(sources, str) else sources if isinstance(sources, Sequence) else []
        if not names or any(name not in _SOURCES for name in names) or len(set(names)) < len(names):
            raise ConfigError(f"transfer.sources is {sources!r}; give some of [peer,trainer,store], each once.")
        self.store, self.sources, self.peers_while_serving, self.serve = store, list(names), peers_while_serving, serve
        self.stall_s, self.drain_s = seconds("transfer.stall_s", stall_s), seconds("transfer.drain_s", drain_s)
        self.window_bytes = whole_number("transfer.window_bytes", window_bytes, 64)
        self.gap_bytes = whole_number("transfer.gap_bytes", gap_bytes, 0)

    def bind(self, context: Context) -> Self:
        bound = self.with_context(context)
        bound.store = self.store.bind(context) if self.store and has_store(context) else None
        if context.role == "subscriber":  # a restarted publisher rebuilds its base only from the store
            if self.sources == [_STORE] and not bound.store:
                raise ConfigError("transfer.sources has only the store, and there is no uri. Give one, or add trainer.")
            bound._link = Link(context, self.window_bytes, self.gap_bytes, self.stall_s)
            bound._offer = Offer(context, PEER, self.drain_s) if self.serve else None
        return bound

    def history(self, indexed: History) -> History:
        return self.store.history(indexed) if self.store else indexed

    def feed(self, request: Request, version: Version) -> Feed:
        return self.store.feed(request, version) if self.store else super().feed(request, version)

    def __call__(self, request: Request) -> Iterator[Route]:
        link, deadline = self._link, time.monotonic() + request.context.timeout_s * _PATIENCE
        if link is None:
            yield from self.store(request) if self.store else [Route(failure=MissingError(_NO_STORE))]
            return
        peers_last = request.last_verified is not None and not self.peers_while_serving
        for source in sorted(self.sources, key=lambda source: peers_last and source == PEER):
            if source == TRAINER:
                yield Route.planned(self._from_trainer, link, request, deadline, True, ())
            elif source == PEER:
                if request.context.group.agree("stage", partial(self._has_peer, link, request), all):
                    yield Route.planned(self._from_peer, link, request, link.broken)
            elif self.store:
                yield from self.store(request)
        # Nothing else is left, so sources that failed get one more chance.
        if TRAINER in self.sources:
            healed = min(deadline, time.monotonic() + min(link.stall_s, _HEALING_S))
            yield Route.planned(self._from_trainer, link, request, healed, False, link.broken)
        if PEER in self.sources:
            yield Route.planned(self._from_peer, link, request, ())

    def _from_trainer(
        self, link: Link, request: Request, deadline: float, patches: bool, avoid: Collection[str]
    ) -> Route:
        target = request.target
        ranks = {window.rank for window in request.rank_memory.routing(target.layout).windows}
        wait_s = round(max(deadline - time.monotonic(), 0), 1)
        sources = link.discovery.trainers(target.entry, target.layout.structure, ranks, wait_s, avoid)
        patches = patches and all(found.note.patch for found in sources.values()) and _one_step_behind(request)
        feed: Feed = PatchFeed(link, request, sources) if patches else ShardFeed(link, request, sources)
        return Route([Leg([feed], request.wanted)])

    def _has_peer(self, link: Link, request: Request) -> bool:
        try:
            if len(request.rank_memory.memory.tiles):
                link.discovery.peer(request.target.entry, self._boxes_of(request.rank_memory).layout, link.broken)
        except ROUTE_ERRORS:  # with a uri, the store does without the control plane
            return False
        return True

    def _from_peer(self, link: Link, request: Request, avoid: Collection[str]) -> Route:
        if not len(request.rank_memory.memory.tiles):
            return Route(patch=Patch([], None, 0))
        boxes = self._boxes_of(request.rank_memory)
        peer = link.discovery.peer(request.target.entry, boxes.layout, avoid)
        return Route(patch=PeerWrite(link, request, boxes, peer).patch())

    def _boxes_of(self, rank_memory: RankMemory) -> PeerBoxes:
        if self._boxes is None or self._boxes.rank_memory is not rank_memory:
            self._boxes = PeerBoxes(rank_memory)
        return self._boxes

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        if self._offer:
            self._offer.withdraw()
        yield

    def serving(self, entry: Entry, rank_memory: RankMemory) -> None:
        if self._offer is None or not len(rank_memory.memory.tiles):
            return
        boxes = self._boxes_of(rank_memory)
        try:
            if boxes is not self._exposed:
                self._offer.expose(*boxes.expose(self._offer.loopback))
                self._exposed = boxes
        except RefitError as error:
            log.warning("%s will not be a source for other generators: %s", self.context.name, error)
            self._offer.close()
            self._offer = None
        else:
            self._offer.advertise(entry, boxes.layout, len(rank_memory.memory.shards))

    def close(self) -> None:
        for part in (self._offer, self._link, self.store):
            if part:
                part.close()
        self._boxes = self._exposed = None


def _one_step_behind(request: Request) -> bool:
    """Whether the live weights are the base of the target, whose records this subscriber can decode."""
    entry, manifest, context = request.target.entry, request.target.manifest, request.context
    if request.live is None or manifest.encoding not in context.decoders or manifest.checksum not in context.checksums:
        return False
    last = request.last_verified and request.last_verified.entry
    try:
        base = last if last and last.number == entry.number - 1 else request.history.log.entry(entry.number - 1)
    except MissingError:
        return False
    return base.fingerprint == fingerprint(request.target.layout.schema, request.live)
