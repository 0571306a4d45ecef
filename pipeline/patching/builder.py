"""Making a proven patch, without writing a bit. Subscribers use it, and so do publishers to rebuild their base."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from refit.pipeline.contracts.feed import Leg, Patch, Request, Route
from refit.pipeline.errors import DeadlineError, IntegrityError, NoRouteError, RefitError, StoreError
from refit.pipeline.geometry.schema import listed
from refit.pipeline.graph.session import Session
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.rank_memory import RankMemory
from refit.pipeline.patching.seed import seed_feed
from refit.pipeline.runtime.metrics import Metrics

log = logging.getLogger("refit")


@dataclass(frozen=True, eq=False)
class Prepared:
    """Byte counts are for all ranks."""

    patch: Patch
    changed_bytes: int
    wire_bytes: int
    wire_seconds: Callable[[], float]  # this rank's; a patch that reads as it writes still adds to it


def add_up(shares: Sequence[np.ndarray]) -> np.ndarray:
    return np.add.reduce(np.stack(shares))


def prove(site: RankMemory, version: Version, shares: Sequence[np.ndarray], source: str) -> None:
    """Raise unless the ranks' shares add up to `version`'s digests."""
    wrong = np.flatnonzero((add_up(shares) != version.digests) & ~site.ignored)
    if len(wrong):
        names = listed(repr(site.schema.names[tensor]) for tensor in wrong)
        raise IntegrityError(f"install: {version.entry.version} from {source} does not match its digests in {names}.")


class PatchBuilder:
    def __init__(self, session: Session, history: History) -> None:
        self._session, self._history = session, history

    def measure(
        self, site: RankMemory, metrics: Metrics, known: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The digests of this rank's tiles (read, unless `known`), and of the tensors over all ranks."""
        context, found = self._session.context, []

        def share() -> np.ndarray:
            with metrics.timing("check"):
                found.append(site.memory.measure(context.workers) if known is None else known)
            return site.share(found[0])

        live = context.group.agree("stage", share, add_up)
        return found[0], live

    def prepare(
        self,
        site: RankMemory,
        tiles: np.ndarray,
        live: np.ndarray,
        target: Version,
        held: Version | None,
        metrics: Metrics,
    ) -> Prepared:
        """Try the transfer stage's routes until one gives a patch that leads to `target`'s digests."""
        session, context = self._session, self._session.context
        request = Request(
            context=context,
            history=self._history,
            site=site,
            target=target,
            held=held,
            live=np.where(site.ignored, (held or target).digests, live),
            wanted=(live != target.digests) & ~site.ignored,
            spool=context.spool(),
            metrics=metrics,
            read_seed=partial(seed_feed, session.capture_seed, context),
            wire_bytes=target.entry.manifest.size,
        )
        if not request.wanted.any():
            return Prepared(Patch([], np.zeros_like(tiles), 0), 0, request.wire_bytes, lambda: request.wire_seconds)
        try:
            for route in session.stages["transfer"](request):
                try:
                    prepared = self._try(route, request, tiles)
                except (StoreError, IntegrityError, DeadlineError) as error:
                    request.failures.append(error)
                    request.spool = context.spool()
                    continue
                for failure in request.failures:
                    log.warning("%s came by another route, after: %s", target.entry.version, failure)
                return prepared
            raise _summary(request.failures, target)
        finally:
            request.failures.clear()  # their tracebacks hold the request, and so its buffers

    def _try(self, route: Route, request: Request, tiles: np.ndarray) -> Prepared:
        site, patches = request.site, list[Patch]()

        def install(legs: Sequence[Leg]) -> Patch:
            return self._session.stages["install"](legs, request)

        def local() -> tuple[np.ndarray | None, int, int]:
            patches.append(patch := route(install))
            share = None if patch.changes is None else site.share(tiles + patch.changes)
            return share, patch.changed_bytes, request.wire_bytes

        def decide(ranks: list[tuple[np.ndarray | None, int, int]]) -> tuple[int, int]:
            shares = [share for share, _, _ in ranks if share is not None]
            if len(shares) == len(ranks):
                seed = f", with seed={request.context.seed}," if request.context.seed else ""
                prove(site, request.target, shares, request.history.uri + seed)
            return sum(rank[1] for rank in ranks), sum(rank[2] for rank in ranks)

        try:
            changed_bytes, wire_bytes = request.context.group.agree("stage", local, decide)
        except BaseException:
            for patch in patches:
                patch.close()
            raise
        return Prepared(patches[0], changed_bytes, wire_bytes, lambda: request.wire_seconds)


def _summary(failures: Sequence[RefitError], target: Version) -> RefitError:
    """The first failure's kind, with every distinct cause."""
    if not failures:
        return StoreError(f"install: the transfer stage has no way to {target.entry.version}. Nothing was written.")
    told = [failure for failure in failures if not isinstance(failure, NoRouteError)] or failures
    causes = " Then: ".join(list(dict.fromkeys(map(str, told)))[:3])
    error = type(failures[0])(f"{causes} Nothing was written.")
    error.__cause__ = failures[0].__cause__
    return error
