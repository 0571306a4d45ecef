"""Reading versions from a store, going round whatever turns out to be damaged."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Self

from refit.pipeline.contracts.context import Context
from refit.pipeline.contracts.feed import Feed, Leg, Patch, Request, Route
from refit.pipeline.contracts.records import RecordFeed
from refit.pipeline.contracts.subscribing import Transferer
from refit.pipeline.errors import ConfigError
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import SEED, Version
from refit.pipeline.history.route import Router, blaming, source_of


class StoreTransfer(Transferer):
    """Fetches just the records that overlap this rank, at most `range_bytes` in a request.

    `foreign` may put another tool's history in the place of ours.
    """

    _context: Context

    def __init__(
        self, range_bytes: int = 8 << 20, foreign: Callable[[Context, History], History] | None = None
    ) -> None:
        if type(range_bytes) is not int or range_bytes < 1:
            raise ConfigError(f"transfer.range_bytes is {range_bytes!r}; it must be a whole number of bytes from 1 up.")
        self.range_bytes, self.foreign = range_bytes, foreign

    def bind(self, context: Context) -> Self:
        bound = copy.copy(self)
        bound._context = context
        return bound

    def history(self, own: History) -> History:
        return self.foreign(self._context, own) if self.foreign else own

    def __call__(self, request: Request) -> Iterator[Route]:
        if foreign := request.history.routes(request):
            yield from foreign
            return
        avoid: set[str] = set()
        while True:
            yield partial(self._read, request, frozenset(avoid))
            source = request.failures[-1].source
            if source is None or source in avoid:
                return
            avoid.add(source)

    def _read(self, request: Request, avoid: Collection[str], install: Callable[[Sequence[Leg]], Patch]) -> Patch:
        def needs_base(version: Version) -> bool:
            decoder = request.context.decoders.get(version.manifest.encoding)
            return bool(decoder and decoder.needs_base)

        router = Router(request.history, request.target, request.live, request.wanted, request.held, avoid, needs_base)
        with request.metrics.timing("index"):
            stretches = router.stretches()
        request.wire_bytes += router.wire_bytes
        with ExitStack() as stack:
            return install([Leg([self._feed(request, own, stack) for own in s.versions], s.tensors) for s in stretches])

    def _feed(self, request: Request, version: Version, stack: ExitStack) -> Feed:
        if version.manifest.encoding == SEED:
            with blaming(source_of(version.entry)):
                return request.read_seed(version)
        feed = RecordFeed(request, version, self.range_bytes, request.context.store.read_into)
        stack.callback(feed.close)
        return feed
