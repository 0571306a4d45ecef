"""verl's real manager, registry and rollout worker, on Ray."""

import asyncio

import pytest
import ray
import torch
import torch.distributed as dist
import yaml
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

from refit.pipeline.config.build import open_history
from refit.pipeline.config.compose import compose
from refit.pipeline.errors import ConfigError, DeadlineError, WeightsError
from refit.pipeline.launch.ray import private_ray
from refit.stages.trainers.verl import RefitCheckpointEngine
from tests.peers.trainers.verl_workers import Actor, Replica, Rollout
from tests.stages.trainers.guides import blocks
from tests.stages.weights.ranks import on_ranks


def test_verls_manager_moves_deltas_in_the_rollouts_dtype_also_when_a_step_repeats(tmp_path):
    settings = yaml.safe_load(blocks("verl.md", "yaml")[0].replace("s3://bucket/run1", str(tmp_path / "history")))
    config = CheckpointEngineConfig(**settings["actor_rollout_ref"]["rollout"]["checkpoint_engine"])
    random = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(256, 256, generator=random) for name in ("changing.weight", "frozen.weight")}
    exact = {"norm.weight": torch.randn(8, generator=random), "mlp.gate.weight": torch.randn(2, 8, generator=random)}
    with private_ray():
        remote_actor = ray.remote(num_cpus=0)(Actor)
        actor = remote_actor.remote(config, str(tmp_path / "actors"))
        rollout_config = RolloutConfig(name="vllm", dtype="float16", checkpoint_engine=config)
        rollout = ray.remote(num_cpus=0)(Rollout).remote(rollout_config, str(tmp_path / "rollouts"))
        actors = RayWorkerGroup(worker_handles=[actor], ray_cls_with_init=RayClassWithInitArgs(remote_actor))
        manager = CheckpointEngineManager(config, actors, [Replica(rollout)])
        sent = []
        for step in (None, 1, 2, 2):
            weights["frozen.weight"] *= 1 + 2**-20  # every master weight moves, but hardly any by a step of float16
            weights["changing.weight"][len(sent)] += 1
            ray.get(actor.hold.remote(weights | exact))
            sent.append(manager.update_weights(step)["refit/wire_bytes"])
            expected = {name: value.half() for name, value in weights.items()} | exact
            torch.testing.assert_close(ray.get(rollout.held.remote()), expected, rtol=0, atol=0)
    assert max(sent[1:]) < sent[0] / 20


def tensors(step):
    return {f"layer{number}": torch.full((64 * (number + 1),), step + number / 8) for number in range(6)}


def send_as_one_of_the_actors(uri):
    """Two steps, with a sync between them at which one rank is given a tensor less."""
    engine = RefitCheckpointEngine(1 << 20, is_master=dist.get_rank() == 0, uri=uri)
    engine.init_process_group("same", actors=dist.get_world_size())
    asyncio.run(engine.send_weights(tensors(1).items(), 1))
    with pytest.raises(WeightsError, match="share=false"):
        asyncio.run(engine.send_weights(list(tensors(9).items())[: 6 - dist.get_rank()], 9))
    return asyncio.run(engine.send_weights(tensors(2).items(), 2))


def test_each_actor_rank_publishes_a_share(tmp_path):
    async def receive():
        engine = RefitCheckpointEngine(1 << 20, uri=str(tmp_path))
        engine.init_process_group("same")
        return {name: tensor async for name, tensor in engine.receive_weights(2)}

    first, second = on_ranks(2, send_as_one_of_the_actors, str(tmp_path))
    assert first["refit/changed_share"] == 1 and second == {}
    torch.testing.assert_close(asyncio.run(receive()), tensors(2), rtol=0, atol=0)
    with open_history(compose([f"uri={tmp_path}"])) as session:
        parts = session.history.manifest(session.history.newest()).parts
    assert [len(part.objects) > 0 for part in parts] == [True, True]


def test_a_rollout_worker_outwaits_an_upload_that_is_longer_than_timeout_s(tmp_path):
    async def sync(publish_timeout_s, step):
        options = {"uri": str(tmp_path), "overrides": {"timeout_s": 0.5}, "publish_timeout_s": publish_timeout_s}
        rollout, actor = RefitCheckpointEngine(1 << 20, **options), RefitCheckpointEngine(1 << 20, True, str(tmp_path))
        first = asyncio.ensure_future(anext(rollout.receive_weights(step)))
        await asyncio.wait([first], timeout=1.5)
        await actor.send_weights(tensors(step).items(), step)
        return await first

    assert asyncio.run(sync(60, 1))[0] == "layer0"
    with pytest.raises(DeadlineError):
        asyncio.run(sync(0.1, 2))


def test_other_actor_ranks_drain_their_collectives_and_publish_nothing(tmp_path):
    weights = iter([("a", torch.ones(2)), ("b", torch.ones(2))])
    asyncio.run(RefitCheckpointEngine(1 << 20, is_master=False, uri=str(tmp_path)).send_weights(weights, 1))
    assert next(weights, None) is None and not any(tmp_path.iterdir())


def test_a_missing_uri_is_named_when_the_worker_starts():
    with pytest.raises(ConfigError, match=r"engine_kwargs\.refit\.uri"):
        RefitCheckpointEngine(1 << 20)


def test_master_weights_are_not_sent_uncast_when_the_rollouts_dtype_is_unknown(tmp_path):
    engine = RefitCheckpointEngine(1 << 20, is_master=True, uri=str(tmp_path))
    with pytest.raises(ConfigError, match=r"capture\.dtype=bfloat16"):
        asyncio.run(engine.send_weights([("up.weight", torch.ones(2, 2))], 1))
