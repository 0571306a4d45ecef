"""The contract of a launcher, which places ranks and reports their deaths, and the shape of the mesh that it fills."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

from refit.pipeline.errors import ConfigError, whole_number

Index: TypeAlias = int | slice | Sequence[int]


class Ranks(Protocol):
    """The processes of one replica, each running a `Rank`. They start, and end, together."""

    def send(self, rank: int, request: bytes) -> Future[bytes]:
        """Hand `request` to that process's `Rank.submit`, without waiting. The future fails if the process is dead."""

    def stop(self) -> None:
        """End the processes, frozen ones too, within a deadline."""


class Launcher(AbstractContextManager):
    """A constructor starts nothing. Several meshes may share a launcher; close it after them."""

    @property
    def shape(self) -> Mapping[str, int] | None:
        """The named dimensions of the processes that it was given, if it was given any."""
        return None

    def open(self) -> None:
        """Get ready to place ranks. Each mesh calls this first, on the thread that creates the mesh."""

    @abstractmethod
    def place(self, coordinates: Mapping[str, int], within: Mapping[str, int]) -> Ranks:
        """Start the replica at `coordinates`: a rank for each point of the dimensions `within`, in row-major order.

        Called from several threads at once.
        """

    def close(self) -> None:
        """Shut down whatever runtime this launcher started itself."""

    def __exit__(self, *_: object) -> None:
        self.close()


def points(sizes: Mapping[str, int]) -> list[dict[str, int]]:
    """Every coordinate, the last dimension varying fastest."""
    return [dict(zip(sizes, point, strict=True)) for point in itertools.product(*map(range, sizes.values()))]


class Shape:
    """`within` names the dimensions of one replica; by default "tp", if there is one. The first other one grows."""

    def __init__(self, sizes: Mapping[str, int], within: str | Iterable[str] | None = None) -> None:
        if not isinstance(sizes, Mapping):
            raise ConfigError(f'shape is {sizes!r}; it must name its dimensions, as in {{"replica": 3, "tp": 2}}.')
        self.sizes = {name: whole_number(f"The size of dimension {name!r}", size) for name, size in sizes.items()}
        inner = {"tp"} & set(sizes) if within is None else {within} if isinstance(within, str) else set(within)
        for name in inner:
            self._check(name)
        self.inner = {name: size for name, size in self.sizes.items() if name in inner}

    def replicas(self) -> list[dict[str, int]]:
        return points({name: size for name, size in self.sizes.items() if name not in self.inner})

    def ranks(self, replica: Mapping[str, int]) -> list[dict[str, int]]:
        return [{**replica, **point} for point in points(self.inner)]

    def grow(self, count: int) -> list[dict[str, int]]:
        """The coordinates of the new replicas. An index is never used twice, so it means one replica for good."""
        first = next((name for name in self.sizes if name not in self.inner), None)
        if first is None:
            raise ConfigError(f"A mesh of shape {self.sizes} is one replica, and has no dimension to grow along.")
        before = self.sizes[first]
        self.sizes[first] += whole_number("The number to add", count)
        return [replica for replica in self.replicas() if replica[first] >= before]

    def select(self, name: str, index: Index) -> frozenset[int]:
        self._check(name)
        size = self.sizes[name]
        try:
            if isinstance(index, slice):
                inside = all(end is None or -size <= end <= size for end in (index.start, index.stop))
                chosen = list(range(size)[index]) if inside else []
            else:
                chosen = [range(size)[one] for one in (index if isinstance(index, Iterable) else [index])]
        except (IndexError, TypeError, ValueError):
            chosen = []
        if not chosen:
            raise ConfigError(
                f"{name}={index!r} does not fit: {name!r} has size {size}. Give an index, slice or list within that."
            )
        return frozenset(chosen)

    def _check(self, name: str) -> None:
        if name not in self.sizes:
            raise ConfigError(f"This mesh has no dimension {name!r}; its shape is {self.sizes}.")
