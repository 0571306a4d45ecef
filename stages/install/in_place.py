"""Installing into the tensors that the engine already has, so that no address changes."""

from collections.abc import Sequence
from typing import Any

from refit.pipeline.contracts.engine import Engine
from refit.pipeline.contracts.feed import Leg, Patch, Request
from refit.pipeline.contracts.subscribing import Installer
from refit.pipeline.errors import ConfigError
from refit.pipeline.geometry.schema import Schema
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.memory.device import DeviceMemory
from refit.pipeline.memory.fused.memory import TritonMemory, served_devices
from refit.pipeline.memory.fused.trial import BACKENDS
from refit.pipeline.memory.host import HostMemory
from refit.pipeline.memory.memory import Memory
from refit.pipeline.runtime.checks import one_of
from refit.stages.engines.module import as_engine
from refit.stages.install.resolver import Resolver


class InPlaceInstall(Installer):
    """Resolves deltas into absolute values at this rank's addresses, and swaps them in."""

    def __init__(
        self, backend: str = "auto", check_base: bool = True, check_result: bool = False, partial: bool = False
    ) -> None:
        one_of("install.backend", backend, BACKENDS)
        self.backend, self.check_base, self.check_result = backend, check_base, check_result
        self.partial = partial

    def engine(self, target: Any) -> Engine:
        if type(target).__name__ == "ContinuousBatchingManager":  # by name, so that transformers is not imported
            from refit.stages.engines.batching import ContinuousBatching

            return ContinuousBatching(target)
        return as_engine(target)

    def memory(self, schema: Schema, shards: Sequence[Shard]) -> Memory:
        elsewhere = next((shard for shard in shards if not shard.tensor.is_cpu), None)
        if elsewhere and self.backend == "numba":
            raise ConfigError(
                f"install.backend=numba reaches only host memory; {elsewhere.name!r} is on {elsewhere.tensor.device}."
            )
        if not elsewhere and self.backend in ("auto", "numba"):
            return HostMemory(schema, shards)
        devices = served_devices(shards, self.backend)
        return TritonMemory(schema, shards, devices) if devices else DeviceMemory(schema, shards)

    def __call__(self, legs: Sequence[Leg], request: Request) -> Patch:
        resolver = Resolver(request)
        for leg in legs:
            resolver.add(leg)
        return resolver.patch()
