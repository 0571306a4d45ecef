"""A store in Google Cloud Storage or Azure Blob Storage, through obstore."""

import json
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from refit.pipeline.errors import ConfigError, IntegrityError, MissingError, StoreError, one_of, optional_module
from refit.pipeline.runtime.threads import ThreadPools
from refit.pipeline.store import Joined, Listed, check_key
from refit.stages.backends.stores.buckets import ATTEMPTS, BucketStore, KeyTaken

obstore = optional_module("obstore", "A gs:// or az:// uri", "cloud")
T = TypeVar("T")

_KINDS = {"gs": (obstore.store.GCSStore, "base_url"), "az": (obstore.store.AzureStore, "endpoint")}
_CREDENTIALS = {
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run where Google provides them",
    "az": "Set AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY unless Azure provides an identity",
}
_TAKEN = (obstore.exceptions.AlreadyExistsError, obstore.exceptions.PreconditionError)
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


class CloudStore(BucketStore):
    """Objects under `gs://bucket/prefix` or `az://container/prefix`, with credentials from the cloud's usual places.

    Each object is created by one conditional request, since obstore's uploads in parts cannot be conditional.
    """

    _failures = (obstore.exceptions.BaseError, OSError)

    def __init__(
        self, uri: str, endpoint_url: str | None = None, attempts: int | None = None, timeout_s: float = 300.0
    ) -> None:
        self._scheme = one_of("The scheme of uri", uri.partition("://")[0].lower(), _CREDENTIALS)
        super().__init__(uri, self._scheme, _CREDENTIALS[self._scheme], endpoint_url, attempts, timeout_s)
        self._threads, self._large_write = ThreadPools(_DELETES, math.inf), threading.Lock()
        self._clients = cache(self._build)  # by how long each bears silence

    def get(self, key: str, limit: int) -> bytes:
        def read(client: Any, path: str) -> bytes:
            answer = client.get(path)
            if (size := answer.meta["size"]) > limit:
                raise IntegrityError(f"{self.uri}/{key} has {size} bytes; at most {limit} were expected.")
            return bytes(answer.bytes())

        return self._call("read", key, read)

    def size(self, key: str) -> int:
        try:
            return self._call("read", key, lambda client, path: client.head(path)["size"])
        except MissingError:  # an answer to HEAD has no body, so it cannot tell a missing key from a missing bucket
            return self._call("read", key, lambda client, path: client.get(path).meta["size"])

    def list(self, prefix: str) -> Iterator[Listed]:
        folder = self._prefix + (check_key(prefix.removesuffix("/")) if prefix else "")
        pages = self._connect().list(folder.rstrip("/") or None, chunk_size=1000)
        while page := self._retrying("list", prefix, lambda: next(pages, None)):
            for item in page:
                if item["path"].startswith(self._prefix + prefix):  # not the marker that a console makes for a folder
                    yield Listed(item["path"][len(self._prefix) :], item["size"], item["last_modified"].timestamp())

    def close(self) -> None:
        self._threads.close()
        self._clients.cache_clear()

    def _delete(self, key: str) -> None:
        self._call("delete", key, lambda client, path: client.delete(path))

    def _write(self, key: str, data: Joined) -> None:
        def create(client: Any, path: str) -> None:
            client.put(path, b"".join(data.views), mode="create", use_multipart=False)

        with self._large_write if data.size > _LARGE_BYTES else nullcontext():
            self._call("write", key, create, data.size)

    def _read(self, key: str, offset: int, out: np.ndarray) -> None:
        data = self._call("read", key, lambda client, path: client.get_range(path, start=offset, length=out.size))
        if len(data) != out.size:
            raise IntegrityError
        out[:] = np.frombuffer(data, np.uint8)

    def _call(self, verb: str, key: str, request: Callable[[Any, str], T], nbytes: int = 0) -> T:
        path = self._prefix + check_key(key)
        return self._retrying(verb, key, lambda: request(self._connect(nbytes), path))

    def _attempts_for(self, error: Exception, verb: str) -> float:
        """obstore repeats a request a few times, but never a write that broke off. `put` makes that safe, so we do.

        A request that is still being throttled is begun again too, but a listing that has failed cannot go on.
        """
        text = _message(error)
        if verb != "list" and not self._attempts and _THROTTLED.search(text):
            return math.inf
        broken_off = verb == "write" and _BROKEN_OFF.search(text) and "retries" not in text
        return (self._attempts or ATTEMPTS) if broken_off else 1

    def _explain(self, error: Exception, verb: str, where: str, attempts: int) -> Exception:
        cause = _message(error)
        if _NO_BUCKET.search(cause):
            cause = "the bucket does not exist. Create it, or check uri and store.endpoint_url."
        elif isinstance(error, obstore.exceptions.NotFoundError | FileNotFoundError):
            return MissingError(f"{where} does not exist.")
        elif isinstance(error, obstore.exceptions.PermissionDeniedError | obstore.exceptions.UnauthenticatedError):
            cause = f"the credentials were refused. {_CREDENTIALS[self._scheme]}."
        elif verb == "write" and isinstance(error, _TAKEN):
            return KeyTaken()
        return (IntegrityError if _BAD_RANGE.search(cause) else StoreError)(f"Cannot {verb} {where}: {cause[:1000]}")

    def _connect(self, nbytes: int = 0) -> Any:
        """A client for a request that sends `nbytes`."""
        silence_s = min(_SILENCE_S, self._timeout_s / 2) * (1 + nbytes // _BYTES_PER_SILENCE)
        return self._clients(min(silence_s, self._timeout_s))

    def _build(self, silence_s: float) -> Any:
        timeout, endpoint = timedelta(seconds=self._timeout_s), self._endpoint_url
        kind, endpoint_key = _KINDS[self._scheme]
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
        except (obstore.exceptions.BaseError, ValueError, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"{self.uri} cannot be opened ({cause}). {_CREDENTIALS[self._scheme]}.") from None


def _message(error: Exception) -> str:
    return " ".join(_QUERY.sub("", str(error).partition("\n\nDebug source")[0]).split())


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
