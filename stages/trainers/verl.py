"""verl's checkpoint-engine back end "refit". Importing this module registers it."""

import asyncio
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

import torch

import refit
from refit.pipeline.errors import ConfigError
from refit.stages.engines.mirror import MirrorEngine

try:
    from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
except ImportError as error:
    raise ConfigError(f"The verl back end needs verl 0.9 ({error}). Install it: pip install verl") from None


@CheckpointEngineRegistry.register("refit")
class RefitCheckpointEngine(CheckpointEngine):
    """The first actor rank publishes. Each rollout worker patches a host copy, and hands verl whole tensors from it.

    `uri` and `overrides` are those of `refit.publisher` and `refit.subscriber`; both ends get the same ones.
    """

    def __init__(
        self, bucket_size: int, is_master: bool = False, uri: str | None = None, overrides: Sequence[str] = ()
    ) -> None:
        if isinstance(overrides, str):
            raise ConfigError(f"engine_kwargs.refit.overrides is {overrides!r}; it must be a list of overrides.")
        self.is_master = is_master
        self.overrides = [*([f"uri={uri}"] if uri else []), *overrides]
        if not self.overrides:
            raise ConfigError(
                "The refit back end needs a store: set rollout.checkpoint_engine.engine_kwargs.refit.uri."
            )
        self._sync = ""
        self._publisher: Any = None
        self._subscriber: Any = None
        self._tensors: dict[str, torch.Tensor] = {}

    def prepare(self) -> dict[str, Any]:
        return {}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """Both ends start at once and a step can repeat after a restart, so they agree on a new name for each sync."""
        sync = uuid.uuid4().hex[:8]
        return {"sync": [sync] * actor_wg_world_size}, {"sync": [sync] * rollout_world_size}

    def init_process_group(self, sync: str) -> None:
        self._sync = sync

    def finalize(self) -> None:
        """verl calls this after every sync. Both ends keep their copy, since the next delta is against it."""

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> dict[str, float]:
        remaining = iter(weights)
        try:
            if not self.is_master:
                return {}
            if self._publisher is None:
                self._publisher = refit.publisher(*self.overrides, group=refit.ALONE)
            staged = self._publisher.stage((pair for pair in remaining), version=self._version(global_steps))
        finally:
            deque(remaining, maxlen=0)  # each tensor is a collective of all actor ranks
        try:
            report = await asyncio.to_thread(staged.publish)
        except Exception:
            staged.discard()  # verl never retries a sync, and the next must not be refused
            raise
        return {f"refit/{key}": getattr(report, key) for key in ("changed_bytes", "wire_bytes", "seconds")}

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """Every tensor, changed or not: verl may have freed the engine's weights since the last sync."""
        if self._subscriber is None:
            self._subscriber = refit.subscriber(MirrorEngine(self._tensors.update), *self.overrides, group=refit.ALONE)
        await asyncio.to_thread(self._subscriber.sync, self._version(global_steps))
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
        for name, tensor in self._tensors.items():
            yield name, tensor.to(device, copy=True)

    def _version(self, step: int | None) -> str:
        return self._sync if step is None else f"step-{step}-{self._sync}"
