"""The weight-transfer back end "refit", for those who drive vLLM through its own update routes. It runs in workers."""

from dataclasses import dataclass, field
from typing import Any

from refit.stages.engines.servers.protocol import importing
from refit.stages.engines.servers.vllm import rank_of, worker_with

with importing("vLLM"):
    from vllm.distributed.weight_transfer import base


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

    def __init__(self, config: Any, vllm_config: Any, device: Any, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        self._vllm_config = vllm_config
        self._overrides: list[str] = []

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._overrides = init_info.overrides

    def start_weight_update(self) -> None:
        """Nothing to do: an install is one transaction."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))  # the base class then needs an accelerator

    def receive_weights(self, update_info: UpdateInfo) -> None:
        rank_of(worker_with(self._vllm_config)).sync(self._overrides, update_info.version)

    def finish_weight_update(self) -> None:
        """Nothing to do: an install is one transaction."""

    def shutdown(self) -> None:
        """Nothing to do: the subscriber is closed with the worker."""
