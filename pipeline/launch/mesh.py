"""Replicas on a mesh with named dimensions, running any work under any launcher."""

import copy
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any, Self

from refit.pipeline.errors import ConfigError, LostError, whole_number
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.launch.rank import Lane, Launcher, Place, Rank, points, request
from refit.pipeline.launch.replica import Futures, Replica, Supervision, in_background

_REMOVED = "it was removed"
Index = int | slice | Sequence[int]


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


class Mesh:
    """Runs `factory(place)` in every process, and calls what it returns: that rank's worker.

    The constructor starts the replicas and does not wait: `started` has their futures, and `with` waits for those.
    A replica is called `name` followed by its coordinates: "generator-0".
    """

    def __init__(
        self,
        launcher: Launcher,
        factory: Callable[[Place], Any],
        shape: Mapping[str, int] | None = None,
        *,
        within: str | Iterable[str] | None = None,
        name: str = "replica",
        supervision: Supervision | None = None,
    ) -> None:
        given = launcher.shape
        if given is not None and shape is not None and dict(shape) != dict(given):
            raise ConfigError(
                f"shape is {shape}, but the launcher's mesh is {given}. Leave shape out, or split the mesh."
            )
        self._shape = Shape(given if given is not None else {"replica": 1} if shape is None else shape, within)
        request(Lane.SERVE, factory)  # refused now if it cannot be sent
        launcher.open()
        self._launcher, self._factory, self._name = launcher, factory, name
        self._supervision = supervision or Supervision()
        # A slice is a shallow copy with another selection, so all else that changes lives in shared objects.
        self._selection: Mapping[str, frozenset[int]] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._placed: dict[str, Replica] = {}
        with self._lock:
            self.started = self._start(self._shape.replicas())

    @property
    def shape(self) -> dict[str, int]:
        """The whole mesh's dimensions. Lost replicas keep their index."""
        return dict(self._shape.sizes)

    @property
    def replicas(self) -> list[str]:
        """The names of the replicas that calls go to."""
        return [replica.name for replica in self._live()]

    @property
    def pids(self) -> dict[str, list[int]]:
        """The process id of each rank, on its own host."""
        return {replica.name: replica.pids for replica in self._live()}

    @property
    def evicted(self) -> dict[str, str]:
        """The replicas that died, froze or failed to start, with the reason."""
        reasons = {replica.name: replica.lost.result() for replica in self._selected() if replica.lost.done()}
        return {name: why for name, why in reasons.items() if why != _REMOVED}

    def slice(self, **indices: Index) -> Self:
        """A view of some ranks: `slice(replica=0)`, `slice(replica=slice(1, None))`. Indices are the whole mesh's."""
        chosen = {name: self._shape.select(name, index) for name, index in indices.items()}
        view = copy.copy(self)
        view._selection = {**self._selection, **{n: c & self._selection.get(n, c) for n, c in chosen.items()}}
        if not all(view._selection.values()):
            raise ConfigError(f"{indices} lies outside this slice. Indices are always those of the whole mesh.")
        return view

    def call(self, function: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Futures[Any]:
        """Call a method of each worker by name, or `function(worker, ...)`. A result lists the ranks' values."""
        return self._send(request(Lane.SERVE, Rank.call, function, *args, **kwargs))

    def ask(self, function: str | Callable[..., Any], *args: Any) -> list[Any]:
        """For a mesh of one replica: `call`, wait, and give the ranks' values."""
        [values] = self.call(function, *args).result().values()
        return values

    def add(self, count: int = 1) -> Futures[None]:
        """Start more replicas. Each gets calls from the moment that its future succeeds."""
        if self._launcher.shape is not None:
            raise ConfigError("This mesh runs on the processes that it was given. To grow, give the launcher hosts.")
        with self._lock:
            self._check_open()
            return self._start(self._shape.grow(count))

    def remove(self, *names: str) -> None:
        """Stop sending calls to these replicas, give their calls under way a few seconds, and end them."""
        with self._lock:
            if unknown := [name for name in names if name not in self._placed]:
                raise ConfigError(
                    f"There is no replica {listed(map(repr, unknown))}. There are: {listed(self.replicas)}."
                )
            for name in names:
                self._placed[name].admitted = False
                in_background(partial(self._placed[name].retire, _REMOVED))
        wait([self._placed[name].stopped for name in names], self._supervision.call_timeout_s)

    def close(self) -> None:
        """End every replica of the whole mesh."""
        with self._lock:
            self._closed.set()
        self.remove(*self._placed)

    def __enter__(self) -> Self:
        try:
            for _, started in self.started.as_completed():
                started.result()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, message: bytes, result: Callable[[list], Any] = list) -> Futures[Any]:
        replicas = self._addressed()
        return Futures({r.name: r.submit(Lane.SERVE, dict.fromkeys(self._ranks(r), message), result) for r in replicas})

    def _start(self, places: list[dict[str, int]]) -> Futures[None]:
        started = Futures[None]()
        for coordinates in places:
            name = "-".join([self._name, *map(str, coordinates.values())])
            replica = Replica(name, self._launcher, coordinates, self._shape.inner, self._supervision)
            self._placed[name] = replica
            started[name] = replica.job(partial(self._join, replica))
        return started

    def _join(self, replica: Replica) -> None:
        try:
            replica.build(self._factory)
            self._admit(replica)
        except Exception as error:
            replica.stop(f"it failed to start ({error})")
            raise

    def _admit(self, replica: Replica) -> None:
        replica.admitted = True

    def _chosen(self, point: Mapping[str, int]) -> bool:
        return all(point[name] in chosen for name, chosen in self._selection.items() if name in point)

    def _ranks(self, replica: Replica) -> list[int]:
        return [rank for rank, point in enumerate(replica.points) if self._chosen(point)]

    def _selected(self) -> list[Replica]:
        with self._lock:
            return [replica for replica in self._placed.values() if self._chosen(replica.coordinates)]

    def _live(self) -> list[Replica]:
        return [replica for replica in self._selected() if replica.admitted and not replica.lost.done()]

    def _addressed(self) -> list[Replica]:
        self._check_open()
        if live := self._live():
            return live
        states = (f"{r.name}: {r.lost.result() if r.lost.done() else 'it is starting'}" for r in self._selected())
        raise LostError(f"No replica is there to call. {listed(states)}. Add one, or wait for it to start.")

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ConfigError("This mesh is closed.")
