"""A store that is read through a host's cache, a relay, or both. Neither is trusted, and neither can fail a read."""

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from refit.pipeline.errors import ConfigError, IntegrityError, MissingError, RefitError, log, seconds
from refit.pipeline.history import keys
from refit.pipeline.store import Listed, SharedReads, Store, check_key
from refit.stages.backends.relay.cache import HostCache

if TYPE_CHECKING:
    from refit.stages.backends.relay.client import RelayClient

T = TypeVar("T")

_RETRY_S = 10.0  # after which a relay that failed is asked again
_BYPASS_S = 30.0  # for which bytes that failed a check send this reader to the store itself


def never_changes(key: str) -> bool:
    """Such a key has a random part, so it keeps its bytes even if the history is deleted and begun again."""
    return keys.attempted(key) is not None


class ReadThroughStore(SharedReads):
    """Wraps `origin`, to which writes go. `connection` has the token and TLS settings of the relay at `address`."""

    def __init__(
        self,
        origin: Store,
        cache_dir: str | None = None,
        cache_bytes: int = 16 << 30,
        address: str | None = None,
        patience_s: float = 4.0,
        timeout_s: float = 300.0,
        **connection: Any,
    ) -> None:
        self.origin, self.uri, self.can_commit = origin, origin.uri, origin.can_commit
        self.size, self.put, self.delete, self.sweep = origin.size, origin.put, origin.delete, origin.sweep
        wait_s = seconds("timeout_s", timeout_s) / 4  # for another's download, which leaves time for one of our own
        patience_s = min(seconds("relay.patience_s", patience_s), wait_s)
        self.cache = None if cache_dir is None else HostCache(cache_dir, cache_bytes, wait_s)
        self._relay: RelayClient | None = None
        if address is not None:
            from refit.stages.backends.relay import client  # so that a cache alone does not load gRPC

            if not origin.can_commit:
                raise ConfigError(f"A relay needs a store that holds its own log, and {origin.uri} does not.")
            self._relay = client.RelayClient(address, origin.uri, patience_s, wait_s, **connection)
        self._stamp = ""
        self._relay_after = self._bypass_until = 0.0

    def get(self, key: str, limit: int) -> bytes:
        def download() -> bytes:
            return self._download(key, lambda source: source.get(key, limit))

        cache = self._cache_of(key)
        return cache.get(f"{self.uri}/{key}", limit, download) if cache else download()

    def read_into(self, key: str, offset: int, out: np.ndarray) -> None:
        def download(start: int, part: np.ndarray) -> None:
            self._download(key, lambda source: source.read_into(key, start, part))

        if offset < 0 or not len(out) or not never_changes(check_key(key)):
            self.origin.read_into(key, offset, out)
        elif cache := self._cache_of(key):
            cache.read_into(f"{self.uri}/{key}", offset, out, download)
        else:
            download(offset, out)

    def list(self, prefix: str) -> Iterator[Listed]:
        return self._download(prefix, lambda source: source.list(prefix))

    def close(self) -> None:
        if self._relay:
            self._relay.close()
        self.origin.close()

    def bypass(self) -> bool:
        now = time.monotonic()
        was_trusted, self._bypass_until = now >= self._bypass_until, now + _BYPASS_S
        if was_trusted:
            log.warning("Data from %s failed a check, so it is read with no cache or relay for a while.", self.uri)
        return True

    def stamp(self, wait_s: float = 0) -> str | None:
        if relay := self._usable_relay():
            try:
                self._stamp = stamp = relay.news(self._stamp, wait_s)
                return stamp
            except RefitError as error:
                self._go_round(error)
        return None

    def _cache_of(self, key: str) -> HostCache | None:
        if self.cache is None or not never_changes(check_key(key)):
            return None
        if time.monotonic() < self._bypass_until:
            self.cache.drop(f"{self.uri}/{key}")  # a relay, or the store, may have given it wrong bytes
            return None
        return self.cache

    def _download(self, key: str, read: Callable[[Any], T]) -> T:
        if not ((key.startswith(keys.ROOT) or never_changes(key)) and (relay := self._usable_relay())):
            return read(self.origin)
        try:
            return read(relay)
        except MissingError:
            if not never_changes(key):  # the usual answer to a look at the log
                raise
        except IntegrityError:  # the store says the same, and in its own words; or it gives a longer listing
            pass
        except RefitError as error:
            self._go_round(error)
        return read(self.origin)

    def _usable_relay(self) -> "RelayClient | None":
        return self._relay if time.monotonic() >= max(self._relay_after, self._bypass_until) else None

    def _go_round(self, error: RefitError) -> None:
        now = time.monotonic()
        # It is set first, so that of the threads which fail together only one warns.
        was_usable, self._relay_after = now >= self._relay_after, now + _RETRY_S
        if was_usable:
            log.warning("Reading %s without its relay for %g s. %s", self.uri, _RETRY_S, error)
