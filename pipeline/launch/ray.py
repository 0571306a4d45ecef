"""Ranks as Ray actors."""

import asyncio
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any

from refit.pipeline.addresses import LOOPBACK
from refit.pipeline.errors import ConfigError, DeadlineError, log, optional_module, seconds
from refit.pipeline.launch.rank import Launcher, Rank, Send

_QUIET_S = 10


class RayLauncher(Launcher):
    """Uses the Ray that this process is connected to, else the cluster at `address`, else a private one on loopback.

    `resources` is what each rank reserves, such as `{"CPU": 1, "GPU": 1}`; a replica's ranks are then placed together.
    A cluster that scales has `wait_s` to find room for them.
    """

    def __init__(
        self, address: str | None = None, resources: Mapping[str, float] | None = None, wait_s: float = 300
    ) -> None:
        self.address, self.wait_s = address, seconds("launcher.wait_s", wait_s)
        self.resources = dict(resources or {})

    def open(self) -> None:
        # Not in `place`: Ray's daemons die with the thread that started them, and a replica's threads end with it.
        with _lock:
            ray = _import()
            if not ray.is_initialized():
                if address := self.address or os.environ.get("RAY_ADDRESS"):
                    _attach(ray, address)
                else:
                    _connection.enter_context(private_ray())
            _users.add(self)

    @contextmanager
    def place(self, coordinates: Mapping[str, int], within: Mapping[str, int]) -> Iterator[Send]:
        def send(rank: int, request: bytes) -> Future[bytes]:
            if not ray.is_initialized():  # a call would start a new Ray, with none of our settings
                raise ConnectionError("Ray has been shut down")
            return actors[rank].submit.remote(request).future()

        ray, size, custom = _import(), prod(within.values()), dict(self.resources)
        bundles = self._reserve(ray, size) if self.resources else None
        reserving = ray.remote(num_cpus=custom.pop("CPU", 0), num_gpus=custom.pop("GPU", 0), resources=custom)
        actors = []
        for rank in range(size):
            strategy = bundles and ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(bundles, rank)
            actors.append(reserving(_RankActor).options(scheduling_strategy=strategy).remote())
        yield send
        if ray.is_initialized():
            with suppress(ray.exceptions.RayError):
                for actor in actors:
                    ray.kill(actor)
                if bundles is not None:
                    ray.util.remove_placement_group(bundles)

    def _reserve(self, ray: Any, size: int) -> Any:
        """Ray would leave a group that does not fit pending for ever."""
        bundles = ray.util.placement_group([self.resources] * size, strategy="PACK")
        if bundles.wait(min(self.wait_s, _QUIET_S)):
            return bundles
        free = {name: ray.available_resources().get(name, 0) for name in self.resources}
        problem = f"launcher: Ray has no room for {size} rank(s) of {self.resources} each; it has {free} free."
        if self.wait_s > _QUIET_S:
            log.warning("%s Waiting for up to %g s (launcher.wait_s).", problem, self.wait_s)
            if bundles.wait(self.wait_s - _QUIET_S):
                return bundles
        ray.util.remove_placement_group(bundles)
        raise DeadlineError(f"{problem} Add nodes, or lower launcher.resources.")

    def close(self) -> None:
        with _lock:
            _users.discard(self)
            if not _users:
                _connection.close()


# A process has one connection to Ray. If a launcher made it, the last launcher to close ends it.
_lock = threading.Lock()
_connection = ExitStack()
_users: set[RayLauncher] = set()


def _attach(ray: Any, address: str) -> None:
    try:
        ray.init(address=address)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"launcher: no Ray cluster answers at {address}: {error}") from None
    _connection.callback(ray.shutdown)


def _import() -> Any:
    return optional_module("ray", "launcher=ray", "ray")


@contextmanager
def private_ray() -> Iterator[None]:
    """A one-host Ray that talks to nobody else.

    Even with usage statistics off, Ray asks cloud metadata services where it is unless it finds a cluster file in its
    home. So it gets a home of its own, with links to what ranks need from the real one: models and S3 profiles.
    """
    ray = _import()
    constants = ray._private.ray_constants
    with tempfile.TemporaryDirectory(prefix="refit-", ignore_cleanup_errors=True) as home, ExitStack() as stack:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        for shared in (".cache", ".aws"):
            if (Path.home() / shared).is_dir():
                Path(home, shared).symlink_to(Path.home() / shared)
        # Ray reads this variable on import, which is past. Left on, it looks for a routable address and binds to it.
        stack.callback(setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER)
        constants.ENABLE_RAY_CLUSTER = False
        # Ray keeps an access token in its home, and remembers it for longer than this home lasts.
        if tokens := getattr(ray._raylet, "AuthenticationTokenLoader", None):
            tokens.instance().reset_cache()
            stack.callback(tokens.instance().reset_cache)
        stack.callback(ray.shutdown)
        with _environment(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level="ERROR",
                object_store_memory=256 << 20,  # weights do not pass through it
                _node_ip_address=LOOPBACK,
            )
        yield


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


class _RankActor:
    def __init__(self) -> None:
        self._rank = Rank(_import().util.get_node_ip_address())

    async def submit(self, message: bytes) -> bytes:
        return await asyncio.wrap_future(self._rank.submit(message))
