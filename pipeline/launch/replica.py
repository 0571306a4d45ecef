"""The driver's end of the replicas: calls in order, their futures, and supervision."""

import concurrent.futures
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from refit.pipeline.errors import DeadlineError, LostError, RefitError, log, seconds
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.launch.rank import PING, Lane, Launcher, Place, Rank, outcome, points, request
from refit.pipeline.runtime.group import ALONE

T = TypeVar("T")

_TICK_S = 0.25
_CLOSE_S = 10.0


class Futures(dict[str, Future[T]]):
    """A `concurrent.futures.Future` for each replica, by name, and the same methods for all of them at once.

    Supervision ends every future, so a wait with no `timeout` ends too. A wait that times out cancels nothing.
    """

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
        errors = {name: future.exception() for name, future in self.as_completed(timeout)}
        return next((errors[name] for name in self if errors[name] is not None), None)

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


def in_background(work: Callable[[], T], after: Future | None = None) -> Future[T]:
    """Run `work` on a new thread, once `after` is done. Unlike an executor's, it lets the program end."""

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    future, thread = running(), threading.Thread(target=run, name="refit-replica", daemon=True)
    if after is None:
        thread.start()
    else:
        after.add_done_callback(lambda _: thread.start())
    return future


@dataclass(frozen=True)
class Supervision:
    """When a replica that has not died is evicted all the same."""

    frozen_after_s: float = 60.0  # a rank answers no ping; a busy rank does answer
    call_timeout_s: float = 1800.0  # one call, or the start, has not ended

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            seconds(key, value)


class Replica:
    """Ranks that work together. If one is lost, all are. The constructor begins to place them, and does not wait."""

    def __init__(
        self, name: str, launcher: Launcher, at: Mapping[str, int], within: Mapping[str, int], supervision: Supervision
    ) -> None:
        self.name, self.coordinates = name, at
        self.points = [{**at, **point} for point in points(within)]
        self.pids: list[int] = []
        self.admitted = False  # whether its mesh sends it calls
        self.lost: Future[str] = running()  # why it takes no more calls
        self._supervision = supervision
        self._lock = threading.Lock()
        self._last: dict[Lane | None, Future] = {}  # the latest work in each lane, and under None the latest job
        self._processes = ExitStack()
        self._placed = in_background(lambda: self._processes.enter_context(launcher.place(at, within)))
        self.stopped = in_background(self._end_processes, after=self.lost)

    def job(self, work: Callable[[], Any], lane: Lane | None = None) -> Future:
        """Run `work`, which may make several calls, after this replica's earlier jobs; or after a lane's calls."""
        with self._lock:
            self._last[lane] = in_background(work, after=self._last.get(lane))
            return self._last[lane]

    def build(self, factory: Callable[[Place], Any]) -> None:
        """Returns once every rank has built its worker."""
        self._placed.result()
        timeout_s, size = self._supervision.call_timeout_s, len(self.points)
        pids, hosts = zip(*self.run(Lane.SERVE, Rank.identify), strict=True)
        self.pids = list(pids)
        listen = request(Lane.SERVE, Rank.listen, len(set(hosts)) == 1, timeout_s)
        [address] = self.submit(Lane.SERVE, {0: listen}).result()
        places = [Place(self.name, point, rank, size, ALONE) for rank, point in enumerate(self.points)]
        builds = {place.rank: request(Lane.SERVE, Rank.build, factory, place, address, timeout_s) for place in places}
        self.submit(Lane.SERVE, builds).result()
        # Only now: loading a large library can hold the interpreter for longer than a ping may take.
        in_background(self._watch)

    def run(self, lane: Lane, function: Callable[..., Any], *args: Any) -> list:
        """Call `function(rank, *args)` on every rank and wait."""
        return self.submit(lane, self._to_all(request(lane, function, *args))).result()

    def submit(self, lane: Lane, requests: Mapping[int, bytes], result: Callable[[list], Any] = list) -> Future:
        """Send each rank its request once the lane's earlier calls have ended on all ranks.

        The future gives `result` of the ranks' values.
        """
        future = running()
        self.job(partial(self._exchange, requests, result, future), lane)
        return future

    def retire(self, why: str) -> None:
        """Let the calls under way end and the workers close, for a few seconds at most, then stop."""
        if self.pids:
            with suppress(RefitError, TimeoutError):
                self.submit(Lane.SERVE, self._to_all(request(Lane.SERVE, Rank.close))).result(_CLOSE_S)
        self.stop(why)

    def stop(self, why: str, evicted: bool = False) -> None:
        """Fail all calls, and end the processes in the background. Only the first reason counts."""
        with suppress(InvalidStateError):
            self.lost.set_result(why)
            if evicted:
                log.warning("%s is evicted: %s.", self.name, why)

    def _end_processes(self) -> None:
        wait([self._placed], self._supervision.call_timeout_s)
        self._processes.close()

    def _exchange(self, requests: Mapping[int, bytes], result: Callable[[list], Any], future: Future) -> None:
        values, alone = {}, len(self.points) == 1
        for rank, reply in self._replies(requests, self._supervision.call_timeout_s, "did not end a call"):
            try:
                values[rank] = outcome(reply, self.name if alone else f"{self.name} rank {rank}")
            except RefitError as error:
                # Others may be stuck in a collective with this rank: do not keep its error until they give up.
                # A rank also fails when its peer dies, and that is a loss, so first see that all are alive.
                if not future.done() and (alone or self._all_alive()):
                    future.set_exception(error)
        if len(values) == len(requests):
            future.set_result(result([values[rank] for rank in requests]))
        elif not future.done():
            future.set_exception(LostError(f"{self.name} is out of service: {self.lost.result()}."))

    def _watch(self) -> None:
        while self._all_alive():
            wait([self.lost], _TICK_S * 2)

    def _all_alive(self) -> bool:
        pings, frozen = self._to_all(PING), "is frozen or cut off: it answered no ping"
        answers = list(self._replies(pings, self._supervision.frozen_after_s, frozen))
        return len(answers) == len(pings) and not self.lost.done()

    def _to_all(self, message: bytes) -> dict[int, bytes]:
        return dict.fromkeys(range(len(self.points)), message)

    def _replies(self, requests: Mapping[int, bytes], timeout_s: float, late: str) -> Iterator[tuple[int, bytes]]:
        """Send, and give each rank's reply, until all have come or the replica is lost."""
        if self.lost.done():
            return
        waiting = {self._send(rank, message): rank for rank, message in requests.items()}
        waited_s = 0.0  # counted in ticks, so that a driver that was itself suspended evicts nobody
        while waiting and not self.lost.done():
            either: Sequence[Future] = [*waiting, self.lost]
            done = wait(either, _TICK_S, FIRST_COMPLETED).done - {self.lost}
            for reply in sorted(done, key=waiting.__getitem__):
                rank = waiting.pop(reply)
                if (error := reply.exception()) is None:
                    yield rank, reply.result()
                else:
                    first_line = str(error).strip().partition("\n")[0]
                    self.stop(f"rank {rank} died ({first_line.rstrip('.')})", evicted=True)
            waited_s += 0 if done else _TICK_S
            if waiting and waited_s >= timeout_s:
                self.stop(f"rank {min(waiting.values())} {late} in {timeout_s:g} s", evicted=True)

    def _send(self, rank: int, message: bytes) -> Future[bytes]:
        try:
            return self._placed.result()(rank, message)
        except Exception as error:
            failed = running()
            failed.set_exception(error)
            return failed
