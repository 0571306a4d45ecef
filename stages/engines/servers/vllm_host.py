"""One vLLM worker's model, with vLLM's own ways to reload it and to recompute what it derives from the weights."""

from collections.abc import Iterator
from typing import Any

import torch

from refit.stages.engines.servers.releases import attention_hook_arguments, importing
from refit.stages.weights.locations import already_here

with importing("vLLM"):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import is_deferred_attention_layer
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload


class VllmHost:
    name = "vLLM"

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
        self._reload(self.model, weights)

    def rehearse_reload(self, stand_in: torch.nn.Module) -> None:
        self._reload(stand_in, iter(()))

    def _reload(self, model: Any, weights: Iterator[tuple[str, torch.Tensor]]) -> None:
        with set_current_vllm_config(self.config), torch.no_grad():
            initialize_layerwise_reload(model)
            try:
                model.load_weights(weights)
            finally:  # else layers stay on the meta device, and the old weights cannot be put back
                finalize_layerwise_reload(model, self.config.model_config)

    def rederive(self) -> None:
        with set_current_vllm_config(self.config), torch.no_grad():
            for layer in self._heads:  # on a CPU, a packed copy is kept beside the weight
                layer.quant_method.process_weights_after_loading(layer)
            for layer in self._attention:  # MLA keeps its projections in a second form
                layer.process_weights_after_loading(*attention_hook_arguments(layer, self.config))
