"""What can go wrong with a call to a replica, beyond the errors that Refit raises inside it."""

from refit.pipeline.errors import RefitError


class WorkerError(RefitError):
    """The user's code raised. The replica is still usable; `__cause__` is the exception, if it could be sent."""


class LostError(RefitError):
    """A replica died, froze or was removed. It takes no more calls."""


class NotReadyError(RefitError):
    """A replica holds no proven version, so it does not serve."""
