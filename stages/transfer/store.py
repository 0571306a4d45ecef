"""Reading versions from the store that `uri` names."""

from collections.abc import Callable, Iterator

from refit.pipeline.contracts.context import Context
from refit.pipeline.contracts.feed import Feed, Leg, Request, Route
from refit.pipeline.contracts.local_feed import LocalVersion
from refit.pipeline.contracts.subscribing import Transferer
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Version
from refit.pipeline.runtime.checks import whole_number


class StoreTransfer(Transferer):
    """Fetches just the records that overlap this rank, at most `range_bytes` in a request.

    `foreign` may put another tool's history in the place of ours. Its versions are rebuilt on this host as they are
    looked up, so the only route to one is to read it from there.
    """

    def __init__(
        self, range_bytes: int = 8 << 20, foreign: Callable[[Context, History], History] | None = None
    ) -> None:
        self.range_bytes, self.foreign = whole_number("transfer.range_bytes", range_bytes), foreign

    def history(self, own: History) -> History:
        return self.foreign(self.context, own) if self.foreign else own

    def feed(self, request: Request, version: Version) -> Feed:
        if not isinstance(version, LocalVersion):
            return super().feed(request, version)
        request.wire_bytes += version.wire_bytes
        request.wire_seconds += version.wire_seconds
        return version.feed

    def __call__(self, request: Request) -> Iterator[Route]:
        if isinstance(request.target, LocalVersion):
            yield Route([Leg([self.feed(request, request.target)], request.wanted)])
        else:
            yield from super().__call__(request)
