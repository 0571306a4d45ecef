"""A store in Google Cloud Storage or Azure Blob Storage, through obstore."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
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
from refit.pipeline.store import Buffer, Joined, Listed, check_key, size_of
from refit.stages.backends.stores.buckets import ATTEMPTS, CreateOnlyCheck, check_endpoint, split_uri

T = TypeVar("T")

_CREDENTIALS = {
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run where Google provides them",
    "az": "Set AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY unless Azure provides an identity",
}
# obstore tells these apart only in its messages.
_NO_BUCKET = re.compile(r"<Code>(NoSuchBucket|ContainerNotFound)</Code>")
_THROTTLED = re.compile(r"status code: (429|503)")
_BROKEN_OFF = re.compile(r"HTTP error: ")  # as against an answer from the server
_BAD_RANGE = re.compile(r"status code: 416|CONTENT_RANGE|Wanted range starting|Requested .*, got |Range started at")
_QUERY = re.compile(r"\?\S+")  # of a URL in such a message, where it may hold a signature
_DELETES = 16  # in flight
_SILENCE_S = 60  # the longest wait for a server's next byte
_BYTES_PER_SILENCE = 32 << 20  # a server says nothing while it receives, so a write gets one more such wait for each
_LARGE_BYTES = 256 << 20  # larger writes go one at a time, since each is copied in memory and needs the whole link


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
        self._check, self._lock, self._large_write = CreateOnlyCheck(self.uri), threading.Lock(), threading.Lock()
        self._clients: dict[float, Any] = {}  # by how long each bears silence

    def __repr__(self) -> str:
        return f"CloudStore({self.uri!r})"

    def put(self, key: str, parts: Sequence[Buffer]) -> None:
        with self._large_write if size_of(*parts) > _LARGE_BYTES else nullcontext():
            self._put(key, Joined(parts))

    def _put(self, key: str, data: Joined) -> None:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        body = b"".join(data.views)

        def create(client: Any, path: str) -> bool:
            try:
                client.put(path, body, mode="create", use_multipart=False)
            except (AlreadyExistsError, PreconditionError):
                return False
            return True

        if self._call("write", key, create, len(body)):
            self._check.after_creating(key, lambda: self._call("write", key, create, len(body)))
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
        self._clients = {}

    def _call(self, verb: str, key: str, request: Callable[[Any, str], T], nbytes: int = 0) -> T:
        """obstore repeats a request a few times, but never a write that broke off. `put` makes that safe, so we do.

        A request that is still being throttled is begun again too.
        """
        path, deadline, attempt = self._prefix + check_key(key), time.monotonic() + self._timeout_s, 0
        while True:
            attempt += 1
            try:
                return self._explaining(verb, key, lambda: request(self._connect(nbytes), path))
            except StoreError as error:
                throttled = not self._attempts and _THROTTLED.search(str(error))
                broken_off = verb == "write" and _BROKEN_OFF.search(str(error)) and "retries" not in str(error)
                pause_s = 1 if throttled else 0.05 * 2 ** min(attempt, 6)
                may_pass = throttled or (broken_off and attempt < (self._attempts or ATTEMPTS))
                if not may_pass or time.monotonic() + pause_s >= deadline:
                    raise
            time.sleep(pause_s)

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

    def _connect(self, nbytes: int = 0) -> Any:
        """A client for a request that sends `nbytes`."""
        silence_s = min(min(_SILENCE_S, self._timeout_s / 2) * (1 + nbytes // _BYTES_PER_SILENCE), self._timeout_s)
        with self._lock:
            if silence_s not in self._clients:
                self._clients[silence_s] = self._build(silence_s)
            return self._clients[silence_s]

    def _build(self, silence_s: float = _SILENCE_S) -> Any:
        from obstore.exceptions import BaseError
        from obstore.store import AzureStore, GCSStore

        timeout, endpoint = timedelta(seconds=self._timeout_s), self._endpoint_url
        kind, endpoint_key = (GCSStore, "base_url") if self._scheme == "gs" else (AzureStore, "endpoint")
        settings: dict[str, Any] = {
            "config": {endpoint_key: endpoint.rstrip("/")} if endpoint else {},
            "client_options": {
                "timeout": timeout,
                "read_timeout": timedelta(seconds=silence_s),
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
            if self._scheme == "gs" and _needs_google_auth():
                settings["credential_provider"] = _google_token
            return kind(self._bucket, **settings)
        except (BaseError, ValueError, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"{self.uri} cannot be opened ({cause}). {_CREDENTIALS[self._scheme]}.") from None


def _needs_google_auth() -> bool:
    """Whether the default credentials are of a kind that obstore cannot read, such as workload identity federation."""
    usual = Path("~/.config/gcloud/application_default_credentials.json").expanduser()
    path = Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", usual))
    return path.is_file() and json.loads(path.read_bytes()).get("type") not in ("service_account", "authorized_user")


def _google_token() -> Any:
    """obstore calls this again shortly before the token expires."""
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from obstore.auth.google import GoogleCredentialProvider

    scopes = ["https://www.googleapis.com/auth/cloud-platform"]
    return GoogleCredentialProvider(with_scopes_if_required(google.auth.default()[0], scopes))()
