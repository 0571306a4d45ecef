"""`vllm serve URI --load-format refit`: a vLLM server that starts from a history, and follows it by itself.

The version is pulled into a folder on the local disk, which vLLM loads as it loads any checkpoint. The API server then
runs the follower of `refit follow` on a thread, and holds each request until the version that it demands is there.
"""

import asyncio
import atexit
import fcntl
import functools
import itertools
import logging
import math
import os
import shutil
import socket
import time
from argparse import Namespace
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import refit
from refit.pipeline.addresses import Address
from refit.pipeline.config.build import open_history
from refit.pipeline.config.compose import as_strings, compose, instantiate
from refit.pipeline.errors import ConfigError, DeadlineError, RefitError, log
from refit.stages.engines.folder import FolderEngine, disk_errors
from refit.stages.engines.servers.fleet import ServerFleet, forwarded, without_announcing
from refit.stages.engines.servers.following import Wanted
from refit.stages.engines.servers.http import RefusedError, UnreachableError, VllmServer
from refit.stages.engines.servers.protocol import importing
from refit.stages.engines.servers.updater import ServerUpdater, for_ranks

with importing("vLLM"):
    from prometheus_client import REGISTRY
    from starlette.datastructures import Headers
    from starlette.requests import Request
    from starlette.responses import JSONResponse, Response
    from vllm import envs


PULL_MEMORY_BYTES = 64 << 20  # more of the first version than this waits on disk, unless memory_bytes is given
LOOK_S = 5.0  # that a look at the store may take, even for a request that will not wait
PAGES = "/v1/refit"  # vLLM's API key guards whatever is under /v1

Send = Callable[[Mapping[str, Any]], Coroutine[Any, Any, None]]


def start_from_history(args: Namespace) -> None:
    """Turn vLLM's arguments into those of a server that loads a pulled folder and runs `Replica`."""
    if (getattr(args, "api_server_count", None) or 1) > 1:
        raise ConfigError("--load-format refit follows from the one API server. Add --api-server-count 1.")
    if getattr(envs, "VLLM_USE_RUST_FRONTEND", False) or getattr(args, "grpc", False):
        raise ConfigError("--load-format refit needs vLLM's Python HTTP server, and not its Rust or gRPC one.")
    if not log.hasHandlers():
        log.handlers = list(logging.getLogger("vllm").handlers)
    log.setLevel(logging.INFO)
    overrides = as_strings([{"uri": args.model}, args.model_loader_extra_config or {}])
    folder = _pull(tuple(overrides), Path(args.download_dir or envs.VLLM_CACHE_ROOT).expanduser().absolute() / "refit")
    if not (folder / "config.json").exists() and not args.hf_config_path:
        raise ConfigError(
            f"The version in {args.model} has no config.json. Publish a transformers model or a checkpoint folder, or "
            "give vLLM --hf-config-path and --tokenizer."
        )
    args.served_model_name = args.served_model_name or [args.model]
    args.model, args.load_format, args.model_loader_extra_config = str(folder), "safetensors", {}
    args.middleware, args.refit_overrides = [*getattr(args, "middleware", ()), f"{__name__}.Replica"], overrides


@functools.cache  # vLLM may read its arguments more than once
def _pull(overrides: tuple[str, ...], root: Path) -> Path:
    """Wait for the version that the follower will want, and write it into a folder that only this process uses."""
    config = compose(["command=follow", *overrides])
    instantiate(config.engine)  # so that a wrong setting shows before the model is loaded
    if config.adapter is not None:
        raise ConfigError("--load-format refit follows a model. For adapter=, run `refit follow` beside the server.")
    with open_history(config) as session:
        wanted = Wanted(session.transferer.history(session.history), config.version, config.every)
        what, uri = wanted.named or "a first version", session.context.store.uri
        if wanted() is None:
            log.info("Waiting for %s in %s.", what, uri)
        entries = (wanted() for _ in wanted.history.watch(session.announcer.wait, config.timeout_s))
        if (entry := next(filter(None, entries), None)) is None:
            raise DeadlineError(f"{uri} did not get {what} within {config.timeout_s:g} s (timeout_s). Check the uri.")
    with disk_errors(root):
        place = _take_folder(root)
    given = without_announcing(for_ranks(forwarded(overrides, config, uri)))
    frugal = {"memory_bytes": PULL_MEMORY_BYTES, "spill_dir": place}  # the user's own come after, and win
    with refit.subscriber(FolderEngine(place / "model"), frugal, *given, group=refit.ALONE) as subscriber:
        subscriber.sync(entry.unique_name if wanted.named or wanted.every else None)
    return place / "model"


def _take_folder(root: Path) -> Path:
    """The first numbered folder that no running server has locked. What dead servers have left is deleted."""
    root.mkdir(parents=True, exist_ok=True)
    for left in root.glob("*.lock"):
        if left.stem.isdecimal() and (lock := _lock(left)) is not None:
            shutil.rmtree(left.with_suffix(""), ignore_errors=True)
            os.close(lock)
    number = next(number for number in itertools.count() if _lock(root / f"{number}.lock") is not None)
    folder = root / str(number)  # locked until this process ends
    folder.mkdir(0o700, exist_ok=True)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _lock(path: Path) -> int | None:
    """A descriptor that holds the file's lock, or None if another process has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


class _ThisServer(VllmServer):
    """The engine behind this API server. It is called directly, so it needs none of the routes of dev mode."""

    SETUP = "VLLM_PLUGINS must allow refit."

    def __init__(self, app: Any, mode: str | None = None, flush: bool = False, timeout_s: float = 600) -> None:
        args = app.state.args
        host = socket.gethostname() if args.host in (None, "", "0.0.0.0", "::") else args.host
        super().__init__(f"http://{Address(host, args.port)}", mode, flush, None, timeout_s)
        self._client, self._loop = app.state.engine_client, asyncio.get_running_loop()

    def _call(self, call: Coroutine[Any, Any, Any], timeout_s: float | None = None) -> Any:
        try:
            return asyncio.run_coroutine_threadsafe(call, self._loop).result(timeout_s or self.timeout_s)
        except TimeoutError:
            raise UnreachableError(f"vLLM's engine at {self.url} did not answer in time.") from None
        except Exception as error:
            raise RefusedError(f"vLLM's engine at {self.url} failed: {error}", 500) from None

    def _ask(self, request: str, timeout_s: float | None) -> list[dict[str, Any]]:
        return self._call(self._client.collective_rpc("refit", args=(request,)), timeout_s)

    def pause(self) -> None:
        self._call(self._client.pause_generation(mode=self.mode, clear_cache=self.flush))

    def label(self, version: str) -> None:
        self._call(self._client.update_weight_version(version))

    def resume(self) -> None:
        self._call(self._client.resume_generation())


class StartPaused:
    """ASGI middleware that awaits `_start` once the engine is up, and before the server listens."""

    def __init__(self, app: Any) -> None:
        self._app, self._at_shutdown = app, ExitStack()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Send) -> None:
        async def send_lifespan(message: Mapping[str, Any]) -> None:
            if message["type"] == "lifespan.startup.complete":
                await self._start(scope["app"])
            else:
                self._at_shutdown.close()
            await send(message)

        await self._app(scope, receive, send_lifespan if scope["type"] == "lifespan" else send)

    async def _start(self, app: Any) -> None:
        """Pause a server with dummy weights as its follower would, so that it answers nothing before that one comes."""
        await asyncio.to_thread(ServerUpdater(_ThisServer(app), []).follow)


class Replica(StartPaused):
    """Instead of pausing the server, starts its follower. It then listens only once its weights are verified."""

    async def _start(self, app: Any) -> None:
        args, loop = app.state.args, asyncio.get_running_loop()
        config = compose(["command=follow", *args.refit_overrides])
        self._has_api_key = bool(getattr(args, "api_key", None) or envs.VLLM_API_KEY)
        self._timeout_s = config.timeout_s
        self._changed = asyncio.Event()  # is set, and replaced, whenever a waiting request should look again
        self._looks = ThreadPoolExecutor(1, "refit-demand")  # one look at the store serves all who are queued here
        server = _ThisServer(app, config.engine.mode, config.engine.flush, config.engine.timeout_s)

        def on_change() -> None:
            with suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(self._wake_requests)

        self._fleet = fleet = ServerFleet(config, on_change=on_change)
        self._at_shutdown.callback(fleet.stop)
        fleet.keep([server.url], lambda url: server, forwarded(args.refit_overrides, config, fleet.uri))
        (self._follower,), deadline = fleet.members.values(), time.monotonic() + self._timeout_s
        while self._follower.served is None:
            if fleet.failures:
                raise fleet.failures[0]
            if time.monotonic() > deadline:
                reason = self._follower.unready(ask=False)
                raise DeadlineError(f"No version was verified within {self._timeout_s:g} s (timeout_s). {reason}")
            await asyncio.sleep(0.02)
        REGISTRY.register(fleet.exporter.registry)
        app.add_route(PAGES + "/{page:path}", self._page)
        # Around the router, and so inside the middleware that checks the API key.
        app.router.middleware_stack = functools.partial(self._admit, app.router.middleware_stack)

    def _page(self, request: Request) -> Response:
        page = self._fleet.page(f"/{request.path_params['page']}", request.url.query)
        return Response(page.text, page.status, media_type=page.media_type)

    def _wake_requests(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def _admit(self, app: Any, scope: dict[str, Any], receive: Any, send: Send) -> None:
        headers = Headers(scope=scope)
        if scope["type"] != "http" or (demand := headers.get("Refit-Min-Version")) is None:
            return await app(scope, receive, send)
        try:
            version = demand.encode("latin-1").decode()  # Starlette reads a header's bytes as Latin-1
            wait_s = _wait_s(headers.get("Refit-Max-Wait"), self._timeout_s)
            number, rollbacks = await self._await_version(version, wait_s)
        except (RefitError, UnicodeError) as error:
            status = 400 if isinstance(error, ConfigError | UnicodeError) else 503
            # The reason names the store and its versions, and some routes, such as /health, are open to anyone.
            is_guarded = scope["path"].startswith("/v1/") and scope["method"] != "OPTIONS"
            reason = str(error) if is_guarded or not self._has_api_key else "That version cannot be served."
            return await _refusal(status, reason)(scope, receive, send)

        started = refused = False

        async def send_unless_rolled_back(message: Mapping[str, Any]) -> None:
            """A request that is in flight goes on with the new weights, and those of a rollback may be too old."""
            nonlocal started, refused
            if min(self._follower.went_back_to[rollbacks:], default=number) >= number:
                started = True
                return await send(message)
            reason = f"A rollback took the server below {version} while this request ran."
            if started:
                raise ConnectionAbortedError(reason)
            if not refused:
                refused = True
                await _refusal(503, reason)(scope, receive, send)

        await app(scope, receive, send_unless_rolled_back)

    async def _await_version(self, version: str, wait_s: float) -> tuple[int, int]:
        """Once the server holds `version` or a later one, gives its number and the count of rollbacks until then."""
        arrived, loop = time.monotonic(), asyncio.get_running_loop()
        while True:
            changed, rollbacks = self._changed, len(self._follower.went_back_to)
            look = loop.run_in_executor(self._looks, self._fleet.wanted.number_of, version, arrived)
            try:
                number = await asyncio.wait_for(look, max(arrived + wait_s - time.monotonic(), LOOK_S))
            except TimeoutError:
                raise DeadlineError(f"{self._fleet.uri} did not answer, so {version} cannot be looked up.") from None
            shortfall = self._follower.shortfall(version, number)
            if number is not None and shortfall is None:
                return number, rollbacks
            if (left_s := arrived + wait_s - time.monotonic()) <= 0:
                raise DeadlineError(f"{shortfall} Waited {wait_s:g} s.")
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), min(left_s, 1))


def _wait_s(header: str | None, timeout_s: float) -> float:
    with suppress(ValueError):
        if (seconds := math.inf if header is None else float(header)) >= 0:
            return min(seconds, timeout_s)
    raise ConfigError(f"Refit-Max-Wait is {header!r}, but must be a number of seconds from 0 up.")


def _refusal(status: int, reason: str) -> Response:
    """In the form of OpenAI's errors, whose clients try again after a 503."""
    error = {"message": f"Refit-Min-Version: {reason}", "type": "RefitVersionError", "param": None, "code": status}
    return JSONResponse({"error": error}, status)
