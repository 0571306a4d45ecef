"""Keep running vLLM or SGLang servers on the newest version.

    refit follow uri=s3://bucket/run1 engine=vllm engine.url=http://127.0.0.1:8000
    refit follow uri=/data/run1 engine=sglang engine.api_key=KEY engine.url=gpu1:30000,gpu2:30000 ready_address=8099
    refit follow uri=/data/lora1 adapter=policy adapter_dir=/shared/adapters

A server's own ranks read the store, so it needs rl-refit installed, and the same paths and credentials.
"""

import logging
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from omegaconf import DictConfig

from refit.pipeline.cli.servers import rank_overrides, servers_in
from refit.pipeline.config.build import build_graph, open_session
from refit.pipeline.errors import ConfigError, seconds, whole_number
from refit.pipeline.graph.runner import Session
from refit.pipeline.history.format import Entry
from refit.pipeline.history.history import Heads
from refit.pipeline.history.keys import version_name
from refit.pipeline.runtime.group import ALONE
from refit.pipeline.runtime.prometheus import Exporter
from refit.pipeline.runtime.report import InstallReport
from refit.stages.engines.servers.adapter import AdapterUpdater
from refit.stages.engines.servers.following import Page, ServerFollower, probe, serving_pages
from refit.stages.engines.servers.updater import Installed, ServerUpdater

log = logging.getLogger("refit")


def run(config: DictConfig) -> None:
    log.setLevel(logging.INFO)
    servers, turn = servers_in(config), threading.Semaphore(whole_number("max_paused", config.max_paused))
    max_stale_s = config.max_stale_s if config.max_stale_s in (None, 0) else seconds("max_stale_s", config.max_stale_s)
    if (config.adapter is None) != (config.adapter_dir is None):
        raise ConfigError("follow: give both adapter=NAME and adapter_dir=DIR, a folder that the servers can read.")
    with ExitStack() as stack:
        session = open_session(config, "subscriber", build_graph(config), ALONE, shares_reads=True)
        stack.callback(session.close)
        wanted = _Wanted(session, config.version)
        overrides, followers = rank_overrides(config, wanted.uri), []
        for server in servers:
            updater = (
                ServerUpdater(server, overrides, turn)
                if config.adapter is None
                else AdapterUpdater(server, overrides, turn, name=str(config.adapter), folder=config.adapter_dir)
            )
            stack.callback(updater.close)
            followers.append(ServerFollower(updater, wanted, max_stale_s))
        exporter = Exporter(config.metrics_address)
        stack.callback(exporter.close)
        fleet = _Fleet(followers, wanted, exporter)
        if config.ready_address is not None:
            root = stack.enter_context(serving_pages(config.ready_address, fleet.pages()))
            print(f"The readiness probe is {root}/ready", flush=True)
        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, fleet.stop))
        urls, waiting = ", ".join(server.url for server in servers), "" if wanted() else ", once that is published"
        print(f"Keeping {urls} on {wanted.named or 'the newest version'} of {wanted.uri}{waiting}", flush=True)
        fleet.run()


class _Wanted:
    """The entry that the servers should serve: the one that the user named, or else a rollback's, or the newest."""

    def __init__(self, session: Session, version: str | None) -> None:
        self.uri = session.context.store.uri
        self.named = None if version is None else version_name(version, self.uri)
        self._history, self._announcer = session.stages["transfer"].history(session.history), session.announcer
        self._heads = Heads(None, None)
        self._found: Entry | None = None
        self._lock = threading.Lock()

    def __call__(self) -> Entry | None:
        with self._lock:
            if self._history.poll_heads() != self._heads:
                heads = self._history.heads()  # polling may see a new version before the rollback that preceded it
                self._found = self._find(self.named, heads.newest) if self.named else heads.current
                self._heads = heads
            return self._found

    def wait(self, timeout_s: float) -> None:
        self._announcer.wait(self._heads.newest.number if self._heads.newest else -1, timeout_s)

    def _find(self, version: str, newest: Entry | None) -> Entry | None:
        found = self._history.find(version, newest)
        if not found and (oldest := self._history.outlived_by(version)):
            raise ConfigError(f"{version} is no longer in {self.uri}: the oldest kept is {oldest.version}.")
        return found


class _Fleet:
    """A thread for each server. One that has to give up leaves the others going, and fails the liveness probe."""

    def __init__(self, followers: Sequence[ServerFollower], wanted: _Wanted, exporter: Exporter) -> None:
        self._followers, self._wanted, self._exporter = followers, wanted, exporter
        self._failures: list[Exception] = []

    def run(self) -> None:
        threads = [threading.Thread(target=self._follow, args=(each,), daemon=True) for each in self._followers]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()  # until the user stops them
        if self._failures:
            raise self._failures[0]

    def stop(self, *_: object) -> None:
        """An install under way is finished and its server resumed, unless the user insists."""
        if self._followers[0].stop.is_set():
            raise KeyboardInterrupt
        for follower in self._followers:
            follower.stop.set()

    def pages(self) -> dict[str, Page]:
        pages = {
            "/ready": probe(self._unready, "ready"),
            "/live": probe(lambda: str(self._failures[0]) if self._failures else None, "live"),
        }
        return pages | {f"/ready/{at}": probe(each.unready, "ready") for at, each in enumerate(self._followers)}

    def _unready(self) -> str | None:
        reasons = ((each, each.unready()) for each in self._followers)
        return "\n".join(self._about(each, reason) for each, reason in reasons if reason) or None

    def _follow(self, follower: ServerFollower) -> None:
        try:
            follower.run(partial(self._installed, follower), self._wait, self._failed)
        except Exception as error:
            self._failures.append(error)
            follower.give_up(error)
            if len(self._failures) < len(self._followers):
                log.error("No longer following %s: %s", follower.url, error)

    def _wait(self, timeout_s: float) -> None:
        self._show_lag()
        self._wanted.wait(timeout_s)

    def _failed(self) -> None:
        self._exporter.failed("install")
        self._show_lag()

    def _show_lag(self) -> None:
        self._exporter.lag(max(follower.lag for follower in self._followers))

    def _installed(self, follower: ServerFollower, report: Installed) -> None:
        fields = ("version", "total_bytes", "changed_bytes", "wire_bytes", "seconds", "pause_seconds")
        self._exporter.report(InstallReport(**{name: getattr(report, name) for name in fields}, wire_seconds=0))
        if not sys.stdout.isatty():  # a terminal shows the log's line
            print(self._about(follower, str(report)), flush=True)

    def _about(self, follower: ServerFollower, text: str) -> str:
        return text if len(self._followers) == 1 else f"{follower.url} {text}"
