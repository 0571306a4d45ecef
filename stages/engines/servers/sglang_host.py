"""One SGLang rank's model, with SGLang's own ways to reload it and to recompute what it derives from the weights."""

import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from refit.pipeline.errors import ConfigError
from refit.stages.backends.weights.checkpoints import already_here
from refit.stages.backends.weights.copies import Kind
from refit.stages.engines.loader.host import Host, free_device_bytes
from refit.stages.engines.loader.layouts import dressed, keeps_layout
from refit.stages.engines.servers.protocol import importing

with importing("SGLang"):
    from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
    from sglang.srt.model_executor.model_runner_components import weight_updater
    from sglang.srt.model_loader import loader
    from sglang.srt.model_loader.utils import set_default_torch_dtype

_IMAGE_CACHE_HOME = "sglang.srt.managers.mm_schedule"
_MOST_REPLACED = 1 / 8  # of a module's bytes: room for its scales, and not for its weights

Built = Mapping[nn.Module, Mapping[str, torch.Tensor]]  # each module's parameters before any loading, with no memory


class SglangHost(Host):
    """`drafts` has the model runners of speculative decoding, which are updated too."""

    name = "SGLang"

    def __init__(self, runner: Any, built: Built, drafts: Sequence[Any] = ()) -> None:
        if refusal := _refusal(runner):
            raise ConfigError(refusal)
        config, arguments = runner.model_config, runner.server_args
        self.model = runner.model
        self.device = torch.device("cpu") if runner.device == "cpu" else torch.device(runner.device, runner.gpu_id)
        self.checkpoint = already_here(config.model_path, config.revision)
        self.local_ranks = max(1, arguments.tp_size * arguments.pp_size // arguments.nnodes)
        self._updater, self._dtype, self._built = runner.weight_updater, config.dtype, built
        self._methods = dict(loader._modules_with_quant_method(self.model))
        self._drafts = [SglangHost(draft, built) for draft in drafts]

    def drafts(self) -> Sequence[Host]:
        return self._drafts

    def processes(self, module: nn.Module) -> bool:
        return module in self._methods

    def transforms(self, module: nn.Module) -> str | None:
        method = self._methods.get(module)
        if method is None or "Unquantized" in type(method).__name__ or getattr(method, "block_quant", False):
            return None
        return f"it is quantised ({type(method).__name__})"

    def unprocessed(self, module: nn.Module) -> Mapping[str, torch.Tensor]:
        """Those that SGLang's loader could no longer load, as the plug-in saw them when the model was built."""
        built, now = self._built.get(module, {}), module._parameters
        return {name: tensor for name, tensor in built.items() if not _loads_alike(tensor, now.get(name))}

    def post_process(self, spare: nn.Module) -> None:
        spare.quant_method.process_weights_after_loading(spare)  # type: ignore[union-attr, operator]

    def cannot_reload(self, kinds: Mapping[str, Kind], modules: Sequence[nn.Module], failure: str | None) -> str | None:
        """Post-processing may leave parameters that the loader cannot take. Refit can stand in only for small ones."""
        advice = "Start it from a checkpoint that `refit pull` made, with no --quantization, or with other kernels"
        advice += " (--fp8-gemm-backend triton, --moe-runner-backend triton)."
        if failure and "raised" in failure and not re.search("NotImplementedError|[Mm]eta", failure):
            return f"its loader would raise in the pause too. {advice}"
        for layer in self._layers(modules):
            if (replaced := self.unprocessed(layer)) and not _restores(self._methods[layer]):
                size, built = (sum(t.nbytes for t in each.values()) for each in (replaced, self._built[layer]))
                if size > _MOST_REPLACED * built or not replaced.keys() <= dict(layer.named_parameters()).keys():
                    return f"its loader can no longer load the {min(replaced)!r} of a {type(layer).__name__}. {advice}"
        return None

    def lacks_memory(self, modules: Sequence[nn.Module], paused: bool) -> str | None:
        sizes = (sum(weight.nbytes for weight in layer.parameters(False)) for layer in self._layers(modules))
        needed = 2 * max(sizes, default=0)
        if needed <= (free := free_device_bytes(self.device)):
            return None
        return (
            f"that takes about {needed / 1e9:.2g} GB of device memory, and {free / 1e9:.2g} GB are free. Start SGLang "
            "with a lower --mem-fraction-static."
        )

    def _layers(self, modules: Sequence[nn.Module]) -> list[nn.Module]:
        return [layer for module in modules for layer in module.modules() if layer in self._methods]

    @contextmanager
    def _as_built(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Load into new parameters, and copy the results to the old ones, whose addresses CUDA graphs have."""
        kept = []
        for module in self._layers(modules):
            for name, built in self.unprocessed(module).items():
                kept.append((module, name, module._parameters[name]))
                module._parameters[name] = dressed(torch.zeros_like(built.data, device=self.device), built)  # type: ignore[assignment]
        try:
            yield
            for module, name, parameter in kept:
                parameter.data.copy_(module._parameters[name])  # type: ignore[union-attr, arg-type]
        finally:
            for module, name, parameter in kept:
                module._parameters[name] = parameter

    def reload(self, weights: Iterator[tuple[str, torch.Tensor]], modules: Sequence[nn.Module]) -> None:
        self._reload(self.model, weights, modules)

    def rehearse_reload(self, empty: nn.Module) -> None:
        self._reload(empty, iter(()), [empty])

    def _reload(self, model: Any, weights: Iterator[tuple[str, torch.Tensor]], modules: Sequence[nn.Module]) -> None:
        """SGLang's update session undoes and redoes the post-processing of whatever it takes for the model."""
        part = model if model in modules else nn.ModuleList(modules)
        updater = replace(self._updater, get_model=lambda: part)
        with self._scope(), ExitStack() as stack:
            updater.begin_weight_update()
            stack.enter_context(self._as_built(modules))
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


def _refusal(runner: Any) -> str | None:
    """Why SGLang itself would not let this model's weights be written. Only 1.0 has a public way to ask."""
    updater = runner.weight_updater
    if hasattr(updater, "load_rejection"):
        return updater.load_rejection("refit follow")
    updater._assert_weight_cache_inactive("refit follow")
    return weight_updater._unsupported_derived_weight_cache_error(runner.model)


def _loads_alike(built: torch.Tensor, now: torch.Tensor | None) -> bool:
    return (
        now is not None
        and keeps_layout(built, now)
        and hasattr(now, "weight_loader") >= hasattr(built, "weight_loader")
    )


def _restores(method: Any) -> bool:
    name = "restore_weights_before_loading"
    return getattr(type(method), name, None) not in (None, getattr(QuantizeMethodBase, name, None))
