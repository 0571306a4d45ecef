"""Making a proven patch, without writing a bit. Subscribers use it, and so do publishers to rebuild their base."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from refit.pipeline.contracts.feed import ROUTE_ERRORS, Patch, Request, Route
from refit.pipeline.errors import IntegrityError, NoRouteError, RefitError, StoreError
from refit.pipeline.geometry.schema import listed
from refit.pipeline.graph.session import Session
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.rank_memory import RankMemory
from refit.pipeline.patching.seed import seed_feed
from refit.pipeline.runtime.metrics import Metrics
from refit.pipeline.store import SharedReads

log = logging.getLogger("refit")


@dataclass(frozen=True, eq=False)
class Prepared:
    """A patch that is proven to lead to `request.target`. Byte counts are for all ranks."""

    request: Request
    route: Route
    patch: Patch
    changed_bytes: int
    wire_bytes: int

    @cached_property
    def outputs(self) -> dict[str, Any]:
        """What the generator's branches can read, by source. They add their own outputs."""
        request = self.request
        return {"index": request.target.entry, "index.request": request, "transfer": self.route, "install": self.patch}


def add_up(shares: Sequence[np.ndarray]) -> np.ndarray:
    return np.add.reduce(np.stack(shares))


def prove(memory: RankMemory, version: Version, shares: Sequence[np.ndarray], source: str) -> None:
    """Raise unless the ranks' shares add up to `version`'s digests."""
    if wrong := memory.names(add_up(shares) != version.digests):
        names = listed(map(repr, wrong))
        raise IntegrityError(f"install: {version.entry.version} from {source} does not match its digests in {names}.")


class PatchBuilder:
    """Runs the transfer stage and the first half of the install stage. Every rank calls each method."""

    def __init__(self, session: Session, history: History) -> None:
        self._session, self._context, self._history = session, session.context, history

    def measure(
        self, memory: RankMemory, metrics: Metrics, known: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The digests of this rank's tiles (read, unless `known`), and of the tensors over all ranks."""
        tiles: np.ndarray

        def share() -> np.ndarray:
            nonlocal tiles
            with metrics.timing("check"):
                tiles = memory.memory.measure(self._context.workers) if known is None else known
            return memory.share(tiles)

        live = self._context.group.agree("stage", share, add_up)
        return tiles, live

    def request(self, memory: RankMemory, target: Version, held: Version | None, metrics: Metrics) -> Request:
        """A request for every tensor of `target`, whatever the weights are."""
        return Request(
            context=self._context,
            history=self._history,
            rank_memory=memory,
            target=target,
            held=held,
            live=None,
            wanted=~memory.ignored,
            spool=self._context.spool(),
            metrics=metrics,
            read_seed=partial(seed_feed, self._session.capture_seed, self._context),
            wire_bytes=target.entry.manifest.size,
        )

    def prepare(
        self,
        memory: RankMemory,
        tiles: np.ndarray,
        live: np.ndarray,
        target: Version,
        held: Version | None,
        metrics: Metrics,
    ) -> Prepared:
        """Try the transfer stage's routes until one gives a patch that leads to `target`'s digests."""
        request = self.request(memory, target, held, metrics)
        request.live = np.where(memory.ignored, (held or target).digests, live)
        request.wanted &= live != target.digests
        if not request.wanted.any():
            return Prepared(request, Route(), Patch([], np.zeros_like(tiles), 0), 0, request.wire_bytes)
        try:
            for route in self._routes_past_caches(request):
                try:
                    prepared = self._follow(route, request, tiles)
                except ROUTE_ERRORS as error:
                    request.failures.append(error)
                    request.spool = self._context.spool()
                    continue
                for failure in request.failures:
                    log.warning("%s came by another route, after: %s", request.version, failure)
                return prepared
            raise _summary(request.failures, target)
        finally:
            request.failures.clear()  # their tracebacks hold the request, and so its buffers

    def _routes_past_caches(self, request: Request) -> Iterator[Route]:
        """The routes to try. A cache or relay may hold a bad copy, so after the first damage all are tried uncached."""

        def doubt() -> bool:
            if isinstance(store := self._context.store, SharedReads):
                store.doubt()
            return isinstance(store, SharedReads)

        for route in self._routes(request):
            yield route
            if isinstance(request.failures[-1], IntegrityError) and self._context.group.agree("stage", doubt, any):
                yield from self._routes(request)
                return

    def _routes(self, request: Request) -> Iterator[Route]:
        """If the stage raises on this rank, it has no more routes, so the other ranks are told to stop as well."""
        routes: Iterator[Route] | None = None
        while True:
            try:
                routes = routes or iter(self._session.transferer(request))
                route = next(routes, None)
            except BaseException as error:
                stop = RefitError(f"transfer: {type(error).__name__}: {error}")
                final = isinstance(error, RefitError) and not isinstance(error, ROUTE_ERRORS)
                self._context.group.abstain(cast(RefitError, error) if final else stop)
                raise
            if route is None:
                return
            yield route

    def _follow(self, route: Route, request: Request, tiles: np.ndarray) -> Prepared:
        """Have the install stage resolve the route on every rank, and prove the sum of their patches."""
        memory, install = request.rank_memory, self._session.installer
        patch: Patch

        def resolve() -> tuple[np.ndarray | None, int, int]:
            nonlocal patch
            # The bytes move here. `Route.__call__` hands its legs to the install stage, whose `Resolver.add` calls
            # `RecordFeed.fetch` (which calls `Transferer.read`) and `RecordFeed.delta` (which checks and decodes).
            patch = route(lambda legs: install(legs, request))
            failing.callback(patch.close)
            share = None if patch.changes is None else memory.share(tiles + patch.changes)
            return share, patch.changed_bytes, request.wire_bytes

        def decide(ranks: list[tuple[np.ndarray | None, int, int]]) -> tuple[bool, int, int]:
            shares = [share for share, _, _ in ranks if share is not None]
            if proven := len(shares) == len(ranks):
                seed = f", with seed={self._context.seed}," if self._context.seed else ""
                prove(memory, request.target, shares, self._history.uri + seed)
            return proven, sum(rank[1] for rank in ranks), sum(rank[2] for rank in ranks)

        with ExitStack() as failing:
            proven, changed_bytes, wire_bytes = self._context.group.agree("stage", resolve, decide)
            failing.pop_all()
        if not proven:  # the proof follows the write, and needs every rank's measure
            patch.changes = None
        # A stage written for release 0.1 may have wrapped the route in a function, which has no legs to show.
        shown = route if isinstance(route, Route) else Route(patch=patch)
        return Prepared(request, shown, patch, changed_bytes, wire_bytes)


def _summary(failures: Sequence[RefitError], target: Version) -> RefitError:
    """The first failure's kind, with every distinct cause."""
    if not failures:
        return StoreError(f"install: the transfer stage has no way to {target.entry.version}. Nothing was written.")
    told = [failure for failure in failures if not isinstance(failure, NoRouteError)] or failures
    sentences = (text if text.endswith((".", "!", "?")) else f"{text}." for text in map(str.rstrip, map(str, told)))
    causes = " Then: ".join(list(dict.fromkeys(sentences))[:3])
    error = type(failures[0])(f"{causes} Nothing was written.")
    error.__cause__ = failures[0].__cause__
    return error
