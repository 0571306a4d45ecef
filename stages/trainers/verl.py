"""verl's checkpoint-engine back end "refit". Importing this module registers it."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import xxhash

import refit
from refit.pipeline.config.compose import Override, as_strings
from refit.pipeline.errors import ConfigError, DeadlineError, WeightsError, seconds
from refit.pipeline.geometry.tensors import Shard
from refit.stages.backends.weights.sources import Patterns
from refit.stages.engines.loader.mirror import MirrorEngine
from refit.stages.trainers.adapter import calling_object, metrics_of

try:
    from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
except ImportError as error:
    raise ConfigError(f"The verl back end needs verl 0.9 ({error}). Install it: pip install verl") from None

_NARROW = {"bfloat16": torch.bfloat16, "bf16": torch.bfloat16, "float16": torch.float16, "fp16": torch.float16}
_ROUTERS = Patterns("routers", ["*.gate.weight", "*router*"])


@CheckpointEngineRegistry.register("refit")
class RefitCheckpointEngine(CheckpointEngine):
    """The actor ranks publish a share each. Each rollout worker patches a host copy, and hands verl whole tensors.

    Args:
        uri: with `overrides`, the settings of `refit.publisher` and `refit.subscriber`. Both ends get the same ones.
        share: false makes the first actor rank publish everything.
        publish_timeout_s: how long a rollout worker waits for the actors to gather and upload a version.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        uri: str | None = None,
        overrides: Sequence[Override] | Mapping[str, Any] = (),
        share: bool = True,
        publish_timeout_s: float = 3600,
    ) -> None:
        if isinstance(overrides, str):
            raise ConfigError(f"engine_kwargs.refit.overrides is {overrides!r}; it must be a list or a mapping.")
        self.is_master, self.share = is_master, share
        self.publish_timeout_s = seconds("engine_kwargs.refit.publish_timeout_s", publish_timeout_s)
        given = [overrides] if isinstance(overrides, Mapping) else overrides
        self.overrides = [*([f"uri={uri}"] if uri else []), *as_strings(given)]
        if not self.overrides:
            raise ConfigError(
                "The refit back end needs a store: set rollout.checkpoint_engine.engine_kwargs.refit.uri."
            )
        worker = calling_object("rollout_config")  # there is one on the rollout's side only
        self._dtype: str | None = worker and str(worker.rollout_config.dtype)
        self._sync, self._actors = "", 1
        self._publisher: Any = None
        self._subscriber: Any = None
        self._tensors: dict[str, torch.Tensor] = {}

    def prepare(self) -> dict[str, Any]:
        return {"dtype": self._dtype}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """Both ends start at once and a step can repeat after a restart, so they agree on a new name for each sync."""
        dtype = next(filter(None, (worker.get("dtype") for worker in metadata[actor_wg_world_size:])), None)
        agreed = {"sync": uuid.uuid4().hex[:8], "dtype": dtype, "actors": actor_wg_world_size}
        actors, rollouts = (
            {key: [value] * size for key, value in agreed.items()} for size in (actor_wg_world_size, rollout_world_size)
        )
        return actors, rollouts

    def init_process_group(self, sync: str, dtype: str | None = None, actors: int = 1) -> None:
        self._sync, self._dtype, self._actors = sync, dtype, actors

    def finalize(self) -> None:
        """verl calls this after every sync. Both ends keep their copy, since the next delta is against it."""

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> dict[str, float]:
        together = self.share and dist.is_initialized() and dist.get_world_size() == self._actors > 1
        remaining = _share_of(weights) if together else iter(weights)
        try:
            if not (together or self.is_master):
                return {}
            if self._publisher is None:
                self._publisher = refit.publisher(*self.overrides, group=None if together else refit.ALONE)
            staged = self._publisher.stage(self._narrowed(remaining), version=self._version(global_steps))
        finally:
            deque(remaining, maxlen=0)  # each tensor is a collective of all actor ranks
        try:
            report = await asyncio.to_thread(staged.publish)
        except Exception:
            staged.discard()  # verl never retries a sync, and the next must not be refused
            raise
        return metrics_of(report) if self.is_master else {}

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """Every tensor, changed or not: verl may have freed the engine's weights since the last sync."""
        if self._subscriber is None:
            self._subscriber = refit.subscriber(MirrorEngine(self._tensors.update), *self.overrides, group=refit.ALONE)
        await asyncio.to_thread(self._receive, self._version(global_steps))
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
        # SGLang fuses latent attention's two down projections only if they come in one of verl's buckets.
        for name in sorted(self._tensors, key=lambda name: name.replace(".q_a_proj.", ".kv_a_proj_with_mqa.q.")):
            yield name, self._tensors[name].to(device, copy=True)

    def _receive(self, version: str) -> None:
        """verl starts both ends at once, and `timeout_s` is too short for gathering and uploading a large model."""
        deadline = time.monotonic() + self.publish_timeout_s
        while True:
            try:
                self._subscriber.sync(version)
                return
            except DeadlineError:
                if time.monotonic() > deadline:
                    raise

    def _narrowed(self, pairs: Iterator[tuple[str, torch.Tensor]]) -> Iterator[object]:
        """Mark fp32 master weights for a cast to the rollout's dtype, unless the user has chosen how to cast.

        Vectors and routers stay exact: they are small, and some engines keep them in fp32.
        """
        keys = {override.partition("=")[0].lstrip("+") for override in self.overrides}
        user_chose = bool(keys & {"capture.dtype", "capture.keep"})
        for name, tensor in pairs:
            is_master_weight = tensor.dtype == torch.float32 and tensor.ndim > 1 and name.endswith(("weight", "_proj"))
            if user_chose or not is_master_weight or _ROUTERS[name]:
                yield name, tensor
            elif self._dtype is None:
                raise ConfigError(
                    f"{name!r} is in float32, and no rollout worker of verl has told the dtype that it serves. "
                    "Add capture.dtype=bfloat16, or capture.dtype=null for no cast, to engine_kwargs.refit.overrides."
                )
            else:
                yield Shard(name, tensor, dtype=_NARROW.get(self._dtype))

    def _version(self, step: int | None) -> str:
        return self._sync if step is None else f"step-{step}-{self._sync}"


def _share_of(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """verl gives every actor rank every tensor. Each goes to the rank that has taken the fewest bytes so far."""
    taken, seen = [0] * dist.get_world_size(), xxhash.xxh3_64()
    for name, tensor in weights:
        owner = taken.index(min(taken))
        taken[owner] += tensor.nbytes
        seen.update(f"{name} {tensor.nbytes}\n".encode())
        if owner == dist.get_rank():
            yield name, tensor
    everyone: list[int | None] = [None] * len(taken)
    dist.all_gather_object(everyone, seen.intdigest())
    if len(set(everyone)) > 1:
        raise WeightsError(
            "verl gave the actor ranks different tensors, so they cannot share the publishing. No version was made. "
            "Set rollout.checkpoint_engine.engine_kwargs.refit.share=false."
        )
