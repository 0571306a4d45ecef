"""verl's real manager, registry and rollout worker, on Ray."""

import asyncio

import pytest
import ray
import torch
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

from refit.pipeline.errors import ConfigError
from refit.pipeline.launch.ray import private_ray
from refit.stages.trainers.verl import RefitCheckpointEngine
from tests.peers.trainers.verl_workers import Actor, Replica, Rollout


def test_verls_manager_moves_deltas_exactly_also_when_a_step_repeats(tmp_path):
    config = CheckpointEngineConfig(
        backend="refit",
        custom_backend_module="refit.stages.trainers.verl",
        engine_kwargs={"refit": {"uri": str(tmp_path / "history"), "overrides": ["timeout_s=120"]}},
    )
    random = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(256, 256, generator=random).bfloat16() for name in ("changing", "frozen")}
    with private_ray():
        remote_actor = ray.remote(num_cpus=0)(Actor)
        actor = remote_actor.remote(config, str(tmp_path / "actors"))
        rollout_config = RolloutConfig(name="vllm", checkpoint_engine=config)
        rollout = ray.remote(num_cpus=0)(Rollout).remote(rollout_config, str(tmp_path / "rollouts"))
        actors = RayWorkerGroup(worker_handles=[actor], ray_cls_with_init=RayClassWithInitArgs(remote_actor))
        manager = CheckpointEngineManager(config, actors, [Replica(rollout)])
        sent = []
        for step in (None, 1, 2, 2):
            weights["changing"][len(sent)] += 1
            ray.get(actor.hold.remote(weights))
            sent.append(manager.update_weights(step)["refit/wire_bytes"])
            torch.testing.assert_close(ray.get(rollout.held.remote()), weights, rtol=0, atol=0)
    assert max(sent[1:]) < sent[0] / 20


def test_other_actor_ranks_drain_their_collectives_and_publish_nothing(tmp_path):
    weights = iter([("a", torch.ones(2)), ("b", torch.ones(2))])
    asyncio.run(RefitCheckpointEngine(1 << 20, is_master=False, uri=str(tmp_path)).send_weights(weights, 1))
    assert next(weights, None) is None and not any(tmp_path.iterdir())


def test_a_missing_uri_is_named_when_the_worker_starts():
    with pytest.raises(ConfigError, match=r"engine_kwargs\.refit\.uri"):
        RefitCheckpointEngine(1 << 20)
