"""ModelExpress 0.7.0's real S3 clients on a CPU, for tests and benchmarks.

Only the receiver's last step, loading the rebuilt checkpoint into a GPU engine, is replaced. The S3 endpoint and keys
come from the AWS variables, and `MX_*` settings from the environment.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

os.environ["MX_AUTH_TOKEN_PATH"] = os.devnull  # never send a cluster's token
os.environ.pop("MODEL_EXPRESS_URL", None)

import grpc
import modelexpress_rl as mx
import torch
import torch.distributed as dist
from modelexpress_rl import envs
from modelexpress_rl.inference.engines.sglang.installer import _SglangInstaller
from safetensors.torch import load_file

S3 = mx.ObjectStorageType.S3
Format, State = mx.WeightPayloadFormat, mx.WeightVersionState


@dataclass(frozen=True)
class Setup:
    address: str  # of a RefitService
    uri: str
    seed: Path
    model: str
    seed_id: str = "v0"

    def storage(self) -> dict[str, str]:
        return {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "region_name": "us-east-1"}


class Closing:
    stack: ExitStack

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        self.stack.close()


class Orchestrator(Closing):
    """Creates the records of versions, the seed's first."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.stack = setup, ExitStack()
        self.client = self.stack.enter_context(mx.ModelExpressControlClient.connect(server_url=setup.address))
        try:
            self.client.get_weight_version(setup.seed_id)
        except grpc.RpcError:
            self._create(setup.seed_id, Format.FULL_TENSOR, None, State.READY, setup.seed_id)

    def create(self, uid: str | None, base: str | None, folder: str | None = None) -> str:
        """A delta on `base`, or a whole checkpoint, in `folder` of the prefix. With no `uid` the server names it."""
        kind = Format.XOR_DELTA if base else Format.FULL_HF_CHECKPOINT
        return self._create(uid, kind, base, State.STAGING, folder or uid)

    def ready(self, uid: str) -> None:
        self.client.update_weight_version_state(uid, State.READY)

    def _create(self, uid, kind, base, state, folder) -> str:
        return self.client.create_weight_version(
            model_name=self.setup.model,
            idempotency_key=folder,
            uid=uid,
            payload_format=kind,
            base_version_id=base,
            object_storage=mx.ObjectStorageSource(S3, f"{self.setup.uri}/{folder}/model.safetensors.index.json"),
            state=state,
        ).version_id


class Trainer(Closing):
    """One trainer rank, which owns the tensors in `weights`. Alone unless torch.distributed is initialised."""

    def __init__(self, setup: Setup, weights: Mapping[str, torch.Tensor]) -> None:
        self.stack = ExitStack()
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            self.stack.callback(dist.destroy_process_group)
        config = mx.ModelExpressTrainerConfig(
            model_name=setup.model,
            server_url=setup.address,
            staging_mode=mx.TrainerStagingMode.WRITE_TO_STORAGE,
            payload_format=Format.XOR_DELTA,
            object_storage=mx.ObjectStorageConfig(S3, setup.uri, setup.seed_id, setup.seed, **setup.storage()),
        )
        self.client = self.stack.enter_context(mx.ModelExpressTrainerClient.initialize(config))
        self.client.prepare_delta_base(hf_tensor_iter=buckets(weights))

    def stage(self, uid: str, weights: Mapping[str, torch.Tensor]):
        """`.publish()` on the result uploads it; `self.client.pop_metrics()` then has its bytes."""
        return self.client.stage_shard(version=mx.WeightVersionRef(uid), hf_tensor_iter=buckets(weights))


class Generator(Closing):
    """A receiver. `load` stands for the engine's reload, and gets the folder of the rebuilt checkpoint."""

    def __init__(self, setup: Setup, cache: Path, load: Callable[[Path], object] = lambda _: None) -> None:
        self.stack, self.folder, self._load = ExitStack(), setup.seed, load
        runner = SimpleNamespace(model_config=SimpleNamespace(model_path=setup.model))
        config = mx.ModelExpressGeneratorConfig(
            engine_context=mx.SglangGeneratorContext(model_runner=runner),
            model_name=setup.model,
            server_url=setup.address,
            object_storage=mx.ObjectStorageGeneratorConfig(S3, setup.seed_id, setup.seed, cache, **setup.storage()),
        )
        self.client = self.stack.enter_context(mx.ModelExpressGeneratorClient.initialize(config))

    def stage(self, uid: str):
        return self.client.stage_weight(version=mx.WeightVersionRef(uid))

    def install(self, staged) -> None:
        def load(_, ready) -> None:
            self.folder = Path(ready.path)
            self._load(self.folder)

        with patch.object(_SglangInstaller, "_install_checkpoint", load):
            self.client.apply_weight(staged)
        staged.release()

    def sync(self, uid: str) -> dict[str, torch.Tensor]:
        """The tensors that it gave its engine."""
        self.install(self.stage(uid))
        files = sorted(self.folder.glob("*.safetensors"))
        return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def buckets(weights: Mapping[str, torch.Tensor]) -> Iterable[list[tuple[str, torch.Tensor]]]:
    made, room = [], 0
    for name, tensor in weights.items():
        if not made or tensor.nbytes > room:
            made.append([])
            room = envs.MX_REFIT_DELTA_BUCKET_BYTES
        made[-1].append((name, tensor))
        room -= tensor.nbytes
    return made
