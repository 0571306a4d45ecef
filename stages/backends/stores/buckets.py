"""What the stores in buckets share: their settings, their retries, ranged reads, and writes that never overwrite."""

import math
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from refit.pipeline.addresses import http_url
from refit.pipeline.errors import (
    ConfigError,
    ConflictError,
    IntegrityError,
    MissingError,
    StoreError,
    hide_in_urls,
    seconds,
    whole_number,
)
from refit.pipeline.history.keys import ROOT
from refit.pipeline.runtime.threads import ThreadPools, backoff_s
from refit.pipeline.store import Buffer, Joined, Store, check_key

T = TypeVar("T")

ATTEMPTS = 8  # of a request that fails for another reason than throttling, unless store.attempts says otherwise


class KeyTaken(Exception):
    """The server has refused a write, because an object may be there already."""


class BucketStore(Store, ABC):
    """Objects under `scheme://bucket/prefix`. `credentials` is a sentence on where those belong.

    A request is tried up to `attempts` times, and not again once `timeout_s` has passed. By default that is 8 times,
    but a request that is being throttled is tried until then.
    """

    can_commit = True
    _failures: tuple[type[Exception], ...]  # what the client library raises
    _threads: ThreadPools  # with no deadline, since each request has one
    _part_bytes = math.inf  # the largest object that one request creates
    _overwrite_advice = ""

    def __init__(
        self, uri: str, scheme: str, credentials: str, endpoint_url: str | None, attempts: int | None, timeout_s: float
    ) -> None:
        self.uri = uri.rstrip("/")
        self._bucket, self._prefix = _split_uri(uri, scheme, credentials)
        if endpoint_url is not None:
            http_url(endpoint_url, "store.endpoint_url", credentials)
        self._endpoint_url, self._timeout_s = endpoint_url, seconds("timeout_s", timeout_s)
        self._attempts = None if attempts is None else whole_number("store.attempts", attempts)
        self._refuses_overwrites = False  # until the server has been seen to

    def put(self, key: str, parts: Sequence[Buffer]) -> None:
        data = Joined(parts)
        for _ in range(3):
            with suppress(MissingError):  # an upload that lost a race to one that then failed must be begun again
                if self._create(key, data):
                    self._check_conditional_writes(key, data)
                # The refusal may answer the retry of a request of ours that took effect, so the bytes decide.
                elif not data.equals(self, key):
                    raise ConflictError(f"{self.uri}/{key} already exists with other bytes; it was left as is.")
                return
        raise StoreError(f"Cannot write {self.uri}/{key}: it is refused, yet does not exist.")

    def read_into(self, key: str, offset: int, out: np.ndarray) -> None:
        if offset >= 0 and out.size:
            with suppress(IntegrityError):
                return self._read(key, offset, out)
        if (size := self.size(key)) < (end := offset + out.size) or offset < 0:
            raise IntegrityError(f"{self.uri}/{key} is cut off: it has {size} bytes, and {end} were expected.")
        if out.size:
            raise StoreError(f"Cannot read {self.uri}/{key}: the server did not give the range that was asked for.")

    def delete(self, keys: Iterable[str]) -> None:
        def remove(key: str) -> None:
            with suppress(MissingError):
                self._delete(key)

        # One request a key: servers disagree on the checksum that a batch needs.
        self._threads.map(remove, [check_key(key) for key in keys])

    def _create(self, key: str, data: Joined) -> bool:
        with suppress(KeyTaken):
            self._write(key, data)
            return True
        return False

    def _check_conditional_writes(self, key: str, data: Joined) -> None:
        """Some servers accept a conditional write and ignore the condition, so that two publishers could both commit.

        The first object of a history that a store creates is therefore sent twice. That is before any entry of the log,
        leaves nothing behind, and needs no further permission.
        """
        if self._refuses_overwrites or not key.startswith(ROOT) or data.size > self._part_bytes:
            return
        if self._create(key, data):
            raise ConfigError(
                f"The server of {self.uri} ignores conditional writes: it let {key} be created twice. A second "
                f"publisher could overwrite a version there, so nothing is published.{self._overwrite_advice}"
            )
        self._refuses_overwrites = True

    def _retrying(self, verb: str, key: str, request: Callable[[], T]) -> T:
        deadline, attempt = time.monotonic() + self._timeout_s, 0
        while True:
            attempt += 1
            try:
                return request()
            except self._failures as error:
                pause_s = backoff_s(attempt, 0.05, 5) * random.uniform(0.5, 1)
                if attempt >= self._attempts_for(error, verb) or time.monotonic() + pause_s >= deadline:
                    failure = self._explain(error, verb, f"{self.uri}/{key}", attempt)
                    raise failure from None  # the library's own message may show a signature
            time.sleep(pause_s)

    @abstractmethod
    def _write(self, key: str, data: Joined) -> None:
        """Write the object if its key is free; else raise `KeyTaken`."""

    @abstractmethod
    def _read(self, key: str, offset: int, out: np.ndarray) -> None:
        """Fill `out`, which is not empty. `IntegrityError` if the server does not give just that range."""

    @abstractmethod
    def _delete(self, key: str) -> None: ...

    @abstractmethod
    def _attempts_for(self, error: Exception, verb: str) -> float:
        """How many tries a request that fails in this way is worth."""

    @abstractmethod
    def _explain(self, error: Exception, verb: str, where: str, attempts: int) -> Exception: ...


def _split_uri(uri: str, scheme: str, credentials: str) -> tuple[str, str]:
    """The bucket, and the prefix with its final slash, so that runs/a never matches runs/ab."""
    found, _, rest = uri.partition("://")
    bucket, _, prefix = rest.partition("/")
    if hide_in_urls(uri) != uri:
        raise ConfigError(f"A uri that starts with {scheme}:// must not hold credentials. {credentials}.")
    if found.lower() != scheme or not re.fullmatch(r"[A-Za-z0-9][\w.-]{1,254}", bucket, re.ASCII):
        raise ConfigError(
            f"{uri!r} is not of the form {scheme}://BUCKET/PREFIX. A server's address goes in store.endpoint_url."
        )
    prefix = prefix.rstrip("/")
    try:
        return bucket, check_key(prefix) + "/" if prefix else ""
    except IntegrityError:
        raise ConfigError(f"The prefix of {uri!r} has an empty, '.' or '..' part, or an odd character.") from None
