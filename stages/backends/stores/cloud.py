"""A store in Google Cloud Storage or Azure Blob Storage, through obstore."""

import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np

from refit.pipeline.errors import (
    ConfigError,
    ConflictError,
    IntegrityError,
    MissingError,
    StoreError,
    one_of,
    seconds,
    whole_number,
)
from refit.pipeline.store import Buffer, Joined, Listed, check_key
from refit.stages.backends.stores.buckets import ATTEMPTS, CreateOnlyCheck, check_endpoint, split_uri

T = TypeVar("T")

_CREDENTIALS = {
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run where Google provides them",
    "az": "Set AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY unless Azure provides an identity",
}
# obstore tells these apart only in its messages.
_NO_BUCKET = re.compile(r"<Code>(NoSuchBucket|ContainerNotFound)</Code>")
_THROTTLED = re.compile(r"status code: (429|503)")
_BAD_RANGE = re.compile(r"status code: 416|range", re.IGNORECASE)
_QUERY = re.compile(r"\?\S+")  # of a URL in such a message, where it may hold a signature
_DELETES = 16  # in flight


class CloudStore:
    """Objects under `gs://bucket/prefix` or `az://container/prefix`, with credentials from the cloud's usual places.

    Each object is created by one conditional request, since obstore's uploads in parts cannot be conditional.
    `attempts` is as for `S3Store`.
    """

    can_commit = True

    def __init__(
        self, uri: str, endpoint_url: str | None = None, attempts: int | None = None, timeout_s: float = 300.0
    ) -> None:
        self.uri = uri.rstrip("/")
        self._scheme = one_of("The scheme of uri", uri.partition("://")[0].lower(), _CREDENTIALS)
        self._bucket, self._prefix = split_uri(uri, self._scheme, _CREDENTIALS[self._scheme])
        check_endpoint(endpoint_url, _CREDENTIALS[self._scheme])
        self._endpoint_url, self._timeout_s = endpoint_url, seconds("timeout_s", timeout_s)
        self._attempts = None if attempts is None else whole_number("store.attempts", attempts)
        if find_spec("obstore") is None:
            raise ConfigError(f"{self._scheme}:// needs obstore: pip install 'rl-refit[cloud]'.")
        self._check, self._client, self._lock = CreateOnlyCheck(self.uri), None, threading.Lock()

    def __repr__(self) -> str:
        return f"CloudStore({self.uri!r})"

    def put(self, key: str, parts: Sequence[Buffer]) -> None:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        data = Joined(parts)
        body = b"".join(data.views)

        def create(client: Any, path: str) -> bool:
            try:
                client.put(path, body, mode="create", use_multipart=False)
            except (AlreadyExistsError, PreconditionError):
                return False
            return True

        if self._call("write", key, create):
            self._check.after_creating(key, lambda: self._call("write", key, create))
        elif not data.equals(self, key):  # equal bytes may be those of a try whose answer was lost
            raise ConflictError(f"{self.uri}/{key} already exists with other bytes; it was left as is.")

    def get(self, key: str, limit: int) -> bytes:
        def read(client: Any, path: str) -> bytes:
            answer = client.get(path)
            if (size := answer.meta["size"]) > limit:
                raise IntegrityError(f"{self.uri}/{key} has {size} bytes; at most {limit} were expected.")
            return bytes(answer.bytes())

        return self._call("read", key, read)

    def read_into(self, key: str, offset: int, out: np.ndarray) -> None:
        end, data = offset + out.size, b""
        try:
            if out.size and offset >= 0:
                data = self._call("read", key, lambda client, path: client.get_range(path, start=offset, end=end))
        except StoreError as error:
            if isinstance(error, MissingError) or not _BAD_RANGE.search(str(error)):
                raise
        if out.size and len(data) == out.size:
            out[:] = np.frombuffer(data, np.uint8)
        elif (size := self.size(key)) < end or offset < 0:
            raise IntegrityError(f"{self.uri}/{key} is cut off: it has {size} bytes, and {end} were expected.")
        elif out.size:
            raise StoreError(f"Cannot read {self.uri}/{key}: the server did not give the range that was asked for.")

    def size(self, key: str) -> int:
        try:
            return self._call("read", key, lambda client, path: client.head(path)["size"])
        except MissingError:  # an answer to HEAD has no body, so it cannot tell a missing key from a missing bucket
            return self._call("read", key, lambda client, path: client.get(path).meta["size"])

    def list(self, prefix: str) -> Iterator[Listed]:
        folder = self._prefix + (check_key(prefix.removesuffix("/")) if prefix else "")
        pages = self._connect().list(folder.rstrip("/") or None, chunk_size=1000)
        while page := self._explaining("list", prefix, lambda: next(pages, None)):
            for item in page:
                if item["path"].startswith(self._prefix + prefix):  # not the marker that a console makes for a folder
                    yield Listed(item["path"][len(self._prefix) :], item["size"], item["last_modified"].timestamp())

    def delete(self, keys: Iterable[str]) -> None:
        def remove(key: str) -> None:
            with suppress(MissingError):
                self._call("delete", key, lambda client, path: client.delete(path))

        checked = [check_key(key) for key in keys]
        with ThreadPoolExecutor(_DELETES, "refit-cloud") as pool:
            for _ in pool.map(remove, checked):
                pass

    def sweep(self, older_than_s: float, dry_run: bool = False) -> int:
        return 0  # a put is one request, and leaves nothing behind

    def close(self) -> None:
        self._client = None

    def _call(self, verb: str, key: str, request: Callable[[Any, str], T]) -> T:
        """obstore repeats a request a few times. One that is still being throttled is begun again here."""
        path, deadline = self._prefix + check_key(key), time.monotonic() + self._timeout_s
        while True:
            try:
                return self._explaining(verb, key, lambda: request(self._connect(), path))
            except StoreError as error:
                if self._attempts or not _THROTTLED.search(str(error)) or time.monotonic() + 1 >= deadline:
                    raise
            time.sleep(1)

    def _explaining(self, verb: str, key: str, request: Callable[[], T]) -> T:
        from obstore.exceptions import BaseError, NotFoundError, PermissionDeniedError, UnauthenticatedError

        try:
            return request()
        except (BaseError, OSError) as error:
            where, text = f"{self.uri}/{key}", _QUERY.sub("", str(error).partition("\n\nDebug source")[0])
            if _NO_BUCKET.search(text):
                cause = "the bucket does not exist. Create it, or check uri and store.endpoint_url."
            elif isinstance(error, NotFoundError | FileNotFoundError):
                raise MissingError(f"{where} does not exist.") from None
            elif isinstance(error, PermissionDeniedError | UnauthenticatedError):
                cause = f"the credentials were refused. {_CREDENTIALS[self._scheme]}."
            else:
                cause = " ".join(text.split())[:1000]
            raise StoreError(f"Cannot {verb} {where}: {cause}") from None

    def _connect(self) -> Any:
        with self._lock:
            self._client = client = self._client or self._build()
            return client

    def _build(self) -> Any:
        from obstore.exceptions import BaseError
        from obstore.store import AzureStore, GCSStore

        timeout, endpoint = timedelta(seconds=self._timeout_s), self._endpoint_url
        kind, endpoint_key = (GCSStore, "base_url") if self._scheme == "gs" else (AzureStore, "endpoint")
        settings: dict[str, Any] = {
            "config": {endpoint_key: endpoint.rstrip("/")} if endpoint else {},
            "client_options": {
                "timeout": timeout,
                "connect_timeout": min(timeout, timedelta(seconds=10)),
                "allow_http": bool(endpoint and endpoint.startswith("http://")),
            },
            "retry_config": {
                "max_retries": (self._attempts or ATTEMPTS) - 1,
                "retry_timeout": timeout,
                "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=5), "base": 2},
            },
        }
        try:
            return kind(self._bucket, **settings)
        except (BaseError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"{self.uri} cannot be opened ({cause}). {_CREDENTIALS[self._scheme]}.") from None
