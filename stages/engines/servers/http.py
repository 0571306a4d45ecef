"""Running vLLM and SGLang servers, driven over HTTP. This side needs neither package."""

import json
import time
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException
from typing import Any, ClassVar

import msgspec

from refit.pipeline.addresses import http_url
from refit.pipeline.errors import ConfigError, RefitError, StoreError, one_of, seconds
from refit.stages.engines.servers.protocol import ACTION, PROTOCOL, TESTED, ServerStatus, tested

IDENTITY_ASKS = 20  # a balancer that picks one of two servers at random passes them all once in a million times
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
    ADAPTER_SETUP: ClassVar[str] = ""
    ADAPTER_MODE: ClassVar[str | None] = None  # the only one in which it can replace an adapter
    IGNORED_ADAPTER_OPTIONS: ClassVar[tuple[str, ...]] = ()  # of PEFT's, beside those that no server honours
    WITHOUT_FLUSH: ClassVar[str] = " Or give engine.flush=false, and send the version as each request's cache_salt."
    _instance: str | None = None  # of the server that last answered

    def __init__(
        self, url: str, mode: str | None = None, flush: bool = True, api_key: str | None = None, timeout_s: float = 600
    ) -> None:
        self.url, self.flush = root_url(url), flush
        self.mode = one_of(f"engine.mode (for {self.NAME})", mode or self.MODES[0], self.MODES)
        self.timeout_s = seconds("engine.timeout_s (by default timeout_s)", timeout_s)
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

    def ask(self, command: str, timeout_s: float | None = None, **arguments: Any) -> ServerStatus:
        """Give a command to Refit's plug-in in every rank. An error that one of them reports is raised."""
        status = self._command(command, timeout_s, arguments)
        if status.instance != self._instance:  # it is new to us, or has restarted, or is one of several
            if any(self._command("status", timeout_s, {}).instance != status.instance for _ in range(IDENTITY_ASKS)):
                raise ConfigError(
                    f"Several servers answer at {self.url}, so it is a load balancer or a router. Refit must reach "
                    "each server by itself: list their addresses in engine.url, or give dns://NAME:PORT for a name "
                    "that resolves to them all, such as a headless Kubernetes Service."
                )
            self._instance = status.instance
        return status

    def _command(self, command: str, timeout_s: float | None, arguments: Mapping[str, Any]) -> ServerStatus:
        try:
            request = json.dumps({"protocol": PROTOCOL, "command": command, **arguments})
            status = ServerStatus(self._ask(request, timeout_s))
            status.raise_first([rank.error for rank in status.ranks])
            return status
        except RefusedError as error:
            if error.status in (401, 403):
                raise ConfigError(f"{error} Give its key as engine.api_key= (SGLang needs --admin-api-key).") from None
            if error.status > 500:  # a proxy in front of a server that is down
                raise UnreachableError(str(error)) from None
            if error.status == 500 and "'refit'" not in str(error):
                raise
            raise ConfigError(f"{error} {self.SETUP}") from None
        except (LookupError, TypeError, ValueError, msgspec.ValidationError):
            raise ConfigError(f"{self.url} does not answer as {self.NAME} does. Check engine= and its url.") from None

    @abstractmethod
    def _ask(self, request: str, timeout_s: float | None) -> list[dict[str, Any]]:
        """The answers of the ranks. Every replica must be among them."""

    @abstractmethod
    def pause(self) -> None:
        """Return once nothing runs. Caches are flushed now, so that a failure to flush comes before any write."""

    @abstractmethod
    def label(self, version: str) -> None:
        """Set the weight version that the server reports."""

    @abstractmethod
    def resume(self) -> None:
        """Harmless if the server is not paused."""

    def examine(self, timeout_s: float = 10) -> str:
        """Describe a server that Refit can drive, or raise an error that says what to change. It only reads."""
        status = self.ask("status", timeout_s)
        self.check_flush(status)
        release, replicas = status.ranks[0].release, len(status.replicas)
        facts = [f"{self.NAME} {release} at {self.url}", f"weight version {status.ranks[0].label!r}"]
        facts += [f"{replicas} replicas"] if replicas > 1 else []
        facts += ["asleep"] if status.sleeping else ["paused"] if status.paused else []
        if release.partition("+")[0] not in TESTED.get(self.NAME, ()):
            facts.append("a release that Refit is not tested with, so it is tried out before the first pause")
        return ", ".join(facts)

    def may_be_draining(self, timeout_s: float) -> bool:
        """Whether its pause waits for requests to finish, which may take minutes, and it still answers."""
        with suppress(RefitError):
            return self.mode == "wait" and bool(self.ask("status", timeout_s))
        return False

    def check_flush(self, status: ServerStatus) -> None:
        """Refuse a server that would go on using what older weights computed, although it is flushed."""
        if self.flush and (cache := next(filter(None, (rank.unflushed_cache for rank in status.ranks)), None)):
            raise ConfigError(
                f"{self.url} runs with {cache}, which would bring back KV cache or embeddings that older weights "
                f"computed. Nothing was written. Start it without that.{self.WITHOUT_FLUSH}"
            )

    def rehearse(self) -> None:
        """Make the calls that end a pause, in a way that changes nothing. A pause that fails is ended by them."""
        status = self.ask("status")
        try:
            self.label(status.ranks[0].label)
            if not status.paused:
                self.resume()
        except RefusedError as error:
            if error.status >= 500:
                raise
            raise ConfigError(f"Refit cannot drive this server, and has not paused it. {error} {self.SETUP}") from None

    def applies_tower_adapters(self) -> bool:
        """Whether it applies an adapter to a vision or audio tower, and not only to the language model."""
        return False

    def load_adapter(self, name: str, folder: str) -> None:
        """Load a LoRA adapter in a pause, in place of any with that name."""
        raise ConfigError(f"{self.NAME} takes no adapters.")

    def adapter_folder(self, name: str, timeout_s: float | None = None) -> str | None:
        """Where the server loaded the adapter of this name from, if it has one."""
        models = self._get("/v1/models", "data", timeout_s)
        return next((model["root"] for model in models if model["id"] == name and model.get("parent")), None)

    def _get(self, path: str, field: str, timeout_s: float | None = None) -> Any:
        try:
            return json.loads(self._post(path, None, timeout_s))[field]
        except (LookupError, TypeError, ValueError):
            raise ConfigError(f"{self.NAME} at {self.url} answered {path} without {field!r}. {self.SETUP}") from None

    def _post(self, path: str, body: Mapping[str, Any] | None, timeout_s: float | None = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()  # with none, it is a GET
        request = urllib.request.Request(self.url + path, data, self._headers)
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
        f"Install rl-refit beside vLLM (tested: {tested(NAME)}), and start it with VLLM_SERVER_DEV_MODE=1; "
        "VLLM_PLUGINS must allow refit."
    )
    ADAPTER_SETUP = "It needs --enable-lora, a large enough --max-lora-rank, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."

    def _ask(self, request: str, timeout_s: float | None) -> list[dict[str, Any]]:
        body = {"method": "refit", "args": [request]}
        answers = json.loads(self._post("/collective_rpc", body, timeout_s))["results"]
        # Without our plug-in in the API server, as with vLLM's Rust front end, only the first replica may be heard.
        if not answers[0].get("every_replica") and len(answers) < self._get("/get_world_size", "world_size", timeout_s):
            raise ConfigError(
                f"vLLM at {self.url} passes on the answers of only some of its data-parallel replicas. Run it with its "
                "Python API server, or run a server for each replica."
            )
        return answers

    def pause(self) -> None:
        self._post(f"/pause?mode={self.mode}&clear_cache={json.dumps(self.flush)}", {})

    def label(self, version: str) -> None:
        self._post("/update_weight_version", {"new_version": version})

    def resume(self) -> None:
        self._post("/resume", {})

    def settings(self) -> dict[str, Any]:
        """Its `VllmConfig`."""
        return self._get("/server_info?config_format=json", "vllm_config")

    def applies_tower_adapters(self) -> bool:
        lora = self.settings()["lora_config"]
        return bool(lora and lora.get("enable_tower_connector_lora"))

    def load_adapter(self, name: str, folder: str) -> None:
        self._post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": folder, "load_inplace": True})


class SglangServer(Server):
    NAME = "SGLang"
    MODES = ("retract", "in_place", "abort")
    SETUP = f"Install rl-refit beside SGLang (tested: {tested(NAME)}) and restart it; SGLANG_PLUGINS must allow refit."
    ADAPTER_SETUP = "It needs --enable-lora, with a --max-lora-rank and --lora-target-modules that cover the adapter."
    ADAPTER_MODE = "abort"
    IGNORED_ADAPTER_OPTIONS = ("rank_pattern", "alpha_pattern", "modules_to_save", "use_rslora")

    def _ask(self, request: str, timeout_s: float | None) -> list[dict[str, Any]]:
        message = json.loads(self._post("/weights_checker", {"action": ACTION + request}, timeout_s))["message"]
        return [json.loads(answer) for answer in message.split(" | ")]  # one from the leading rank of each replica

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

    def load_adapter(self, name: str, folder: str) -> None:
        if self.adapter_folder(name):
            self._post("/unload_lora_adapter", {"lora_name": name})
        self._post("/load_lora_adapter", {"lora_name": name, "lora_path": folder})


def root_url(url: str) -> str:
    """The server's root, from what people paste: host:port, a trailing slash, or an OpenAI base URL."""
    text = str(url or "").strip()
    text = (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")
    return http_url(text, "engine.url", "Give the server's key as engine.api_key")
