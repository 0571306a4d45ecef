"""The commands that drive inference servers, how they find those, and what they tell their ranks."""

import json
import logging
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, ListConfig, OmegaConf

from refit.pipeline.addresses import Address
from refit.pipeline.cli.terminal import count, on_signals
from refit.pipeline.config.build import open_reader, open_subscriber
from refit.pipeline.config.compose import compose, instantiate, key_of
from refit.pipeline.errors import ConfigError, WeightsError, log, printable
from refit.pipeline.runtime.group import ALONE
from refit.pipeline.runtime.report import CheckReport
from refit.stages.backends.weights.checkpoints import open_checkpoint
from refit.stages.engines.servers.fleet import ServerFleet, forwarded
from refit.stages.engines.servers.http import Server, root_url
from refit.stages.engines.servers.updater import Installed, ServerUpdater, for_ranks

LIST_S = 2.0  # between readings of a DNS name or a file of servers
_LISTS = ("dns://", "file://")
_READING = (
    *("store", "cache_dir", "relay", "control.address", "run"),
    *("transfer", "install", "encode", "device_bytes", "timeout_s"),
)


def follow(config: DictConfig) -> None:
    """Keep running vLLM or SGLang servers on the newest version.

        refit follow uri=s3://bucket/run1 engine=vllm engine.url=http://127.0.0.1:8000
        refit follow uri=/data/run1 engine=sglang engine.api_key=KEY engine.url=gpu1:30000,gpu2:30000 ready_address=8099
        refit follow uri=/data/run1 engine.url=dns://rollout:8000
        refit follow uri=/data/lora1 adapter=policy adapter_dir=/shared/adapters

    A server's own ranks read the store, so it needs rl-refit installed, and the same paths and credentials.
    """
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
        signals.enter_context(on_signals(stop, signal.SIGTERM, signal.SIGINT))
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


def _track(fleet: ServerFleet, servers: "ServerList", overrides: list[str]) -> None:
    """Read the list again and again. While it cannot be read, the servers stay as they were."""
    complaint = None
    while not fleet.stopping.wait(LIST_S):
        try:
            fleet.keep(servers.urls(), servers.server_at, overrides)
            complaint = None
        except ConfigError as error:
            if complaint != (complaint := str(error)):
                log.warning("%s Still following the servers that were listed before.", complaint)


def check(config: DictConfig) -> None:
    """Compare weights with a published version, bit for bit, and write nothing.

        refit check uri=s3://bucket/run1 checkpoint=out/step-10
        refit check uri=s3://bucket/run1 checkpoint=out/step-10 version=v10 json=true
        refit check uri=s3://bucket/run1 engine=vllm engine.url=http://127.0.0.1:8000

    Only the version's digests are fetched. It names each tensor that differs, with the earlier version that the tensor
    holds if there is one, and then exits 1. It also exits 1 if it could not compare most of the model.
    """
    names_both = config.checkpoint and _typed_a_server()  # a file's server may be there for another command
    if names_both or not (config.checkpoint or names_a_server(config)):
        raise ConfigError(
            "check: give either checkpoint=DIR (or a file, or a hub id), or engine=vllm|sglang engine.url=URL."
        )
    with open_reader(config) as reader:
        entry = reader.find(reader.history.heads().held if config.version is None else config.version)
        version, uri = reader.name(entry), reader.session.context.store.uri
    if config.checkpoint:
        with open_subscriber(open_checkpoint(str(config.checkpoint))[0], config, group=ALONE) as subscriber:
            reports = {"": subscriber.check(version)}
    else:
        overrides = rank_overrides(config, uri)
        reports = {server.url: ServerUpdater(server, overrides).check(version) for server in servers_in(config)}
    for url, report in reports.items():
        if config.json:
            print(json.dumps(asdict(report) | ({"server": url} if url else {})))
        else:
            print("\n".join(printable(f"{url} {line}" if len(reports) > 1 else line) for line in _lines(report)))
    for url, report in reports.items():
        where = f" in {url}" if url else ""
        if report.differing:
            tensors = count(len(report.differing), "tensor")
            raise WeightsError(f"check: the weights{where} are not {version}, in {tensors}.")
        if not report.matches:
            raise WeightsError(f"check: most of the model could not be compared with {version}{where}.")


def _lines(report: CheckReport) -> list[str]:
    holds = {name: f" (it holds {version})" for name, version in report.stale.items()}
    return [
        *(f"differs: {name}{holds.get(name, '')}" for name in report.differing),
        *(f"unchecked: {name}" for name in report.unchecked),
        f"{report.version}: {report.checked - len(report.differing):,} matching, {len(report.differing):,} differing, "
        f"{len(report.unchecked):,} unchecked.",
    ]


def names_a_server(config: DictConfig) -> bool:
    """Whether the user asked for one, in an override or in a file, in a command that also works without."""
    return _typed_a_server() or config.engine.url != compose(["command=check"]).engine.url


def _typed_a_server() -> bool:
    return any(key_of(override).startswith("engine") for override in HydraConfig.get().overrides.task)


class ServerList:
    """The servers in `engine.url`: addresses, `dns://NAME:PORT` and `file://PATH`, as a list or between commas."""

    def __init__(self, config: DictConfig) -> None:
        given = config.engine.url
        typed = [str(each) for each in given] if isinstance(given, ListConfig) else _split(str(given or ""))
        self.typed = [each if each.startswith(_LISTS) else root_url(each) for each in typed or [""]]
        if len(set(self.typed)) < len(self.typed):
            raise ConfigError(f"engine.url names a server twice: {', '.join(self.typed)}.")
        self.changes = any(each.startswith(_LISTS) for each in self.typed)
        self.server_at: Callable[..., Server] = instantiate(config.engine, _partial_=True)
        self.server_at(url="localhost")  # so that a wrong setting shows before any server is listed

    def urls(self) -> list[str]:
        """As they are now."""
        return list(dict.fromkeys(url for each in self.typed for url in _expand(each)))


def servers_in(config: DictConfig) -> list[Server]:
    servers = ServerList(config)
    if not (urls := servers.urls()):
        raise ConfigError(f"engine.url={','.join(servers.typed)} lists no server.")
    return [servers.server_at(url=url) for url in urls]


def _split(text: str) -> list[str]:
    text = text.strip()
    text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return [word.strip("'\"") for word in text.replace(",", " ").split()]


def _expand(typed: str) -> list[str]:
    try:
        if typed.startswith("dns://"):
            return _resolve(typed)
        if typed.startswith("file://"):
            lines = Path(typed.removeprefix("file://")).expanduser().read_text("utf-8-sig").splitlines()
            return [root_url(word) for line in lines for word in _split(line.partition("#")[0])]
    except (OSError, ValueError) as error:
        raise ConfigError(f"engine.url: cannot list the servers of {typed}: {error}.") from None
    return [typed]


def _resolve(typed: str) -> list[str]:
    """A server may have an address of each family, so IPv6 is used only for a name with no IPv4 address."""
    name = Address.parse(typed.removeprefix("dns://"), "engine.url: the NAME:PORT of dns://NAME:PORT")
    try:
        found = socket.getaddrinfo(*name, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):  # as for a headless Service with no pods
            return []
        raise
    hosts = {address[0] for family, *_, address in found if family == socket.AF_INET}
    return sorted(f"http://{Address(str(host), name.port)}" for host in hosts or {address[0] for *_, address in found})


def rank_overrides(config: DictConfig, uri: str) -> list[str]:
    """What the user typed for the running command, less that command's own keys."""
    overrides = forwarded(HydraConfig.get().overrides.task, config, uri)
    if HydraConfig.get().searchpath:  # the ranks lack the user's YAML files, and must not quietly fall back to defaults
        advice = "The server's ranks cannot see your YAML files: give their settings on the command line."
        try:
            theirs = compose(overrides)
        except ConfigError as error:
            raise ConfigError(f"{advice} ({str(error).splitlines()[0]})") from None
        for key in _READING:
            if OmegaConf.select(theirs, key) != OmegaConf.select(config, key):
                raise ConfigError(f"{advice} That concerns `{key}`.")
    return for_ranks(overrides)
