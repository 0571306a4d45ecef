"""One SGLang rank's model, with SGLang's own ways to reload it and to recompute what it derives from the weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from refit.pipeline.errors import ConfigError
from refit.stages.engines.servers.releases import importing, sglang_refusal
from refit.stages.weights.locations import already_here

with importing("SGLang"):
    from sglang.srt.model_loader import loader
    from sglang.srt.model_loader.utils import set_default_torch_dtype
    from sglang.srt.runtime_context import get_parallel


class SglangHost:
    name = "SGLang"

    def __init__(self, runner: Any) -> None:
        parallel, config, args = get_parallel(), runner.model_config, runner.server_args
        if parallel.dp_size > 1 or parallel.pp_size > 1 or args.enable_eplb or args.enable_lora:
            raise ConfigError(
                "Refit cannot follow an SGLang server with data or pipeline parallelism, expert load balancing or "
                "LoRA adapters. Run one plain server, and one `refit follow`, for each replica."
            )
        if refusal := sglang_refusal(runner):
            raise ConfigError(refusal)
        self.model = runner.model
        self.device = torch.device("cpu") if runner.device == "cpu" else torch.device(runner.device, runner.gpu_id)
        self.checkpoint = already_here(config.model_path, config.revision)
        self.transforms = f"it is quantised ({config.quantization})" if config.quantization else None
        self._updater, self._dtype = runner.weight_updater, config.dtype
        self._methods = list(loader._modules_with_quant_method(self.model))

    def reload(self, weights: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._reload(self._updater, weights)

    def rehearse_reload(self, stand_in: torch.nn.Module) -> None:
        self._reload(replace(self._updater, get_model=lambda: stand_in), iter(()))

    def _reload(self, updater: Any, weights: Iterator[tuple[str, torch.Tensor]]) -> None:
        with set_default_torch_dtype(self._dtype):
            updater.begin_weight_update()
            try:
                loader.DefaultModelLoader.load_weights_only(updater.get_model(), weights, self.device)
            finally:
                incomplete = updater.end_weight_update(run_post_load=False)
        if incomplete:
            raise RuntimeError(incomplete)

    def rederive(self) -> None:
        """What SGLang does after weights have been written over RDMA, less its walk over the model."""
        with set_default_torch_dtype(self._dtype):
            loader.post_load_weights(self.model)
            for module, method in self._methods:
                method.process_weights_after_loading(module)
