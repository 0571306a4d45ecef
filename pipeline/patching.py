"""Making a verified patch without writing a bit, from stored versions or from the seed.

Subscribers use it, and so does a publisher that rebuilds its base. The seed is a checkpoint that both sides have.
"""

import json
import os
from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch

from refit.pipeline.errors import IntegrityError, MissingError, NoRouteError, RefitError, StoreError, WeightsError, log
from refit.pipeline.feeds import LocalFeed
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.geometry.placement import Claim, combine
from refit.pipeline.geometry.tensors import DTYPES, Captured, Schema, Shard, box_of, listed
from refit.pipeline.graph.runner import Session
from refit.pipeline.history.format import Version
from refit.pipeline.history.history import History
from refit.pipeline.memory.chunker import flattened, in_place, settled
from refit.pipeline.memory.memory import RankMemory
from refit.pipeline.runtime.report import Metrics
from refit.pipeline.stage import ROUTE_ERRORS, InstallSlot, Patch, Request, Route
from refit.pipeline.store import SharedReads

_NESTING = ("model", "language_model", "text_model", "vision_model")  # parts of names that releases add, drop or move


@dataclass(frozen=True, eq=False)
class Prepared:
    """A patch that is verified to lead to `request.target`. Byte counts are for all ranks."""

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


class PatchBuilder:
    """Runs the transfer stage and the first half of the install stage. Every rank calls each method."""

    def __init__(self, session: Session, history: History) -> None:
        self._session, self._context, self._history = session, session.context, history

    def measure(self, rank_memory: RankMemory, metrics: Metrics) -> tuple[np.ndarray, np.ndarray]:
        """The digests of this rank's tiles, and of the tensors over all ranks."""

        def local() -> tuple[np.ndarray, np.ndarray]:
            with metrics.timing("check"):
                tile_digests = rank_memory.memory.measure(self._context.workers)
            return tile_digests, rank_memory.share(tile_digests)

        return self._context.group.agree_and_keep("stage", local, add_up)

    def request(self, memory: RankMemory, target: Version, last: Version | None, metrics: Metrics) -> Request:
        """A request for every tensor of `target`, whatever the weights are."""
        return Request(
            context=self._context,
            history=self._history,
            rank_memory=memory,
            target=target,
            last_verified=last,
            live=None,
            wanted=~memory.ignored,
            spool=self._context.spool(),
            metrics=metrics,
            read_seed=lambda seed: seed_feed(self._session, seed.layout),
            wire_bytes=target.entry.manifest.size,
        )

    def prepare(self, request: Request, tile_digests: np.ndarray, digests: np.ndarray) -> Prepared:
        """Try the transfer stage's routes until one gives a patch that leads to the target's digests.

        The digests are the live weights', as `measure` gives them. Only the tensors that differ are asked for.
        """
        target = request.target
        request.live = np.where(request.rank_memory.ignored, (request.last_verified or target).digests, digests)
        request.wanted &= digests != target.digests
        if not request.wanted.any():
            return Prepared(request, Route(), Patch([], np.zeros_like(tile_digests), 0), 0, request.wire_bytes)
        try:
            for route in self._routes(request):
                try:
                    prepared = self._follow(route, request, tile_digests)
                except ROUTE_ERRORS as error:
                    request.failures.append(error)
                    request.spool = self._context.spool()
                    continue
                for failure in request.failures:
                    # As text: a handler that kept the error would keep this frame, and so the patch's device memory.
                    log.warning("%s came by another route, after: %s", request.version, str(failure))
                return prepared
            raise _summary(request.failures, target)
        finally:
            request.failures.clear()  # their tracebacks hold the request, and so its buffers

    def _routes(self, request: Request) -> Iterator[Route]:
        """The transfer stage's routes. A cache or relay may hold a bad copy, so damage starts them anew without it."""
        group, store = self._context.group, self._context.store
        routes: Iterator[Route] | None = None
        bypassed = False
        while True:
            try:
                routes = routes or iter(self._session.transferer(request))
                route = next(routes, None)
            except BaseException as error:  # this rank has no more routes, so the others are told to stop as well
                if isinstance(error, RefitError) and not isinstance(error, ROUTE_ERRORS):
                    group.abstain(error)
                else:  # the error of a route would only make them try the next
                    group.abstain(RefitError(f"transfer: {type(error).__name__}: {error}"))
                raise
            if route is None:
                return
            yield route
            damaged = isinstance(request.failures[-1], IntegrityError)
            if damaged and not bypassed and group.agree("stage", SharedReads.of(store).bypass, any):
                routes, bypassed = None, True

    def _follow(self, route: Route, request: Request, tile_digests: np.ndarray) -> Prepared:
        """Have the install stage resolve the route on every rank, and verify the sum of their patches."""
        memory = request.rank_memory

        def local() -> tuple[Patch, tuple[np.ndarray | None, int, int]]:
            patch = resolve(route, self._session.installer, request)
            failing.callback(patch.close)
            share = None if patch.changes is None else memory.share(tile_digests + patch.changes)
            return patch, (share, patch.changed_bytes, request.wire_bytes)

        def decide(ranks: list[tuple[np.ndarray | None, int, int]]) -> tuple[bool, int, int]:
            shares = [share for share, _, _ in ranks if share is not None]
            if verified := len(shares) == len(ranks):
                seed = f", with seed={self._context.seed}," if self._context.seed else ""
                verify(memory, request.target, shares, self._history.uri + seed)
            return verified, sum(rank[1] for rank in ranks), sum(rank[2] for rank in ranks)

        with ExitStack() as failing:
            patch, (verified, changed_bytes, wire_bytes) = self._context.group.agree_and_keep("stage", local, decide)
            failing.pop_all()
        if not verified:  # it is verified after the write, for which every rank must read its weights
            patch.changes = None
        return Prepared(request, route, patch, changed_bytes, wire_bytes)


def add_up(shares: Sequence[np.ndarray]) -> np.ndarray:
    """Each tensor's digest, from every rank's share of it."""
    return np.add.reduce(np.stack(shares))


def verify(memory: RankMemory, version: Version, shares: Sequence[np.ndarray], source: str) -> None:
    """Raise unless the ranks' shares add up to `version`'s digests."""
    if wrong := memory.names(add_up(shares) != version.digests):
        names = listed(map(repr, wrong))
        raise IntegrityError(f"install: {version.entry.version} from {source} does not match its digests in {names}.")


def resolve(route: Route, installer: InstallSlot, request: Request) -> Patch:
    """The patch at the end of `route`. The bytes move here: the install stage reads them from the route's feeds."""
    if route.failure:
        raise route.failure
    with ExitStack() as stack:
        for leg in route.legs:
            for feed in leg.feeds:
                stack.callback(feed.close)
        return route.patch or installer(route.legs, request)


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


# The seed.


def seed_feed(session: Session, layout: Layout) -> LocalFeed:
    """The seed's tensors as a model with `layout` would have loaded them: renamed, cast, and without the spare ones.

    Trainer and generator both read it this way, and the first version's digests show whether they read the same.
    """
    context, schema = session.context, layout.schema
    if context.seed is None:
        raise MissingError(
            f"The history in {context.catalog.uri} starts from a seed checkpoint, v0, that is not stored there, and "
            "these weights are not that checkpoint's. Pass the trainer's seed=DIR here too."
        )
    captured = settled(session.capture_seed(context.seed), context.spool())
    shards = _spelled_as(schema.index, flattened(captured))
    present = {shard.name for shard in shards}
    # A tie is recorded under one name or the other, and a checkpoint may store both.
    other = {alias: name for alias, name in schema.ties.items() if name not in present}
    shards = [
        s._replace(name=other.get(s.name, s.name)) for s in shards if s.name in other or s.name not in schema.ties
    ]
    for alias, name in captured.ties.items():
        if alias in schema.names and alias not in present and name not in other:
            shards += [shard._replace(name=alias) for shard in shards if shard.name == name]
    shards = [shard for shard in shards if shard.name in schema.index]
    shards = [_as_published(shard, schema) for shard in shards + _parted_ties(shards, schema, captured.files)]
    found = combine([Claim.of(list(map(box_of, shards)), {})])[0] if shards else Schema((), (), ())
    if problems := found.differences(schema):
        raise WeightsError(f"The seed {context.seed} is not this model: in it, {listed(problems)}.")
    return LocalFeed(layout, shards)


@dataclass(frozen=True)
class SeedRest:
    """This rank's share of the tensors that the trainer leaves out, such as frozen ones. Versions hold the seed's."""

    shards: Sequence[Shard] = ()
    ties: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def find(cls, weights: object, captured: Captured, session: Session) -> "SeedRest":
        """Every rank calls this together. A model or a checkpoint is complete: it leaves nothing out."""
        parts = weights if isinstance(weights, list | tuple) else [weights]
        complete = any(isinstance(part, torch.nn.Module | str | os.PathLike) for part in parts)
        context, group = session.context, session.context.group
        names = {shard.name for shard in flattened(captured)} | captured.ties.keys()
        ranks = group.gather("seed", None if complete else names)
        if None in ranks:
            return cls()
        given = set(chain.from_iterable(filter(None, ranks)))
        seed = group.each("seed", lambda: settled(session.capture_seed(context.seed), context.spool()))
        rest = [shard for shard in _spelled_as(given, flattened(seed)) if shard.name not in given]
        if not (left_out := sorted({shard.name for shard in rest})):
            return cls()
        if group.rank == 0:
            log.warning("The weights lack these tensors, so every version has the seed's: %s.", listed(left_out, 3))
        share = set(left_out[group.rank :: group.size])
        ties = {alias: name for alias, name in seed.ties.items() if alias not in given}
        return cls([shard for shard in rest if shard.name in share], ties)

    def added_to(self, captured: Captured) -> Captured:
        if not self.shards and not self.ties:
            return captured
        # A view, because a capture may fill in its ties only after its last bucket.
        ties = ChainMap[str, str](captured.ties, self.ties)  # type: ignore[arg-type]
        if in_place(captured):
            return replace(captured, buckets=[*captured.buckets, self.shards], ties=ties)
        return replace(captured, buckets=chain(captured.buckets, ([shard] for shard in self.shards)), ties=ties)


def _spelled_as(names: Collection[str], shards: Sequence[Shard]) -> list[Shard]:
    """A checkpoint's shards under the model's `names`, where those differ only in how its parts are nested.

    A model with a head has one more leading part than a checkpoint of its body. A vision-language model has moved its
    language model and its tower since older checkpoints were written.
    """
    present = {shard.name for shard in shards}
    missing = {name for name in names if name not in present}
    longer = {name.partition(".")[2]: name for name in sorted(missing)}
    theirs, ours = _by_unnested_name(name for name in present if name not in names), _by_unnested_name(missing)
    moved = {theirs[key]: ours[key] for key in theirs.keys() & ours.keys()}

    def spelled(name: str) -> str:
        shorter = name.partition(".")[2]
        return name if name in names else longer.get(name, shorter if shorter in missing else moved.get(name, name))

    return [shard._replace(name=spelled(shard.name)) for shard in shards]


def _by_unnested_name(names: Iterable[str]) -> dict[str, str]:
    """Leaves out names that would be confused."""
    keys = {name: ".".join(part for part in name.split(".") if part not in _NESTING) for name in names}
    counts = Counter(keys.values())
    return {key: name for name, key in keys.items() if counts[key] == 1}


def _parted_ties(shards: Sequence[Shard], schema: Schema, files: Mapping[str, bytes]) -> list[Shard]:
    """A tied checkpoint stores one of two tensors that an adapter can make differ. Both start as that one.

    It is known by its shape, which no other tensor has outside the numbered layers.
    """
    if "config.json" not in files or not json.loads(files["config.json"]).get("tie_word_embeddings", True):
        return []
    present, found = {shard.name for shard in shards}, []
    outside = [shard for shard in shards if shard.tensor.ndim == 2 and not _is_numbered(shard.name)]
    for name, shape in zip(schema.names, schema.shapes, strict=True):
        if name not in present and not _is_numbered(name):
            alike = [shard for shard in outside if shard.tensor.shape == shape]
            found += [alike[0]._replace(name=name)] if len(alike) == 1 else []
    return found


def _is_numbered(name: str) -> bool:
    return any(part.isdecimal() for part in name.split("."))


def _as_published(shard: Shard, schema: Schema) -> Shard:
    """Loading casts floating-point tensors. Any other difference of dtype is left, to be reported."""
    published = DTYPES[schema.dtypes[schema.index[shard.name]]]
    castable = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (published, shard.tensor.dtype))
    return shard._replace(dtype=published) if castable else shard
