"""The futures of one call to several replicas."""

import concurrent.futures
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import TypeVar

from refit.pipeline.errors import DeadlineError
from refit.pipeline.geometry.schema import listed
from refit.pipeline.launch.errors import LostError

T = TypeVar("T")
U = TypeVar("U")


class Futures(Mapping[str, Future[T]]):
    """A `concurrent.futures.Future` for each replica, by name, and the same methods for all of them at once.

    Supervision ends every future, so a wait with no `timeout` ends too. A wait that times out cancels nothing.
    """

    def __init__(self, futures: Mapping[str, Future[T]]) -> None:
        self._futures = dict(futures)

    def __getitem__(self, name: str) -> Future[T]:
        return self._futures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._futures)

    def __len__(self) -> int:
        return len(self._futures)

    def done(self) -> bool:
        return all(future.done() for future in self.values())

    def as_completed(self, timeout: float | None = None) -> Iterator[tuple[str, Future[T]]]:
        """Each replica's name and future, as it finishes."""
        names = {future: name for name, future in self.items()}
        try:
            for future in concurrent.futures.as_completed(names, timeout):
                yield names[future], future
        except TimeoutError:
            late = listed(name for name, future in self.items() if not future.done())
            raise DeadlineError(f"No result within {timeout} s from {late}. The call goes on.") from None

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for all, and return the first replica's error if there is one."""
        finished = dict(self.as_completed(timeout))
        return next((error for name in self if (error := finished[name].exception()) is not None), None)

    def result(self, timeout: float | None = None) -> dict[str, T]:
        """Wait for all, and return every replica's result, or raise the first one's error."""
        self.exception(timeout)
        return {name: future.result() for name, future in self.items()}

    def survivors(self, timeout: float | None = None) -> dict[str, T]:
        """As `result`, but leave out the replicas that were lost, unless all were."""
        self.exception(timeout)
        alive = {name: f.result() for name, f in self.items() if not isinstance(f.exception(), LostError)}
        return alive or self.result()


def running() -> Future:
    """A future that cannot be cancelled: ranks that have begun a call together must end it together."""
    future: Future = Future()
    future.set_running_or_notify_cancel()
    return future


def settle(future: Future[T], work: Callable[[], T]) -> None:
    """Give `future` the result or the error of `work`."""
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def mapped(source: Future[T], convert: Callable[[T], U]) -> Future[U]:
    future = running()
    source.add_done_callback(lambda done: settle(future, lambda: convert(done.result())))
    return future
