"""Running vLLM and SGLang servers, driven over HTTP. This side needs neither package."""

import json
import time
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any, ClassVar
from urllib.parse import urlsplit

from refit.pipeline.errors import ConfigError, RefitError, StoreError
from refit.stages.engines.servers.protocol import ACTION
from refit.stages.engines.servers.releases import tested

FLUSH_S = 5.0  # for SGLang's cache transfers that are still under way when it has paused


class UnreachableError(StoreError):
    """The server did not answer, so what it did with the call is unknown."""


class RefusedError(RefitError):
    """The server answered with an error status."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Server(ABC):
    """`mode` is what the pause does to requests in flight, in the server's own terms. `flush` empties its caches."""

    NAME: ClassVar[str]
    MODES: ClassVar[tuple[str, ...]]  # the first is the default
    SETUP: ClassVar[str]

    def __init__(
        self, url: str, mode: str | None = None, flush: bool = True, api_key: str | None = None, timeout_s: float = 600
    ) -> None:
        self.url, self.mode, self.flush, self.timeout_s = _root(url), mode or self.MODES[0], flush, timeout_s
        if self.mode not in self.MODES:
            raise ConfigError(f"engine.mode is {mode!r}, but {self.NAME} has {', '.join(self.MODES)}.")
        if type(timeout_s) not in (int, float) or not 0 < timeout_s < float("inf"):
            raise ConfigError(
                f"engine.timeout_s (by default timeout_s) is {timeout_s!r}; give a positive, finite number of seconds."
            )
        self.timeout_s = min(timeout_s, 1e9)  # sockets overflow soon after
        if not isinstance(flush, bool):
            raise ConfigError(f"engine.flush is {flush!r}, but must be true or false.")
        if flush and self.mode == "in_place":
            raise ConfigError(
                "SGLang cannot flush its cache under requests that are paused in place. Give engine.flush=false "
                "to keep the cache, or engine.mode=retract."
            )
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, request: Mapping[str, Any], timeout_s: float | None = None) -> dict[str, Any]:
        """Give `request` to Refit's worker in every rank, and return the leader's answer."""
        try:
            return self._ask(json.dumps(request), timeout_s)
        except RefusedError as error:
            if error.status in (401, 403):
                raise ConfigError(f"{error} Give its key as engine.api_key= (SGLang needs --admin-api-key).") from None
            if error.status > 500:  # a proxy in front of a server that is down
                raise UnreachableError(str(error)) from None
            if error.status == 500 and "'refit'" not in str(error):
                raise
            raise ConfigError(f"{error} {self.SETUP}") from None
        except (LookupError, TypeError, ValueError):
            raise ConfigError(f"{self.url} does not answer as {self.NAME} does. Check engine= and its url.") from None

    @abstractmethod
    def _ask(self, request: str, timeout_s: float | None) -> dict[str, Any]: ...

    @abstractmethod
    def pause(self) -> None:
        """Return once nothing runs. Caches are flushed now, so that a failure to flush comes before any write."""

    @abstractmethod
    def label(self, version: str) -> None:
        """Set the weight version that the server reports."""

    @abstractmethod
    def resume(self) -> None:
        """Harmless if the server is not paused."""

    def _post(self, path: str, body: Mapping[str, Any], timeout_s: float | None = None) -> bytes:
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), self._headers)
        try:
            try:
                with self._opener.open(request, timeout=timeout_s or self.timeout_s) as response:
                    return response.read()
            except urllib.error.HTTPError as error:
                said = " ".join(error.read(400).decode(errors="replace").split())
                message = f"{self.NAME} at {self.url} answered {path} with {error.code}: {said}."
                raise RefusedError(message, error.code) from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise UnreachableError(f"{self.NAME} at {self.url} did not answer {path}: {cause}.") from None


class VllmServer(Server):
    NAME = "vLLM"
    MODES = ("keep", "wait", "abort")
    SETUP = (
        f"Install rl-refit beside vLLM (tested: {tested(NAME)}), and start it with VLLM_SERVER_DEV_MODE=1 and "
        """--weight-transfer-config '{"backend": "refit"}'."""
    )

    def _ask(self, request: str, timeout_s: float | None) -> dict[str, Any]:
        answers = json.loads(self._post("/collective_rpc", {"method": "refit", "args": [request]}, timeout_s))[
            "results"
        ]
        return next((answer for answer in answers if answer["error"]), answers[0])

    def pause(self) -> None:
        self._post(f"/pause?mode={self.mode}&clear_cache={json.dumps(self.flush)}", {})

    def label(self, version: str) -> None:
        self._post("/update_weight_version", {"new_version": version})

    def resume(self) -> None:
        self._post("/resume", {})


class SglangServer(Server):
    NAME = "SGLang"
    MODES = ("retract", "in_place", "abort")
    SETUP = f"Install rl-refit beside SGLang (tested: {tested(NAME)}) and restart it; SGLANG_PLUGINS must allow refit."

    def _ask(self, request: str, timeout_s: float | None) -> dict[str, Any]:
        message = json.loads(self._post("/weights_checker", {"action": ACTION + request}, timeout_s))["message"]
        return json.JSONDecoder().raw_decode(message)[0]  # data-parallel replicas' answers come joined

    def pause(self) -> None:
        self._post("/pause_generation", {"mode": self.mode})
        deadline = time.monotonic() + FLUSH_S
        while self.flush:
            try:
                # Not with the route's own `timeout`: that waits for the queue to empty, which a pause prevents.
                self._post("/flush_cache", {})
                return
            except RefusedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def label(self, version: str) -> None:
        self._post("/update_weight_version", {"new_version": version, "abort_all_requests": False})

    def resume(self) -> None:
        self._post("/continue_generation", {"torch_empty_cache": False})


def _root(url: str) -> str:
    """The server's root, from what people paste: host:port, a trailing slash, or an OpenAI base URL."""
    text = str(url or "").strip()
    text = (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query:
            return text
    except ValueError:
        pass
    raise ConfigError(f"engine.url is {url!r}, but must be the server's address, such as http://127.0.0.1:8000.")
