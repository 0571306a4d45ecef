"""verl workers with no GPU: an actor that yields given weights, and verl's own rollout worker before a plain dict."""

import os

import torch
from verl.checkpoint_engine import CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.import_utils import import_external_libs


def alone(store_file: str) -> None:
    os.environ.update(WORLD_SIZE="1", RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ["DIST_INIT_METHOD"] = f"file://{store_file}"


class Actor(Worker):
    """Builds and calls the engine as verl's ActorRolloutRefWorker does."""

    def __init__(self, config, store_file: str) -> None:
        alone(store_file)
        super().__init__()
        import_external_libs(config.custom_backend_module)
        options = config.engine_kwargs[config.backend]
        self.engine = CheckpointEngineRegistry.new(config.backend, is_master=True, bucket_size=1 << 20, **options)
        self.weights = {}

    def hold(self, weights) -> None:
        self.weights = weights

    def _through_one_buffer(self):
        buffer = torch.empty(max(tensor.numel() for tensor in self.weights.values()))
        for name, tensor in self.weights.items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode=None):
        return await self.engine.send_weights(self._through_one_buffer(), global_steps=global_steps)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.engine, method)(*args, **kwargs)


class Server:
    """Forgets its weights before each update, as an engine that was put to sleep does."""

    async def update_weights(self, weights, global_steps=None, wire_format=None):
        assert wire_format == "named_tensors"
        self.weights = {name: tensor async for name, tensor in weights}


class Rollout(CheckpointEngineWorker):
    def __init__(self, config, store_file: str) -> None:
        alone(store_file)
        super().__init__(config, None, server_adapter=Server())

    def held(self):
        return self.server_adapter.weights


class Replica:
    def __init__(self, worker) -> None:
        self.workers = [worker]

    async def abort_all_requests(self, reject_request=False): ...

    async def release_kv_cache(self): ...

    async def resume_kv_cache(self): ...

    async def resume_generation(self): ...
