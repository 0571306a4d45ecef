"""Serve one history to a cluster or region, fetching each byte from the store once.

    refit relay uri=s3://bucket/run1                        on 127.0.0.1:8002
    refit relay uri=s3://bucket/run1 relay.address=0.0.0.0:8002 control.token_file=token cache_dir=/scratch/refit

Generators keep their uri, and add relay.address=HOST:PORT. They read the store itself while the relay is down.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from omegaconf import DictConfig

from refit.pipeline.cli.serve import allow_many_sockets, serve_until_stopped
from refit.pipeline.config.build import open_store
from refit.pipeline.config.compose import instantiate
from refit.stages.backends.relay.server import Relay

DEFAULT_ADDRESS = "127.0.0.1:8002"


def run(config: DictConfig) -> None:
    allow_many_sockets()
    with ExitStack() as stack:
        folder = config.cache_dir or stack.enter_context(_temporary_cache())
        store = instantiate(config.relay, _partial_=True)(
            open_store(config), cache_dir=folder, address=config.upstream, setting="upstream"
        )
        stack.enter_context(closing(store))
        relay = Relay(
            store,
            config.relay.address or DEFAULT_ADDRESS,
            config.interval_s,
            config.timeout_s,
            token=config.control.token,
            token_file=config.control.token_file,
            cert_file=config.cert_file,
            key_file=config.key_file,
            allow_anonymous=config.allow_anonymous,
        )
        stack.enter_context(relay)
        serve_until_stopped(f"Relaying {store.uri} on {relay.address}, with its cache in {folder}")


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
