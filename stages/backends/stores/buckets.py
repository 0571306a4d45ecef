"""What the stores in buckets share: their uris, their endpoints, and the proof that a server refuses to overwrite."""

import re
from collections.abc import Callable

from refit.pipeline.addresses import http_url
from refit.pipeline.errors import ConfigError, IntegrityError, hide_in_urls
from refit.pipeline.history.keys import ROOT
from refit.pipeline.store import check_key

ATTEMPTS = 8  # of a request that fails for another reason than throttling, unless store.attempts says otherwise


def split_uri(uri: str, scheme: str, credentials: str) -> tuple[str, str]:
    """The bucket, and the prefix with its final slash, so that runs/a never matches runs/ab.

    `credentials` is a sentence on where they belong.
    """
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


def check_endpoint(url: str | None, credentials: str) -> None:
    if url is not None:
        http_url(url, "store.endpoint_url", credentials)


class CreateOnlyCheck:
    """Some servers accept a conditional write and ignore the condition, so that two publishers could both commit.

    The first object of a history that a store creates is therefore sent twice. That is before any entry of the log,
    leaves nothing behind, and needs no further permission.
    """

    def __init__(self, uri: str, advice: str = "") -> None:
        self._uri, self._advice, self._passed = uri, advice, False

    def after_creating(self, key: str, create: Callable[[], bool]) -> None:
        """`create` repeats the write, and says whether the server took it."""
        if self._passed or not key.startswith(ROOT):
            return
        if create():
            raise ConfigError(
                f"The server of {self._uri} ignores conditional writes: it let {key} be created twice. A second "
                f"publisher could overwrite a version there, so nothing is published.{self._advice}"
            )
        self._passed = True
