"""Every error that Refit raises, the logger for what it does not raise, and the checks of settings.

An error's class says what a caller can do about it. Each check takes the name by which the user knows the value,
and returns the value.
"""

import logging
import math
import re
from collections.abc import Collection, Iterable
from importlib import import_module
from typing import Any

log = logging.getLogger("refit")

MASK = "***"
# A password may hold a slash or an @, so NAME:123/a@b may be one. It is hidden unless it can only be a host and a path.
_URL_USER = re.compile(
    r"""(?<=://)
    (?!(?:\d+\.\d+\.\d+\.\d+|\[[\w:.]+\]|localhost):\d+/)  # no user has such a name
    (?!(?<!s3://|gs://|az://)[\w.-]+:\d+/(?:[^\s"'@]|@\d+\b(?![.-]\w))*(?![^\s"']))  # each @ is as in v7@3
    (?:[^/\s"']*:[^\s"']*|[^/\s"']+)@""",
    re.VERBOSE,
)
_URL_SECRET = re.compile(r"""([?&][\w-]*(?:sig|signature|token|key|password|secret|credential)=)[^&\s"']+""", re.I)


def hide_in_urls(text: str) -> str:
    """The text without the user, password or signature of any URL in it."""
    return _URL_SECRET.sub(rf"\1{MASK}", _URL_USER.sub(f"{MASK}@", text))


def printable(text: object) -> str:
    """The text with escapes in place of control characters, line ends included. Names come from stored data."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return hide_in_urls(text)


class RefitError(Exception):
    """The base of all our errors. Messages often quote a URL, so its secrets are hidden here, once for all."""

    def __init__(self, *args: object) -> None:
        super().__init__(*map(hide_in_urls, map(str, args)))

    source: str | None = None  # the key of what was lost or damaged, if known, so that a reader can go round it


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


class WorkerError(RefitError):
    """The user's code raised. The replica is still usable; `__cause__` is the exception, if it could be sent."""


class LostError(RefitError):
    """A replica died, froze or was removed. It takes no more calls."""


class NotReadyError(RefitError):
    """A replica holds no verified version, so it does not serve."""


def whole_number(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """A count or a size. A float with no fraction, such as 1e8, counts as one."""
    if not (_is_finite(value) and value == int(value) and least <= value and (most is None or value <= most)):
        limits = f"from {least:,} up" if most is None else f"from {least:,} to {most:,}"
        raise ConfigError(f"{name} is {value!r}; it must be a whole number {limits}.")
    return int(value)


def seconds(name: str, value: Any) -> float:
    """A period or a deadline. It is capped at thirty years, because locks overflow soon after."""
    if not (_is_finite(value) and value > 0):
        raise ConfigError(f"{name} is {value!r}; it must be a finite number of seconds above 0.")
    return min(value, 1e9)


def real_number(name: str, value: Any, least: float = 0) -> float:
    if not (_is_finite(value) and value >= least):
        raise ConfigError(f"{name} is {value!r}; it must be a plain number, such as 0.01 or 3e-6, from {least:g} up.")
    return value


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name} is {value!r}; it must be one of {', '.join(choices)}.")
    return value


def optional_module(name: str, needed_for: str, extra: str) -> Any:
    """Import a library that only one of our extras installs."""
    try:
        return import_module(name)
    except ImportError as error:
        advice = f'In a clone of rl-refit: pip install ".[{extra}]"'
        raise ConfigError(f"{needed_for} needs {name} ({error}). {advice}") from None


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and -math.inf < value < math.inf
