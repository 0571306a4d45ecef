"""Keep running vLLM or SGLang servers on the newest version.

    refit follow uri=s3://bucket/run1 engine=vllm engine.url=http://127.0.0.1:8000
    refit follow uri=/data/run1 engine=sglang engine.api_key=KEY engine.url=gpu1:30000,gpu2:30000 ready_address=8099
    refit follow uri=/data/run1 engine.url=dns://rollout:8000
    refit follow uri=/data/lora1 adapter=policy adapter_dir=/shared/adapters

A server's own ranks read the store, so it needs rl-refit installed, and the same paths and credentials.
"""

import logging
import signal
import sys
from contextlib import ExitStack, closing

from omegaconf import DictConfig

from refit.pipeline.cli.servers import ServerList, rank_overrides
from refit.pipeline.errors import ConfigError
from refit.stages.engines.servers.fleet import ServerFleet
from refit.stages.engines.servers.updater import Installed

log = logging.getLogger("refit")

LIST_S = 2.0  # between readings of a DNS name or a file of servers


def run(config: DictConfig) -> None:
    log.setLevel(logging.INFO)
    servers = ServerList(config)
    urls = servers.urls()

    def installed(url: str, report: Installed) -> None:
        if not sys.stdout.isatty():  # a terminal shows the log's line
            print(f"{url} {report}" if servers.changes or len(urls) > 1 else report, flush=True)

    def stop(*_: object) -> None:
        """An install under way is finished and its server resumed, unless the user insists."""
        if fleet.stopping.is_set():
            raise KeyboardInterrupt
        fleet.stop()

    with ExitStack() as signals, closing(ServerFleet(config, servers.changes)) as fleet:
        overrides, wanted, fleet.on_install = rank_overrides(config, fleet.uri), fleet.wanted, installed
        if fleet.pages_url:
            print(f"The readiness probe is {fleet.pages_url}/ready", flush=True)
        for number in (signal.SIGTERM, signal.SIGINT):
            signals.callback(signal.signal, number, signal.signal(number, stop))
        which = wanted.named or (f"one version in {wanted.every}" if wanted.every else "the newest version")
        waiting = "" if wanted.entry else ", once that is published"
        print(f"Keeping {', '.join(servers.typed)} on {which} of {fleet.uri}{waiting}", flush=True)
        fleet.keep(urls, servers.server_at, overrides)
        if servers.changes:
            _track(fleet, servers, overrides)
        else:
            while len(fleet.failures) < len(urls) and not fleet.stopping.wait(0.1):
                pass
    if fleet.failures:
        raise fleet.failures[0]


def _track(fleet: ServerFleet, servers: ServerList, overrides: list[str]) -> None:
    """Read the list again and again. While it cannot be read, the servers stay as they were."""
    complaint = None
    while not fleet.stopping.wait(LIST_S):
        try:
            fleet.keep(servers.urls(), servers.server_at, overrides)
            complaint = None
        except ConfigError as error:
            if complaint != (complaint := str(error)):
                log.warning("%s Still following the servers that were listed before.", complaint)
