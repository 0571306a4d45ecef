"""Run the control plane until it is interrupted.

    refit serve                                   on 127.0.0.1:8001
    refit serve control.address=0.0.0.0:8001 control.token_file=token cert_file=cert.pem key_file=key.pem

Trainers and generators reach it with announce=grpc control.address=HOST:PORT. ModelExpress's clients can use it too.
"""

import resource
import signal
import time
from contextlib import suppress
from pathlib import Path

from omegaconf import DictConfig

from refit.pipeline.addresses import Address
from refit.stages.backends.control.server import Server

DEFAULT_ADDRESS = "127.0.0.1:8001"


def run(config: DictConfig) -> None:
    address = Address.parse(config.control.address or DEFAULT_ADDRESS)
    state = Path(config.state or f"refit-control-{address.port}.sqlite").expanduser().absolute()
    allow_many_sockets()
    with Server(
        str(address),
        state=state,
        token=config.control.token,
        token_file=config.control.token_file,
        cert_file=config.cert_file,
        key_file=config.key_file,
        allow_anonymous=config.allow_anonymous,
        metrics_address=config.metrics_address,
        max_message_bytes=config.max_message_bytes,
        forget_after_s=config.forget_after_s,
    ) as server:
        metrics = f"\nMetrics at http://{server.metrics_address}/metrics" if server.metrics_address else ""
        serve_until_stopped(f"Serving on {server.address}, with its state in {state}{metrics}")


def allow_many_sockets() -> None:
    with suppress(ValueError, OSError):  # each generator holds a socket, and the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def serve_until_stopped(greeting: str) -> None:
    """Print `greeting` once SIGTERM and Ctrl-C are being caught, and return when one comes."""
    stops: list[int] = []
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])):
        signal.signal(number, lambda number, _: stops.append(number))
    print(greeting, flush=True)
    while not stops:
        time.sleep(0.2)
