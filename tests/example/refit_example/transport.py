"""Upload, transfer and announce over plain HTTP, against `refit_example.server`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from urllib.parse import quote, urlsplit

import numpy as np

import refit


@contextmanager
def call(
    url: str, method: str, key: str, timeout_s: float, body: bytes | None = None, **headers: str
) -> Iterator[HTTPResponse]:
    """One request. Failures become Refit's errors, which tell it whether to go round the object or to try later."""
    connection = HTTPConnection(urlsplit(url).netloc, timeout=timeout_s)
    try:
        connection.request(method, f"/{quote(key)}", body, headers)
        response = connection.getresponse()
        if response.status >= 300:
            kind = {404: refit.MissingError, 416: refit.IntegrityError}.get(response.status, refit.StoreError)
            raise kind(f"{method} {url}/{key} gave {response.status} {response.reason}.")
        yield response
    except (OSError, HTTPException) as error:
        raise refit.StoreError(f"{method} {url}/{key} failed: {error}.") from error
    finally:
        connection.close()


class HttpUpload(refit.Uploader):
    """One PUT for each rank and version."""

    def __init__(self, url: str) -> None:
        self.url = url

    def __call__(self, records: list[refit.Record], draft: refit.Draft) -> refit.Receipt:
        key = draft.key(f"{draft.rank}.bin")
        with call(self.url, "PUT", key, self.context.timeout_s, b"".join(record.data for record in records)):
            return self.receipt(records, draft, key)


class HttpTransfer(refit.Transferer):
    """One GET for each range that a rank needs."""

    def __init__(self, url: str) -> None:
        self.url = url

    def read(self, key: str, offset: int, out: np.ndarray) -> None:
        wanted = f"bytes={offset}-{offset + len(out) - 1}"
        with call(self.url, "GET", key, self.context.timeout_s, Range=wanted) as response:
            if response.readinto(out) < len(out):
                raise refit.IntegrityError(f"{self.url}/{key} ends too soon.")


class HttpAnnounce(refit.Announcer):
    """A long poll. The log is the truth, so a failure here only delays a generator."""

    def __init__(self, url: str) -> None:
        self.url = url

    def __call__(self, entry: refit.Entry) -> None:
        with suppress(refit.StoreError), call(self.url, "PUT", "newest", 5, str(entry.number).encode()):
            pass

    def wait(self, after: int, timeout_s: float) -> None:
        try:
            with call(self.url, "GET", "newest", timeout_s + 1, After=str(after), Seconds=str(timeout_s)):
                pass
        except refit.StoreError:
            time.sleep(min(timeout_s, 0.1))
