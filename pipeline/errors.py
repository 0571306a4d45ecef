"""Every error that Refit raises. The class says what a caller can do about it; the message names the cause."""


class RefitError(Exception):
    """The base of all our errors."""

    source: str | None = None  # the stored item that was lost or damaged, if known, so that a reader can go round it


class ConfigError(RefitError):
    """An override, argument or file that the user gave cannot be used."""


class GraphError(ConfigError):
    """The stages do not form a graph that can run."""


class WeightsError(RefitError):
    """The tensors are not the ones expected: names, dtypes, shapes or shards. Nothing was written."""


class StoreError(RefitError):
    """A store, source or control plane failed. The same call may succeed later."""


class MissingError(StoreError):
    """An object or version does not exist."""


class NoRouteError(MissingError):
    """There is no way round a lost or damaged item. The error about that item says more, and is the one reported."""


class ConflictError(RefitError):
    """Someone else came first: a key holds other bytes, or the history or the generator has moved on."""


class IntegrityError(RefitError):
    """Data is damaged, malformed, past a limit, or does not match its digest."""


class FormatError(RefitError):
    """Stored data is in a format that this release cannot read."""


class InstallError(RefitError):
    """An install failed. The message says whether the engine is at its old version or out of service."""


class InstallMemoryError(InstallError, MemoryError):
    """An install ran out of memory. A handler for either of its base classes catches it."""


class DeadlineError(RefitError, TimeoutError):
    """A wait passed its deadline."""
