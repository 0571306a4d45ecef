"""The weight-transfer back end "refit". It runs in each of vLLM's workers."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from refit.pipeline.errors import ConfigError
from refit.stages.engines.servers.rank import ServerRank
from refit.stages.engines.servers.releases import importing
from refit.stages.engines.servers.vllm_host import VllmHost

with importing("vLLM"):
    from vllm.distributed.weight_transfer import base
    from vllm.v1.worker.worker_base import WorkerBase


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    overrides: list[str] = field(default_factory=list)


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: str | None = None


class RefitBackend(base.WeightTransferEngine):
    """vLLM's own update routes fetch and install in one call. `refit follow` stages first, through the `refit` RPC."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: torch.nn.Module) -> None:
        super().__init__(config, vllm_config, device, model)
        parallel = vllm_config.parallel_config
        if parallel.data_parallel_size > 1 or parallel.enable_eplb or vllm_config.lora_config:
            raise ConfigError(
                "Refit cannot follow a vLLM server with data parallelism, expert load balancing or LoRA adapters. "
                "Run one plain server, and one `refit follow`, for each replica."
            )
        self._worker = ServerRank(VllmHost(model, vllm_config), device)
        self._overrides: list[str] = []
        WorkerBase.refit = _rpc  # what --worker-extension-cls does, but that flag takes one class and may be in use

    def answer(self, request: str) -> dict[str, Any]:
        return self._worker.answer(json.loads(request))

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._overrides = init_info.overrides

    def start_weight_update(self) -> None:
        """Nothing to do: an install is one transaction."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))  # the base class then needs an accelerator

    def receive_weights(self, update_info: UpdateInfo) -> None:
        self._worker.sync(self._overrides, update_info.version)

    def finish_weight_update(self) -> None:
        """Nothing to do: an install is one transaction."""

    def shutdown(self) -> None:
        self._worker.close()


def _rpc(worker: Any, request: str) -> dict[str, Any]:
    return worker.weight_transfer_engine.answer(request)
