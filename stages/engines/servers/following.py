"""Keeps a server on the wanted version with no operator, and serves its state to probes and to Prometheus."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from refit.pipeline.errors import ConfigError, DeadlineError, FormatError, RefitError, WeightsError
from refit.pipeline.history.format import Entry
from refit.stages.engines.servers.http import UnreachableError
from refit.stages.engines.servers.updater import Installed, ServerUpdater, StoppedError

log = logging.getLogger(__name__)


CHECK_S = 2.0  # between looks at a server that is current, which is how a restart or a sleep is noticed
MOST_BACKOFF_S = 30.0
PROBE_S = 5.0


class ServerFollower:
    """`wanted` gives the entry to serve, or None if there is none yet.

    A server that holds a proven version stays ready while newer ones fail to arrive, for `max_stale_s` (None is for
    ever). With 0 it stops being ready as soon as a version is known to have failed.
    """

    def __init__(
        self, updater: ServerUpdater, wanted: Callable[[], Entry | None], max_stale_s: float | None = 0
    ) -> None:
        self.updater, self.wanted, self.max_stale_s = updater, wanted, max_stale_s
        self.url, self.stop = updater.server.url, updater.stop
        self.reached: Entry | None = None
        self.lag = 0  # how many versions lie between the one served and the one wanted
        self._problem: str | None = None  # why the last attempt failed
        self._behind_since: float | None = None
        self._met = self._caught_up = self._empty = False

    @property
    def stale_s(self) -> float:
        """For how long a newer version has been known, or the history has been unreadable."""
        since = self._behind_since
        return 0.0 if since is None else time.monotonic() - since

    def run(
        self,
        installed: Callable[[Installed], None],
        wait: Callable[[float], None],
        failed: Callable[[], None] = lambda: None,
    ) -> None:
        """Follow until `stop` is set. `wait(timeout_s)` returns early when there may be a new version."""
        timeout_s = self.updater.server.timeout_s
        deadline, failures, checked, seen = time.monotonic() + timeout_s, 0, -CHECK_S, None
        while not self.stop.is_set():
            try:
                if failures or time.monotonic() - checked > CHECK_S or seen != (seen := self._read()):
                    if report := self.step():
                        installed(report)
                    failures, checked = 0, time.monotonic()
                wait(CHECK_S / 4)
            except StoppedError:
                break
            except (ConfigError, WeightsError, FormatError):  # trying again cannot help
                raise
            except RefitError as error:
                away = isinstance(error, UnreachableError)
                if away and not self._met and time.monotonic() > deadline:
                    raise DeadlineError(f"{error} Gave up after {timeout_s:g} s.") from None
                failures += 1
                failed()
                if not away or failures % 30 == 1:
                    log.warning("%s Trying again.", error if self.url in str(error) else f"{self.url}: {error}")
                self._back_off(1 if away else min(MOST_BACKOFF_S, 2 ** min(failures - 1, 10)))
        if failures and self._met:  # an answer may have been lost in the pause, and there will be no next step
            self.updater.try_to_settle()

    def step(self) -> Installed | None:
        """Bring the server to the wanted version, if it is awake and not there."""
        serving = self.updater.serving()
        self._met = True
        self._caught_up &= serving.version is not None
        if serving.version is None or serving.unready:
            self.updater.settle()
        entry = self._read()
        report, self._empty = None, entry is None
        if entry and (entry != self.reached or serving.version != entry.version):
            self._behind_since = self._behind_since or time.monotonic()
            self.lag = max(1, abs(entry.number - self.reached.number)) if self.reached else 1
            if serving.asleep:
                return None
            try:
                report = self.updater.update(entry.version)
            except RefitError as error:
                self._problem = f"{entry.version} is not installed: {error}"
                raise
        self.reached, self._problem, self._behind_since, self.lag = entry, None, None, 0
        self._caught_up = True
        return report

    def unready(self) -> str | None:
        """Why the server should get no traffic, if so. A version that is merely on its way is no reason."""
        problem = self._problem
        try:
            serving = self.updater.serving(PROBE_S)
        except RefitError as error:
            return str(error)
        if serving.unready or serving.version is None or not self._caught_up:
            lost = "has restarted or slept, and " if self.reached else ""
            reason = "Nothing has been published yet." if self._empty else f"The engine {lost}has not caught up yet."
            return serving.unready or problem or reason
        return problem if self.max_stale_s is not None and self.stale_s >= self.max_stale_s else None

    def give_up(self, error: Exception) -> None:
        """Record that nothing follows this server any more, so that it is not ready."""
        self._problem, self.max_stale_s = f"Refit has stopped following it: {error}", 0

    def _read(self) -> Entry | None:
        try:
            return self.wanted()
        except RefitError as error:
            self._behind_since = self._behind_since or time.monotonic()
            if self.max_stale_s != 0:
                self._problem = f"The history cannot be read: {error}"
            raise

    def _back_off(self, seconds: float) -> None:
        """Wait before trying the same version again. Another one, such as a rollback, is tried at once."""
        deadline = time.monotonic() + seconds
        try:
            failed = self.wanted()
            while not self.stop.wait(min(1.0, deadline - time.monotonic())) and time.monotonic() < deadline:
                if self.wanted() != failed:
                    return
        except RefitError:
            self.stop.wait(deadline - time.monotonic())


Page = Callable[[], tuple[int, str]]  # gives a status and a text


def probe(problem: Callable[[], str | None], otherwise: str) -> Page:
    """A page that answers 503 with the problem, if there is one."""
    return lambda: (503, f"{found}\n") if (found := problem()) else (200, f"{otherwise}\n")


@contextmanager
def serving_pages(address: str, pages: Mapping[str, Page]) -> Iterator[str]:
    """Answer GET for each path in `pages` on HOST:PORT (a bare port is on loopback). Yields the root's URL."""

    def missing() -> tuple[int, str]:
        return 404, f"The pages are {', '.join(pages)}.\n"

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, text = pages.get(self.path.partition("?")[0], missing)()
            body = text.encode()
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Probes come every few seconds."""

    host, _, port = str(address).rpartition(":")
    host = host or "127.0.0.1"
    try:
        server = ThreadingHTTPServer((host, int(port)), Handler)
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on ready_address={address}: {error}. Give a free HOST:PORT.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="refit-probe", daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()
