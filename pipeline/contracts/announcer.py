"""The contract of the announce stage: everything that publishers and generators tell each other beside the store."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from refit.pipeline.contracts.stage import Stage
from refit.pipeline.errors import ConfigError
from refit.pipeline.history.entry import Entry

if TYPE_CHECKING:
    from refit.pipeline.history.draft import Draft


@dataclass(frozen=True)
class Reserved:
    """Where an orchestrator expects a version's safetensors files, and what it has told others that they are."""

    folder: str
    whole: bool


@dataclass(frozen=True)
class GeneratorState:
    """What a generator last said of itself."""

    generator: str
    version: str | None  # None until a version is proven, and while out of service
    number: int | None  # that version's place in the log
    pause_seconds: float | None = None
    error: str | None = None
    alive: bool = True
    fingerprint: str | None = None  # that version's, since a history that begins again has the same numbers


class Announcer(Stage):
    """Tells generators that there is a new version, and may tell the publisher what they serve.

    The log is the truth and announcements only save polling, so a method that cannot reach its server should not
    raise unless it says so. Only `__call__` and `wait` are required, and only leaders call any but `reserved`.

    A publisher calls, at each step:
    1. `reserved(draft)`, on every rank, before the diff.
    2. `__call__(entry)`, after the commit.
    3. `standings()`, in `publisher.wait` and in the background.
    4. `leased()` before each clean-up and `release(below)` after it, in the background.

    A generator calls, for each version:
    1. `wait(after, timeout_s)`, between looks at the log.
    2. `lease(entry)`, around the reading.
    3. `acknowledge(state)`, after the install or its failure.
    """

    def reserved(self, draft: "Draft") -> Reserved | None:
        """Every rank asks before it stages `draft`, a delta if it can be one. Raises if that cannot be announced."""
        return None

    def __call__(self, entry: Entry) -> None:
        """Say that `entry` is committed."""

    def wait(self, after: int, timeout_s: float) -> None:
        """Return once the log may have an entry numbered above `after`, and within `timeout_s` in any case."""
        raise NotImplementedError

    def acknowledge(self, standing: GeneratorState) -> None:
        """Say what this generator serves: when it opens, and after each install or failure."""

    def lease(self, entry: Entry) -> AbstractContextManager[object]:
        """Keep clean-up away from `entry`, and from all that it is rebuilt from, while it is being read."""
        return nullcontext()

    def leased(self) -> Collection[int]:
        """The numbers of entries under a lease. `StoreError` if that cannot be known: clean-up then waits."""
        return ()

    def release(self, below: int) -> None:
        """Say that clean-up has removed the entries numbered under `below`."""

    def standings(self) -> Sequence[GeneratorState]:
        """Every generator of this run."""
        raise ConfigError(
            "Only the control plane knows what generators serve. Run `refit serve`, and give both sides "
            "announce=grpc control.address=HOST:PORT."
        )
