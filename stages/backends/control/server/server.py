"""The control plane's life: its state, its services and its metrics."""

import asyncio
from contextlib import ExitStack
from functools import partial
from typing import Self

from refit.pipeline.addresses import Address
from refit.pipeline.errors import ConfigError
from refit.pipeline.runtime.prometheus import PageServer
from refit.stages.backends.control.server.database import Database
from refit.stages.backends.control.server.dispatch import Dispatch
from refit.stages.backends.control.server.listener import Listener, authorized, event_loop
from refit.stages.backends.control.server.metrics import guarded_page
from refit.stages.backends.control.settings import CONTROL, MODELEXPRESS, File, period


class Server:
    """Serves from construction until `close`. With no `state` file, its state lasts as long as it does."""

    def __init__(
        self,
        address: str = "127.0.0.1:0",
        *,
        state: File | None = None,
        token: str | None = None,
        token_file: File | None = None,
        cert_file: File | None = None,
        key_file: File | None = None,
        allow_anonymous: bool = False,
        metrics_address: str | None = None,
        max_message_bytes: int = 64 << 20,
        forget_after_s: float = 600.0,
    ) -> None:
        risk = "change what generators load"
        listener = Listener(address, "control.address", risk, token, token_file, cert_file, key_file, allow_anonymous)
        scrape = None if metrics_address is None else Address.parse(metrics_address, "metrics_address")
        if scrape:
            listener.check_exposure(scrape)
        if not isinstance(max_message_bytes, int) or not 1024 <= max_message_bytes <= 512 << 20:
            raise ConfigError(f"max_message_bytes is {max_message_bytes!r}; expected 1024 to {512 << 20}.")
        forget_after_s = period(forget_after_s, "forget_after_s")
        with ExitStack() as stack:
            database = Database(state)
            stack.callback(database.close)
            dispatch = Dispatch(database, event_loop(), forget_after_s)
            stack.callback(dispatch.close)
            services = (CONTROL, MODELEXPRESS)
            self.address = listener.start(dispatch.handlers(), services, dispatch.metrics, max_message_bytes)
            stack.callback(listener.close)
            stack.callback(asyncio.run_coroutine_threadsafe(dispatch.keep_tidy(), event_loop()).cancel)
            self.metrics_address = None
            if scrape:
                page = guarded_page(dispatch.metrics, partial(authorized, listener.authorization))
                endpoint = PageServer("metrics_address", scrape, page, listener.tls)
                stack.callback(endpoint.close)
                self.metrics_address = endpoint.address
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
