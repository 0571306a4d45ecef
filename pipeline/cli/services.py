"""The commands for our own servers, the control plane and the relay, and what starts one for a trial."""

import fcntl
import json
import os
import resource
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from refit.pipeline.addresses import Address, scheme_of
from refit.pipeline.cli.terminal import say, table
from refit.pipeline.config.build import needs_uri, open_reader, open_store
from refit.pipeline.config.compose import anchor_paths, instantiate
from refit.pipeline.errors import ConfigError, StoreError, log
from refit.stages.announce import GrpcAnnounce
from refit.stages.backends.control import Control, Status
from refit.stages.backends.control.server import Server
from refit.stages.backends.relay.server import Relay

_CONTROL_ADDRESS, _RELAY_ADDRESS = "127.0.0.1:8001", "127.0.0.1:8002"


def serve(config: DictConfig) -> None:
    """Run the control plane until it is interrupted.

        refit serve                                   on 127.0.0.1:8001
        refit serve control.address=0.0.0.0:8001 control.token_file=token cert_file=cert.pem key_file=key.pem

    Trainers and generators reach it with announce=grpc control.address=HOST:PORT. ModelExpress's clients can use it
    too.
    """
    address = Address.parse(config.control.address or _CONTROL_ADDRESS)
    state = Path(config.state or f"refit-control-{address.port}.sqlite").expanduser().absolute()
    allow_many_sockets()
    with Server(
        str(address),
        state=state,
        **_guard(config),
        metrics_address=config.metrics_address,
        max_message_bytes=config.max_message_bytes,
        forget_after_s=config.forget_after_s,
    ) as server:
        metrics = f"\nMetrics at http://{server.metrics_address}/metrics" if server.metrics_address else ""
        _serve_until_stopped(f"Serving on {server.address}, with its state in {state}{metrics}")


def _guard(config: DictConfig) -> dict[str, Any]:
    """The settings that say who may use a server."""
    tokens = {"token": config.control.token, "token_file": config.control.token_file}
    return tokens | {key: config[key] for key in ("cert_file", "key_file", "allow_anonymous")}


def allow_many_sockets() -> None:
    with suppress(ValueError, OSError):  # each generator holds a socket, and the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def _serve_until_stopped(greeting: str) -> None:
    """Print `greeting` once SIGTERM and Ctrl-C are being caught, and return when one comes."""
    stops: list[int] = []
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])):
        signal.signal(number, lambda number, _: stops.append(number))
    print(greeting, flush=True)
    while not stops:
        time.sleep(0.2)


def status(config: DictConfig) -> None:
    """Show each generator's version, lag, last pause and last error.

        refit status uri=s3://bucket/run1 control.address=HOST:PORT [json=true]

    Generators report only with announce=grpc. If they were given run=NAME, give that too. A lag is in versions behind
    the newest; "stale" means that a generator's heartbeats have stopped.
    """
    if config.uri is None and config.control.address is None:
        raise ConfigError("status: give control.address=HOST:PORT, and the uri= or run= that the generators have.")
    report = _status_report(config)
    if config.json:
        print(json.dumps(report, indent=2))
        return
    newest = f"the newest version is {report['newest']}" if report["newest"] else "no version yet"
    say(f"{report['run']}: {newest}")
    if report["held"]:
        say(f"A rollback holds followers at {report['held']}, until `refit rollback uri=URI release=true`.")
    if report["pinned"]:
        say(f"Pinned: {', '.join(report['pinned'])}.")
    if report["generators"]:
        headers = ("generator", "state", "version", "lag", "last pause", "last error")
        print(table(headers, map(_row, report["generators"]), left=6))
    elif config.control.address is None:
        print("Only the control plane knows what generators serve: give control.address=HOST:PORT.")
    else:
        print("No generator has reported. Each needs announce=grpc, and this uri= or run=.")


def _status_report(config: DictConfig) -> dict[str, Any]:
    with ExitStack() as stack:
        reader = None if config.uri is None else stack.enter_context(open_reader(config))
        run = reader.context.run if reader else "default" if config.run is None else str(config.run)
        known = Status(None, None, ())
        if config.control.address is not None:
            control: Control = stack.enter_context(instantiate(config.control))
            known = control.status(run)
        newest, number, held, pins = known.newest, known.number, None, list[str]()
        if reader:  # the store is the truth, and an announcement can be lost
            try:
                history = reader.history
                entry, held = history.heads()
                newest, number = (entry.version, entry.number) if entry else (newest, number)
                pins = list(dict.fromkeys(pin.entry.version for pin in history.marks.pins()))
            except StoreError as error:
                if config.control.address is None:
                    raise
                log.warning("The newest version is as last announced. %s", error)
    generators = [
        asdict(each) | {"lag": None if each.number is None or number is None else max(0, number - each.number)}
        for each in known.generators
    ]
    marks = {"held": held and held.version, "pinned": pins}
    return {"run": run, "newest": newest, "number": number, **marks, "generators": generators}


def _row(generator: dict[str, Any]) -> list[object]:
    pause, error = generator["pause_seconds"], generator["last_error"]
    cells = [generator[key] for key in ("name", "state", "version", "lag")]
    cells += [
        None if pause is None else f"{pause * 1000:.1f} ms",
        error and (error if generator["error"] else f"(past) {error}"),
    ]
    return ["-" if cell is None else cell for cell in cells]


def relay(config: DictConfig) -> None:
    """Serve one history to a cluster or region, fetching each byte from the store once.

        refit relay uri=s3://bucket/run1                        on 127.0.0.1:8002
        refit relay uri=s3://bucket/run1 relay.address=0.0.0.0:8002 control.token_file=token cache_dir=/scratch/refit

    Generators keep their uri, and add relay.address=HOST:PORT. They read the store itself while the relay is down.
    """
    allow_many_sockets()
    with ExitStack() as stack:
        folder = config.cache_dir or stack.enter_context(_temporary_cache())
        store = instantiate(config.relay, _partial_=True)(
            open_store(config), cache_dir=folder, address=config.upstream, setting="upstream"
        )
        stack.enter_context(closing(store))
        address = config.relay.address or _RELAY_ADDRESS
        server = stack.enter_context(Relay(store, address, config.interval_s, config.timeout_s, **_guard(config)))
        _serve_until_stopped(f"Relaying {store.uri} on {server.address}, with its cache in {folder}")


@contextmanager
def _temporary_cache() -> Iterator[str]:
    """A relay locks its folder while it lives. So one that is not locked was left by a killed relay."""
    for left in Path(tempfile.gettempdir()).glob("refit-relay-*"):
        with suppress(OSError):
            if any(left.glob("refit-cache-*")):  # made after the lock, so a relay that is just starting is left alone
                with _locked(left):
                    shutil.rmtree(left)
    with tempfile.TemporaryDirectory(prefix="refit-relay-") as folder, _locked(folder):
        yield folder


@contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def provide_for_trial(config: DictConfig, stack: ExitStack) -> None:
    """Give `config` a temporary history and a control plane, if it needs one and names none. Both end with `stack`."""
    uses_store = needs_uri(config)
    if config.uri is None and uses_store:
        config.uri = stack.enter_context(tempfile.TemporaryDirectory(prefix="refit-trial-"))
    store_has_log = uses_store and scheme_of(config.uri) != "mooncake"
    if config.control.address is None and (not store_has_log or isinstance(instantiate(config.announce), GrpcAnnounce)):
        config.control.address = stack.enter_context(Server()).address
        os.environ.setdefault("UCX_NET_DEVICES", "lo")  # all ranks are here, and NIXL has no authentication
    anchor_paths(config)
