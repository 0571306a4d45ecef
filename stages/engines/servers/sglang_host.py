"""One SGLang rank's model, with SGLang's own ways to reload it and to recompute what it derives from the weights."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from refit.pipeline.errors import ConfigError
from refit.stages.backends.weights.checkpoints import already_here
from refit.stages.engines.loader.host import Host
from refit.stages.engines.servers.protocol import importing, sglang_refusal

with importing("SGLang"):
    from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
    from sglang.srt.model_loader import loader
    from sglang.srt.model_loader.utils import set_default_torch_dtype

_IMAGE_CACHE_HOME = "sglang.srt.managers.mm_schedule"


class SglangHost(Host):
    """`drafts` has the model runners of speculative decoding, which are updated too."""

    name = "SGLang"

    def __init__(self, runner: Any, drafts: Sequence[Any] = ()) -> None:
        if refusal := sglang_refusal(runner):
            raise ConfigError(refusal)
        config, arguments = runner.model_config, runner.server_args
        self.model = runner.model
        self.device = torch.device("cpu") if runner.device == "cpu" else torch.device(runner.device, runner.gpu_id)
        self.checkpoint = already_here(config.model_path, config.revision)
        self.local_ranks = max(1, arguments.tp_size * arguments.pp_size // arguments.nnodes)
        self._updater, self._dtype = runner.weight_updater, config.dtype
        self._methods = dict(loader._modules_with_quant_method(self.model))
        self._drafts = [SglangHost(draft) for draft in drafts]

    def drafts(self) -> Sequence[Host]:
        return self._drafts

    def processes(self, module: nn.Module) -> bool:
        return module in self._methods

    def transforms(self, module: nn.Module) -> str | None:
        method = self._methods.get(module)
        if method is None or "Unquantized" in type(method).__name__ or getattr(method, "block_quant", False):
            return None
        return f"it is quantised ({type(method).__name__})"

    def cannot_reload(self, failure: str) -> bool:
        """Some post-processing replaces a parameter with one that has no loader, and nothing puts that back."""
        return "no attribute 'weight_loader'" in failure and not any(
            _restores(method) and not all(hasattr(each, "weight_loader") for each in module.parameters(False))
            for module, method in self._methods.items()
        )

    def reload(self, weights: Iterator[tuple[str, torch.Tensor]], modules: Sequence[nn.Module]) -> None:
        self._reload(self.model, weights, modules)

    def rehearse_reload(self, empty: nn.Module) -> None:
        self._reload(empty, iter(()), [empty])

    def _reload(self, model: Any, weights: Iterator[tuple[str, torch.Tensor]], modules: Sequence[nn.Module]) -> None:
        """SGLang's update session undoes and redoes the post-processing of whatever it takes for the model."""
        part = model if model in modules else nn.ModuleList(modules)
        updater = replace(self._updater, get_model=lambda: part)
        with self._scope():
            updater.begin_weight_update()
            try:
                if part is model:
                    loader.DefaultModelLoader.load_weights_only(model, weights, self.device)
                else:
                    model.load_weights(weights)
            finally:
                incomplete = updater.end_weight_update(run_post_load=False)
        if incomplete:
            raise RuntimeError(incomplete)

    def rederive(self, plain: Collection[nn.Module]) -> None:
        with self._scope():
            for module, method in self._methods.items():
                if module in plain:
                    method.process_weights_after_loading(module)
        # Embeddings of images are cached by the image's hash alone, and SGLang's own flush may leave them.
        if (images := getattr(sys.modules.get(_IMAGE_CACHE_HOME), "embedding_cache", None)) is not None:
            images.clear()

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with (
            set_default_torch_dtype(self._dtype),
            getattr(self._updater, "weight_scope", nullcontext)(),
            torch.no_grad(),
        ):
            yield


def _restores(method: Any) -> bool:
    name = "restore_weights_before_loading"
    return getattr(type(method), name, None) not in (None, getattr(QuantizeMethodBase, name, None))
