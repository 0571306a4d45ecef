"""Follows a set of servers that may change, and tells routers, Prometheus and the control plane what each serves.

`refit follow` runs one for the servers that it is given, and vLLM with `--load-format refit` runs one for itself.
"""

import json
import logging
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
from refit.pipeline.config.compose import compose, instantiate, key_of
from refit.pipeline.errors import ConfigError, RefitError, seconds, whole_number
from refit.pipeline.history.format import Entry
from refit.pipeline.runtime.group import ALONE
from refit.pipeline.runtime.prometheus import Exporter, PageServer
from refit.pipeline.stage import GeneratorState
from refit.stages.engines.servers.adapter import AdapterUpdater
from refit.stages.engines.servers.following import ServerFollower, Wanted
from refit.stages.engines.servers.http import Server
from refit.stages.engines.servers.updater import Installed, ServerUpdater, WithdrawnError

log = logging.getLogger("refit")

WATCH_S = 0.5  # the longest wait between looks at the history
TURN_S = 30.0  # for which one server's pause may keep the others waiting


class Page(NamedTuple):
    status: int
    text: str
    media_type: str = "text/plain; charset=utf-8"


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
    thread: threading.Thread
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
        self._leaving: list[_Member] = []
        self._indices = count()
        self._unreadable: Exception | None = None  # why the last look at the history failed
        self.stopping = threading.Event()
        self.on_install: Callable[[str, Installed], None] = lambda url, report: None
        with ExitStack() as stack:
            self._session = session = open_session(config, "subscriber", build_graph(config), ALONE, shares_reads=True)
            stack.callback(session.close)
            self.uri = session.context.store.uri
            history = session.transferer.history(session.history)
            self.wanted = Wanted(history, config.version, config.every, self._spread_news)
            self.wanted()  # a wrong bucket or wrong credentials end it at once
            self.exporter = Exporter(config.metrics_address)
            stack.callback(self.exporter.close)
            self.exporter.registry.register(self)
            self.pages_url = None
            if config.ready_address is not None:
                pages = stack.enter_context(closing(PageServer("ready_address", config.ready_address, self._answer)))
                self.pages_url = f"http://{pages.address}"
            self._resources = stack.pop_all()
        self._watcher = threading.Thread(target=self._watch, name="refit-watch", daemon=True)
        self._watcher.start()

    @property
    def failures(self) -> list[Exception]:
        return [member.failure for member in self.members.values() if member.failure]

    def keep(self, urls: Sequence[str], server_at: Callable[[str], Server], overrides: Sequence[str]) -> None:
        """Follow these servers from now on, and no others. `overrides` open the subscribers in their ranks."""
        self._leaving = [member for member in self._leaving if member.thread.is_alive()]
        for url, member in self.members.items():
            if url not in urls:
                log.info("No longer following %s, which has left the list.", url)
                member.stop()
                self._leaving.append(member)
        members = {url: member for url, member in self.members.items() if url in urls}
        busy = members.keys() | {member.url for member in self._leaving}  # one follower for each at a time
        joining = [self._member(server_at(url), overrides, len(urls) == 1) for url in urls if url not in busy]
        self.members = members | {member.url: member for member in joining}
        for member in joining:
            member.thread.start()

    def stop(self) -> None:
        """Each install that is under way is finished, and its server resumed. `close` waits for that."""
        self.stopping.set()
        for member in self.members.values():
            member.stop()

    def close(self) -> None:
        self.stop()
        for member in [*self.members.values(), *self._leaving]:
            member.thread.join()  # every call to a server has a deadline
        self._watcher.join(2 * WATCH_S)  # it only reads, so a store that hangs is not waited for
        self._resources.close()

    def shortfall(self, follower: ServerFollower, version: str, number: int | None) -> str | None:
        """Why a server does not hold `version`, the entry of that `number`, or a later one. None if it does."""
        served, (newest, held) = follower.served, self.wanted.heads
        if number is not None and served and _is_of_history(served, newest) and follower.holds_at_least(number):
            return None
        reasons = [f"The server holds {served.label if served else 'no version'}, and not {version} or a later one."]
        if number is None:
            reasons.append(f"{version} is not published, or a trainer has since resumed from before it.")
        elif held and held.number < number:
            reasons.append(f"A rollback holds it at {held.label}.")
        return " ".join([*reasons, *filter(None, [follower.problem])])

    # The threads.

    def _watch(self) -> None:
        while not self.stopping.is_set():
            newest = self.wanted.heads.newest
            with suppress(RefitError):
                self._session.announcer.wait(newest.number if newest else -1, WATCH_S)
            try:
                self.wanted()
                self._unreadable = None
            except Exception as error:  # each follower meets it, and decides whether to go on
                self._unreadable = error
                self.stopping.wait(1)

    def _spread_news(self) -> None:
        for member in self.members.values():
            member.news.set()
        self._on_change()

    def _wanted_entry(self) -> Entry | None:
        if error := self._unreadable:
            raise error.with_traceback(None)
        return self.wanted.entry

    def _member(self, server: Server, overrides: Sequence[str], alone: bool) -> _Member:
        config, overrides = self._config, without_announcing(overrides)
        if config.adapter is None:
            updater = ServerUpdater(server, overrides)
        else:
            updater = AdapterUpdater(server, overrides, str(config.adapter), config.adapter_dir)
        member = _Member(updater, self._wanted_entry, self._max_stale_s, partial(self._turn, server))
        member.index, member.name = next(self._indices), self._generator_name(server.url, alone)
        member.announcer = self._announcer_for(member)
        member.thread = threading.Thread(target=self._follow, args=(member,), name="refit-follow", daemon=True)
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
        self.exporter.lag(max(map(self._lag, self.members.values()), default=0))
        if member.answered_at is None or self.wanted.named or self.wanted.every:
            return  # a server that is held at one version, or at every Nth, is no generator to wait for
        control = self._session.context.control
        if not (control and member.unreachable and time.monotonic() - member.answered_at > control.ttl_s):
            member.acknowledge()
        elif member.acknowledged:  # nor is one that has gone, until it answers again
            member.announcer.close()
            member.announcer, member.acknowledged = self._announcer_for(member), None

    def _lag(self, follower: ServerFollower) -> int:
        wanted, reached = self.wanted.entry, follower.reached
        if wanted is None or wanted == follower.served:
            return 0
        return max(1, abs(wanted.number - reached.number)) if reached else 1

    # What routers and Prometheus see.

    def page(self, path: str, query: str = "") -> Page:
        minimum = dict(parse_qsl(query)).get("min_version")
        try:
            number = None if minimum is None else self.wanted.number_of(minimum, time.monotonic())
        except RefitError as error:
            return Page(400 if isinstance(error, ConfigError) else 503, f"{error}\n")

        def unready(member: _Member, ask: bool = True) -> str | None:
            reason = member.unready(ask)
            return reason if reason or minimum is None else self.shortfall(member, minimum, number)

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
            lag.add_metric([url], self._lag(member))
            stale.add_metric([url], member.stale_s)
            errors.add_metric([url], member.errors)
            if member.pause_seconds is not None:
                pause.add_metric([url], member.pause_seconds)
        yield from (ready, lag, stale, pause, errors)


def _is_of_history(entry: Entry, newest: Entry | None) -> bool:
    """False if the history was deleted and begun again since `entry`, so that its numbers now mean other weights."""
    if newest is None or entry.number > newest.number:
        return False
    return not newest.run or entry.number < newest.run.first or entry.run == newest.run


def _probe(problem: str | None, otherwise: str) -> Page:
    return Page(503, f"{problem}\n") if problem else Page(200, f"{otherwise}\n")
