"""Follows a set of servers that may change, and tells routers, Prometheus and the control plane what each serves.

`refit follow` runs one for the servers that it is given, and vLLM with `--load-format refit` runs one for itself.
"""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from refit.pipeline.config.build import build_graph, open_session
from refit.pipeline.config.compose import PATH_KEYS, compose, instantiate, key_of, resolved
from refit.pipeline.errors import ConfigError, RefitError, log, seconds, whole_number
from refit.pipeline.history.format import Entry
from refit.pipeline.runtime.group import ALONE
from refit.pipeline.runtime.prometheus import Exporter, PageServer
from refit.pipeline.stage import GeneratorState
from refit.stages.engines.servers.adapter import AdapterUpdater
from refit.stages.engines.servers.following import WATCH_S, ServerFollower, Wanted
from refit.stages.engines.servers.http import Server
from refit.stages.engines.servers.updater import Installed, ServerUpdater, WithdrawnError

TURN_S = 30.0  # for which one server's pause may keep the others waiting


class Page(NamedTuple):
    status: int
    text: str
    media_type: str = "text/plain; charset=utf-8"


def forwarded(typed: Sequence[str], config: Any, uri: str) -> list[str]:
    """Those of a command's overrides that a subscriber takes. Paths are read from `config`, as a file may give them."""
    shared = set(compose([]))
    with suppress(ConfigError):  # an installed package's graph may add keys; one in the user's folder is refused later
        shared |= set(compose([each for each in typed if key_of(each) == "graph"]))
    ours = {"command", "hydra", "metrics_address"} | (set(config) - shared)
    paths = {key: value for key in PATH_KEYS if (value := resolved(config, key))}
    paths |= {"uri": uri} if config.uri else {}
    kept = [each for each in typed if key_of(each) not in paths and key_of(each).partition(".")[0] not in ours]
    return [*kept, *(f"{key}={value}" for key, value in paths.items())]


def without_announcing(overrides: Sequence[str]) -> list[str]:
    """A server's ranks do not know when it serves again, or that its follower has gone. So they tell nobody."""
    kept = [each for each in overrides if key_of(each).partition(".")[0] not in ("announce", "name")]
    # Nothing is added without need: ranks that get other overrides than before must verify their weights anew.
    polls = compose(kept).announce == compose([]).announce
    return kept if polls else [*kept, "announce=poll"]


class _Member(ServerFollower):
    """One server of a fleet. To the control plane it is one generator, called `name`, whose word its follower gives."""

    index: int
    name: str
    announcer: Any
    acknowledged: GeneratorState | None = None
    errors = 0
    pause_seconds: float | None = None  # of the last install
    failure: Exception | None = None  # that ended its thread

    def acknowledge(self) -> None:
        entry = self.served
        version, number, fingerprint = (entry.version, entry.number, entry.fingerprint) if entry else (None, None, None)
        state = GeneratorState(self.name, version, number, self.pause_seconds, self.problem, fingerprint=fingerprint)
        if state != self.acknowledged:
            self.announcer.acknowledge(state)
            self.acknowledged = state


class ServerFleet:
    """A thread for each server, and one that watches the history. `config` is that of `refit follow`.

    A server that has to be given up leaves the others going, and fails the liveness probe. With `changing`, servers
    come and go, so none is given up for being down. `on_change` is called, on any thread, when a server or the history
    may have changed.
    """

    def __init__(self, config: Any, changing: bool = False, on_change: Callable[[], None] = lambda: None) -> None:
        if (config.adapter is None) != (config.adapter_dir is None):
            raise ConfigError("follow: give both adapter=NAME and adapter_dir=DIR, a folder that the servers can read.")
        self._config, self._changing, self._on_change = config, changing, on_change
        self._turns = threading.Semaphore(whole_number("max_paused", config.max_paused))
        self._max_stale_s = config.max_stale_s and seconds("max_stale_s", config.max_stale_s)
        self.members: dict[str, _Member] = {}  # by URL; replaced, and never changed, so that any thread may read it
        self._threads: dict[str, threading.Thread] = {}  # by URL, also of servers that have just left the list
        self._indices = count()
        self.stopping = threading.Event()
        self.on_install: Callable[[str, Installed], None] = lambda url, report: None
        with ExitStack() as stack:
            self._session = session = open_session(config, "subscriber", build_graph(config), ALONE, shares_reads=True)
            stack.callback(session.close)
            self.uri = session.context.store.uri
            history = session.transferer.history(session.history)
            self.wanted = Wanted(history, config.version, config.every, self._spread_news)
            self.wanted()  # a wrong bucket or wrong credentials end it at once
            self.exporter = stack.enter_context(closing(Exporter(config.metrics_address)))
            self.exporter.registry.register(self)
            self.pages_url = None
            if config.ready_address is not None:
                pages = stack.enter_context(closing(PageServer("ready_address", config.ready_address, self._answer)))
                self.pages_url = f"http://{pages.address}"
            self._resources = stack.pop_all()
        watch = partial(self.wanted.watch, session.announcer.wait, self.stopping)
        self._watcher = threading.Thread(target=watch, name="refit-watch", daemon=True)
        self._watcher.start()

    @property
    def failures(self) -> list[Exception]:
        return [member.failure for member in self.members.values() if member.failure]

    def keep(self, urls: Sequence[str], server_at: Callable[..., Server], overrides: Sequence[str]) -> None:
        """Follow these servers from now on, and no others. `overrides` open the subscribers in their ranks."""
        for url in self.members.keys() - urls:
            log.info("No longer following %s, which has left the list.", url)
            self.members[url].stop()
        staying = {url: member for url, member in self.members.items() if url in urls}
        self._threads = {url: thread for url, thread in self._threads.items() if thread.is_alive()}
        joining = [url for url in urls if url not in staying and url not in self._threads]  # one follower at a time
        self.members = staying | {url: self._member(server_at(url=url), overrides, len(urls) == 1) for url in joining}
        for url in joining:
            follow = partial(self._follow, self.members[url])
            self._threads[url] = threading.Thread(target=follow, name="refit-follow", daemon=True)
            self._threads[url].start()

    def stop(self) -> None:
        """Each install that is under way is finished, and its server resumed. `close` waits for that."""
        self.stopping.set()
        for member in self.members.values():
            member.stop()

    def close(self) -> None:
        self.stop()
        for thread in self._threads.values():
            thread.join()  # every call to a server has a deadline
        self._watcher.join(2 * WATCH_S)  # it only reads, so a store that hangs is not waited for
        self._resources.close()

    # The threads.

    def _spread_news(self) -> None:
        for member in self.members.values():
            member.news.set()
        self._on_change()

    def _member(self, server: Server, overrides: Sequence[str], alone: bool) -> _Member:
        config, overrides = self._config, without_announcing(overrides)
        if config.adapter is None:
            updater = ServerUpdater(server, overrides)
        else:
            updater = AdapterUpdater(server, overrides, str(config.adapter), config.adapter_dir)
        member = _Member(updater, self.wanted, self._max_stale_s, partial(self._turn, server))
        member.index, member.name = next(self._indices), self._generator_name(server.url, alone)
        member.announcer = self._announcer_for(member)
        return member

    def _announcer_for(self, member: _Member) -> Any:
        return instantiate(self._config.announce).bind(replace(self._session.context, name=member.name))

    @contextmanager
    def _turn(self, server: Server, staged: Entry) -> Iterator[None]:
        """Wait until `server` may be paused. If it then hangs, it forfeits its turn, and the others go on."""
        ended = threading.Event()

        def release() -> None:
            while not ended.wait(TURN_S):
                if not server.may_be_draining(TURN_S):
                    log.warning("%s has been paused for over %g s. The others no longer wait.", server.url, TURN_S)
                    break
            self._turns.release()

        self._turns.acquire()
        threading.Thread(target=release, name="refit-turn", daemon=True).start()
        try:
            if self.wanted.rolled_back(staged):
                raise WithdrawnError
            yield
        finally:
            ended.set()

    def _generator_name(self, url: str, alone: bool) -> str:
        if (name := self._config.name) is not None:
            return str(name) if alone and not self._changing else f"{name}/{url}"
        is_local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")  # as every sidecar's is
        return f"{socket.gethostname()}/{url}" if is_local else url

    def _follow(self, member: _Member) -> None:
        try:
            member.run(partial(self._observe, member), patient=self._changing)
        except Exception as error:
            member.problem, member.max_stale_s = f"Refit has stopped following it: {error}", 0  # so it is not ready
            member.failure = error
            if self._changing or len(self.failures) < len(self.members):
                log.error("No longer following %s: %s", member.url, error)
        finally:
            with closing(member.updater):
                member.announcer.close()

    def _observe(self, member: _Member, outcome: Installed | RefitError | None) -> None:
        if isinstance(outcome, RefitError):
            member.errors += 1
            self.exporter.failed("install")
        elif outcome:
            member.pause_seconds = outcome.pause_seconds
            self.exporter.report(outcome)
            self.on_install(member.url, outcome)
        self._on_change()
        self.exporter.lag(max((each.lag for each in self.members.values()), default=0))
        if member.answered_at is None or self.wanted.named or self.wanted.every:
            return  # a server that is held at one version, or at every Nth, is no generator to wait for
        control = self._session.context.control
        if not (control and member.unreachable and time.monotonic() - member.answered_at > control.ttl_s):
            member.acknowledge()
        elif member.acknowledged:  # nor is one that has gone, until it answers again
            member.announcer.close()
            member.announcer, member.acknowledged = self._announcer_for(member), None

    # What routers and Prometheus see.

    def page(self, path: str, query: str = "") -> Page:
        minimum = dict(parse_qsl(query)).get("min_version")
        try:
            number = None if minimum is None else self.wanted.number_of(minimum, time.monotonic())
        except RefitError as error:
            return Page(400 if isinstance(error, ConfigError) else 503, f"{error}\n")

        def unready(member: _Member, ask: bool = True) -> str | None:
            reason = member.unready(ask)
            return reason if reason or minimum is None else member.shortfall(minimum, number)

        members = self.members
        if path == "/servers":
            rows = [self._row(member, unready(member, ask=False)) for member in members.values()]
            return Page(200, json.dumps({"servers": rows}) + "\n", "application/json")
        if path == "/live":
            return _probe(next(map(str, self.failures), None), "live")
        if path == "/ready":
            reasons = {url: reason for url, member in members.items() if (reason := unready(member))}
            lines = [f"{url} {reason}" if len(members) > 1 else reason for url, reason in reasons.items()]
            return _probe("\n".join(lines) if members else "There are no servers.", "ready")
        for member in members.values():
            if path == f"/ready/{member.index}":
                return _probe(unready(member), "ready")
        return Page(404, "The pages are /ready, /live, /servers, and /ready/N for each index in /servers.\n")

    def _answer(self, environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        status, text, media_type = self.page(environ["PATH_INFO"], environ["QUERY_STRING"])
        start_response(f"{status} {HTTPStatus(status).phrase}", [("Content-Type", media_type)])
        return [text.encode()]

    def _row(self, member: _Member, unready: str | None) -> dict[str, Any]:
        entry = member.served
        return {
            "index": member.index,
            "url": member.url,
            "version": entry and entry.label,
            "number": entry and entry.number,
            "metadata": entry.metadata if entry else {},
            "state": "down" if member.unreachable else "unready" if unready else "ready",
            "reason": unready,
        }

    def collect(self) -> Iterator[Metric]:
        """Prometheus's protocol for metrics that are worked out when they are asked for."""
        gauge, counter = partial(GaugeMetricFamily, labels=["server"]), partial(CounterMetricFamily, labels=["server"])
        ready = gauge("refit_server_ready", "Whether it should get traffic.")
        lag = gauge("refit_server_lag_versions", "Versions behind the one to serve.")
        stale = gauge("refit_server_stale_seconds", "For how long it has been behind, or out of reach.")
        pause = gauge("refit_server_pause_seconds", "The pause of its last install.")
        errors = counter("refit_server_errors", "Attempts that failed.")
        for url, member in self.members.items():
            ready.add_metric([url], member.unready(ask=False) is None)
            lag.add_metric([url], member.lag)
            stale.add_metric([url], member.stale_s)
            errors.add_metric([url], member.errors)
            if member.pause_seconds is not None:
                pause.add_metric([url], member.pause_seconds)
        yield from (ready, lag, stale, pause, errors)


def _probe(problem: str | None, otherwise: str) -> Page:
    return Page(503, f"{problem}\n") if problem else Page(200, f"{otherwise}\n")
