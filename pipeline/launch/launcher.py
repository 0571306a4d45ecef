"""The contract of a launcher: it places ranks and reports their deaths, and knows nothing of their work."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Protocol, Self

LOOPBACK = "127.0.0.1"


class Ranks(Protocol):
    """The processes of one replica, each running a `Rank`. They start, and end, together."""

    def send(self, rank: int, request: bytes) -> Future[bytes]:
        """Hand `request` to that process's `Rank.submit`, without waiting. The future fails if the process is dead."""

    def stop(self) -> None:
        """End the processes, frozen ones too, within a deadline."""


class Launcher(ABC):
    """A constructor starts nothing. Several meshes may share a launcher; close it after them."""

    @property
    def shape(self) -> Mapping[str, int] | None:
        """The named dimensions of the processes that it was given, if it was given any."""
        return None

    def open(self) -> None:  # noqa: B027
        """Get ready to place ranks. Each mesh calls this first, on the thread that creates the mesh."""

    @abstractmethod
    def place(self, coordinates: Mapping[str, int], within: Mapping[str, int]) -> Ranks:
        """Start the replica at `coordinates`: a rank for each point of the dimensions `within`, in row-major order.

        Called from several threads at once.
        """

    def close(self) -> None:  # noqa: B027
        """Shut down whatever runtime this launcher started itself."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
