"""The weight-transfer back end "refit". It runs in each of vLLM's workers."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import vllm

from refit.pipeline.errors import ConfigError
from refit.stages.engines.servers.rank import ServerRank
from refit.stages.engines.servers.releases import unsupported
from refit.stages.weights.locations import already_here

try:
    from vllm.config import set_current_vllm_config
    from vllm.distributed.weight_transfer import base
    from vllm.model_executor.layers.attention import is_deferred_attention_layer
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
    from vllm.v1.worker.worker_base import WorkerBase
except ImportError as error:
    raise unsupported("vLLM", vllm.__version__, error) from error


class VllmHost:
    def __init__(self, model: Any, config: Any) -> None:
        self.model, self.config = model, config
        self.checkpoint = already_here(config.model_config.model, config.model_config.revision)
        self.transforms = None
        if config.quant_config is not None:
            self.transforms = f"it is quantised ({config.quant_config.get_name()})"
        elif hasattr(model, "process_weights_after_loading"):
            self.transforms = f"{type(model).__name__} has a step of its own after loading"
        self._attention = [layer for layer in model.modules() if is_deferred_attention_layer(layer)]
        self._heads = [
            layer
            for layer in model.modules()
            if isinstance(getattr(layer, "quant_method", None), UnquantizedEmbeddingMethod)
        ]

    def reload(self, weights: Iterator[tuple[str, torch.Tensor]]) -> None:
        with set_current_vllm_config(self.config), torch.no_grad():
            initialize_layerwise_reload(self.model)
            try:
                self.model.load_weights(weights)
            finally:  # else layers stay on the meta device, and the old weights cannot be put back
                finalize_layerwise_reload(self.model, self.config.model_config)

    def rederive(self) -> None:
        with set_current_vllm_config(self.config), torch.no_grad():
            for layer in self._heads:  # on a CPU, a packed copy is kept beside the weight
                layer.quant_method.process_weights_after_loading(layer)
            for layer in self._attention:  # MLA keeps its projections in a second form
                layer.process_weights_after_loading(self.config.model_config.dtype)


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
