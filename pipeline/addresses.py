"""The places that users type: paths, uris, HOST:PORT and the URLs of servers. `key` is the setting that gave one."""

import ipaddress
import os
import re
from contextlib import suppress
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

from refit.pipeline.errors import MASK, ConfigError, hide_in_urls

LOOPBACK = "127.0.0.1"


def scheme_of(uri: object) -> str:
    """In lower case. That of a plain path is "file"."""
    found = re.match(r"([a-z][a-z0-9+.-]*)://", str(uri).lower())
    return found[1] if found else "file"


def local_path(uri: str) -> str:
    """The absolute path that a plain path, a `~` path or a `file://` URI means, in one spelling."""
    path = uri
    if uri[:7].lower() == "file://":
        host, slash, rest = uri[7:].partition("/")  # not urlsplit, as a folder's name may hold a ? or a #
        if host not in ("", "localhost"):
            raise ConfigError(f"{uri} names the host {host!r}. Write file:///absolute/path, or a plain path.")
        path = unquote(slash + rest)
    if not path or "\0" in path:
        raise ConfigError(f"{uri!r} is not a path. Give a folder, such as /shared/run1.")
    if path == "None" or re.match(r"(s3|gs|az|mooncake|file):/(?!/)", path):  # from f"{None}", and from pathlib
        raise ConfigError(f"{uri!r} looks like a mistake. If it is a folder's name, write ./{uri}.")
    path = os.path.expanduser(path)
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


class Address(NamedTuple):
    host: str  # an IPv6 address has no brackets
    port: int

    @classmethod
    def parse(cls, typed: object, key: str = "control.address") -> Self:
        """HOST:PORT, also as people paste it: after grpc:// or http://, or with a final slash."""
        authority = str(typed).strip().removeprefix("grpc://").removeprefix("http://").removesuffix("/")
        with suppress(ValueError):
            parts = urlsplit(f"//{authority}")
            if parts.hostname and parts.port is not None and not set(authority) & set("@/?#, "):
                return cls(parts.hostname, parts.port)
        shown = f"{MASK}@{authority.split('@')[-1]}" if "@" in authority else str(typed)
        raise ConfigError(f"{key} is {shown!r}; expected HOST:PORT, such as 127.0.0.1:8001 or [::1]:8001.")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def http_url(url: str, key: str, credentials: str) -> str:
    """The URL of a server, checked. `credentials` is a sentence on where they belong."""
    complete = f"http://{url}" if scheme_of(url) == "file" else url
    if hide_in_urls(complete) != complete:  # no request could carry them, and every log line would
        raise ConfigError(f"{key} must not hold credentials. {credentials}. An @ in a path is written %40.")
    with suppress(ValueError):
        parts = urlsplit(str(url))
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query:
            return url
    raise ConfigError(f"{key} is {url!r}; it must be the server's address, as in http://HOST:PORT or https://HOST.")
