"""The contract of whatever a subscriber writes into."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from refit.pipeline.geometry.schema import Schema
from refit.pipeline.geometry.shard import Shard


@dataclass(frozen=True)
class Change:
    """What an install has just written, or just put back."""

    version: str | None  # what the shards now hold; None after undoing a first install
    names: Sequence[str]  # the checkpoint tensors whose bits changed on any rank
    files: Callable[[], Mapping[str, bytes]]  # that version's config and tokenizer, fetched when called


class Engine(ABC):
    """One rank's memory under checkpoint names, and the hooks around the pause.

    An install calls `pause`, writes the shards, calls `refresh`, then `resume`. If the write or `refresh` fails on any
    rank, every rank restores its old bits, calls `refresh` again, then `resume`. If that fails too, `resume` is not
    called: the engine is out of service until a later install succeeds.
    """

    @abstractmethod
    def shards(self, schema: Schema) -> Sequence[Shard]:
        """Where this rank keeps its boxes of `schema`'s tensors: views of memory that is written in place.

        Called at every stage and install, maybe from a background thread. Return the same object for as long as
        the memory has not moved: a new object is checked and planned for again.
        """

    def ignores(self, name: str) -> bool:
        """Whether a published tensor that no rank holds may be left out. Otherwise it is an error."""
        return False

    def drifted_outside_shards(self) -> Sequence[str]:
        """Live tensors outside the shards, such as repacked weights, that are not as the last `refresh` left them.

        Asked at every stage, after `shards`. Any name makes the subscriber install, and `refresh` must restore it.
        """
        return ()

    def engine_to_check(self) -> "Engine":
        """The engine whose shards `subscriber.check` reads, which must be views of the memory that is computed with.

        If it is another object, any tensor that its ranks do not hold in full is reported as unchecked.
        """
        return self

    def transformed_among(self, differing: Collection[str]) -> Collection[str]:
        """Of the tensors that `check` found to differ, those that the engine may have repacked. They are unchecked."""
        return ()

    def pause(self) -> None:  # noqa: B027
        """Stop reading the weights."""

    def refresh(self, change: Change) -> None:  # noqa: B027
        """Bring whatever derives from the shards up to date: transformed weights, caches, a version label."""

    def resume(self) -> None:  # noqa: B027
        """Serve again."""

    def close(self) -> None:  # noqa: B027
        """Called when the subscriber closes."""
