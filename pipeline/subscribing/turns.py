"""A staged version, as a subscriber hands it to its caller."""

from collections.abc import Callable

from refit.pipeline.errors import ConflictError
from refit.pipeline.runtime.report import InstallReport
from refit.pipeline.subscribing.transaction import PendingInstall


class Update:
    """A version that has been fetched and checked. It can be installed once, on the weights that it was staged for."""

    _pending: PendingInstall | None = None

    def __init__(self, pending: PendingInstall, install: Callable[[PendingInstall], InstallReport]) -> None:
        self._pending, self._install = pending, install
        self.entry = pending.prepared.request.target.entry
        self.version: str = self.entry.version

    def install(self) -> InstallReport:
        """Pause the engine, write, prove and resume. If that fails, the old weights are put back."""
        pending, self._pending = self._pending, None
        if pending is None:
            raise ConflictError(
                f"install: this update to {self.version} was already installed or discarded. Stage again."
            )
        try:
            return self._install(pending)
        finally:
            pending.prepared.patch.close()

    def discard(self) -> None:
        """Free what it holds. Dropping the update does the same."""
        pending, self._pending = self._pending, None
        if pending:
            pending.prepared.patch.close()

    def __del__(self) -> None:
        self.discard()
