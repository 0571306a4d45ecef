"""One vLLM worker's model, with vLLM's own ways to reload it and to recompute what it derives from the weights."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from refit.pipeline.errors import ConfigError
from refit.stages.backends.weights.checkpoints import already_here
from refit.stages.backends.weights.copies import Kind
from refit.stages.engines.loader.host import Host, free_device_bytes, twin_of
from refit.stages.engines.loader.trace import trace
from refit.stages.engines.servers.protocol import importing

with importing("vLLM"):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import is_deferred_attention_layer
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
    from vllm.model_executor.model_loader import weight_utils
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
    from vllm.model_executor.model_loader.reload.meta import to_meta_tensor
    from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
    from vllm.model_executor.models.utils import AutoWeightsLoader
    from vllm.model_executor.utils import weights_already_processed

with suppress(ImportError):  # before 0.35 there is no such cache, and so no call of this
    from vllm.v1.worker.extensible_kv_cache import kv_cache_lent_for_weight_update

_RELOAD_LAYERS = 3  # vLLM reckons that a reload takes so many times the memory of the largest layer


class VllmHost(Host):
    name = "vLLM"

    def __init__(self, worker: Any, model: Any, model_config: Any) -> None:
        self.model, self.config, self._worker, self._model_config = model, worker.vllm_config, worker, model_config
        self.checkpoint = already_here(self._model_config.model, self._model_config.revision)
        self.local_ranks = self.config.parallel_config.local_world_size
        if self.config.lora_config and hasattr(AutoWeightsLoader, "_check_skipped_aliases"):
            # This check of 0.33, which 0.36 has dropped, takes a tied embedding inside a LoRA wrapper for missing.
            AutoWeightsLoader._check_skipped_aliases = lambda loader, loaded: None
        self._attention = [layer for layer in model.modules() if is_deferred_attention_layer(layer)]
        self._experts = [layer for layer in model.modules() if hasattr(_method(layer), "moe_quant_config")]
        self._heads = [layer for layer in model.modules() if isinstance(_method(layer), UnquantizedEmbeddingMethod)]
        _check_blocks(model)

    def drafts(self) -> Sequence[Host]:
        speculative = self.config.speculative_config
        draft = self._worker.get_draft_model() if speculative else None
        return [] if draft is None else [_DraftHost(self._worker, draft, speculative.draft_model_config)]

    def unprocessed(self, module: nn.Module) -> Mapping[str, torch.Tensor]:
        """vLLM has recorded them for its own reloads, which leave their loaders wrapped."""
        recorded = get_layerwise_info(module).restore_metadata[0] if _method(module) else {}
        found = {name: restore_layer_refs(to_meta_tensor(tensor), module) for name, tensor in recorded.items()}
        for tensor in found.values():
            if hasattr(tensor, "weight_loader"):
                tensor.weight_loader = inspect.unwrap(tensor.weight_loader, stop=_is_no_reload_wrapper)
        return found

    def processes(self, module: nn.Module) -> bool:
        return _method(module) is not None or hasattr(type(module), "process_weights_after_loading")

    def transforms(self, module: nn.Module) -> str | None:
        method = _method(module)
        if module is self.model and self.processes(module) and not hasattr(weight_utils, "finalize_model_weights"):
            return f"{type(module).__name__} has a step of its own after loading"
        if method is None or "Unquantized" in type(method).__name__ or is_deferred_attention_layer(module):
            return None
        # Block FP8 often stays as it came. Other schemes derive scales, which a write in place would leave stale.
        made = {name for name, tensor in module._parameters.items() if tensor is not None}
        made -= get_layerwise_info(module).restore_metadata[0].keys() | {"bias", "e_score_correction_bias"}
        if getattr(module, "weight_block_size", None) and not made:
            return None
        return f"it is quantised ({type(method).__name__})"

    def post_process(self, spare: nn.Module) -> None:
        if (method := _method(spare)) is None:
            raise NotImplementedError
        vars(spare).pop("_already_called_process_weights_after_loading", None)
        self._forget_kernel(method)
        with set_current_vllm_config(self.config):
            method.process_weights_after_loading(spare)

    def _forget_kernel(self, method: Any) -> None:
        if self.config.device_config.device_type == "cpu" and hasattr(method, "moe_kernel"):
            method.moe_kernel = None  # the CPU's experts are packed only while their kernel is first made

    def cannot_reload(self, kinds: Mapping[str, Kind], modules: Sequence[nn.Module], failure: str | None) -> str | None:
        """A layerwise reload sees only what passes through a parameter's loader. gpt-oss's experts do not."""
        twin, passed_by = twin_of(self.model, self.unprocessed), set()
        layers = {layer for module in modules for layer in module.modules() if _needs_weights(layer)}
        for (path, layer), stand_in in zip(self.model.named_modules(), twin.modules(), strict=True):
            for parameter in stand_in.parameters(False) if layer in layers else ():
                if hasattr(parameter, "weight_loader"):
                    passed_by.add(path)
                    parameter.weight_loader = _noting(parameter.weight_loader, partial(passed_by.discard, path))
        if failure or not passed_by or trace(self, kinds, twin).failure:
            return None
        advice = "Start it from a checkpoint, with --moe-backend triton."
        return f"its reload does not reach {min(passed_by)!r}. {advice}" if passed_by else None

    def lacks_memory(self, modules: Sequence[nn.Module], paused: bool) -> str | None:
        layers = (get_layerwise_info(layer).restore_metadata[0] for module in modules for layer in module.modules())
        needed = _RELOAD_LAYERS * max(sum(tensor.nbytes for tensor in layer.values()) for layer in layers)
        cache = self._kv_cache()
        free = free_device_bytes(next(self.model.parameters()).device, capped=cache is None)
        if cache is not None and (self._worker._kv_cache_reclaimable or not paused):
            free += cache.physical_bytes
        if needed <= free:
            return None
        return (
            f"that takes about {needed / 1e9:.2g} GB of device memory, and {free / 1e9:.2g} GB can be had. Start vLLM "
            "with a lower --gpu-memory-utilization"
            + (", or let the pause empty its KV cache (engine.flush=true)." if paused and cache is not None else ".")
        )

    def _kv_cache(self) -> Any:
        """The kind that takes all free memory, and can lend it; or None."""
        return getattr(self._worker.model_runner, "extensible_kv_cache", None)

    def reload(self, weights: Iterator[tuple[str, torch.Tensor]], modules: Sequence[nn.Module]) -> None:
        borrowed = nullcontext()
        if (cache := self._kv_cache()) is not None:
            part, reclaimable = nn.ModuleList(modules), self._worker._kv_cache_reclaimable
            borrowed = kv_cache_lent_for_weight_update(cache, part, reclaimable=reclaimable, fail_if_short=False)
        with borrowed:
            self._reload(self.model, weights, modules)

    def rehearse_reload(self, empty: nn.Module) -> None:
        self._reload(empty, iter(()), [empty])

    def _reload(self, model: Any, weights: Iterator[tuple[str, torch.Tensor]], modules: Sequence[nn.Module]) -> None:
        with set_current_vllm_config(self.config), torch.no_grad(), ExitStack() as finishing:
            for module in modules:  # a layer that is not finalised stays on the meta device, even if loading failed
                finishing.callback(finalize_layerwise_reload, module, self._model_config)
                initialize_layerwise_reload(module)
            layers = [layer for module in modules for layer in module.modules() if _method(layer)]
            for method in map(_method, layers):
                self._forget_kernel(method)
            model.load_weights(weights)
            if missed := next(filter(_was_passed_by, layers), None):
                raise RuntimeError(f"vLLM's reload does not reach the {type(missed).__name__} of this architecture")

    def rederive(self, plain: Collection[nn.Module]) -> None:
        with set_current_vllm_config(self.config), torch.no_grad():
            for layer in self._experts:
                _rejoin_kernel(layer)
            for layer in self._heads:  # on a CPU, a packed copy is kept beside the weight
                layer.quant_method.process_weights_after_loading(layer)  # type: ignore[union-attr]
            for layer in self._attention:  # attention computes with copies of its KV-cache scales
                if layer in plain and (method := _method(layer)):
                    method.process_weights_after_loading(layer)
            if has_hooks := hasattr(weight_utils, "finalize_model_weights"):
                with weights_already_processed():  # some modules' hooks would repack their weights again
                    weight_utils.finalize_model_weights(self.model)
            for layer in self._attention:  # MLA keeps its projections in a second form, which that may leave alone
                if not has_hooks or layer._parameters:
                    hook: Any = layer.process_weights_after_loading
                    takes_dtype = "act_dtype" in inspect.signature(hook).parameters  # before 0.35
                    hook(**{"act_dtype": self.config.model_config.dtype} if takes_dtype else {})


class _DraftHost(VllmHost):
    def rederive(self, plain: Collection[nn.Module]) -> None:
        super().rederive(plain)
        if follow_target := getattr(self._worker.model_runner, "on_target_weights_replaced", None):
            follow_target()  # a draft may keep a quantised or folded copy of the target's head


def _method(module: nn.Module) -> Any:
    """A LoRA wrapper answers for the layer inside it, so only the module's own attributes count."""
    method = vars(module).get("quant_method", module._modules.get("quant_method"))
    return method if isinstance(method, QuantizeMethodBase) else None


def _check_blocks(model: nn.Module) -> None:
    """vLLM silently joins matrices that end inside a block of FP8, and then gives rows their neighbours' scales."""
    for name, layer in model.named_modules():
        block, rows = getattr(layer, "weight_block_size", None), getattr(layer, "output_partition_sizes", [])
        if block and any(count % block[0] for count in rows[:-1]):
            raise ConfigError(
                f"vLLM's {name!r} joins matrices of {rows} rows, which are not whole blocks of {block[0]}, so it "
                "computes with wrong scales. Leave such matrices unquantised with capture.keep, or choose another "
                "format, and start vLLM from a pull of that history."
            )


def _rejoin_kernel(layer: nn.Module) -> None:
    """Have the experts' kernel read its scales and biases from the layer's own parameters.

    A layerwise reload builds a new kernel on temporary parameters, and then gives the layer its old ones back. So a
    later write in place would not reach the kernel.
    """
    method, addresses = _method(layer), {parameter.data_ptr() for parameter in layer.parameters()}
    held = _kernel_parameters(method.moe_quant_config)
    if temporary := [key for key, parameter in held.items() if parameter.data_ptr() not in addresses]:
        live = _kernel_parameters(method.get_fused_moe_quant_config(layer))
        for key in temporary:
            if key in live and (live[key].shape, live[key].dtype) == (held[key].shape, held[key].dtype):
                held[key].data = live[key].data


def _kernel_parameters(config: Any) -> dict[tuple[str, str], nn.Parameter]:
    """Those in a `FusedMoEQuantConfig`, by the weight or activation that they describe, and by their role."""
    return {
        (operand, role): value
        for operand in (("_w1", "_w2", "_a1", "_a2") if config else ())
        for role, value in vars(getattr(config, operand)).items()
        if isinstance(value, nn.Parameter)
    }


def _needs_weights(layer: nn.Module) -> bool:
    """Whether a reload must give `layer` something. Attention and a tied head can do without."""
    if is_deferred_attention_layer(layer) or isinstance(_method(layer), UnquantizedEmbeddingMethod | None):
        return False
    return bool(get_layerwise_info(layer).restore_metadata[0])


def _was_passed_by(layer: nn.Module) -> bool:
    info = get_layerwise_info(layer)
    return _needs_weights(layer) and info.can_load() and not info.load_numel


def _noting(loader: Any, note: Callable[[], None]) -> Any:
    @wraps(loader)
    def load(*arguments: Any, **options: Any) -> Any:
        note()
        return loader(*arguments, **options)

    return load


def _is_no_reload_wrapper(loader: Any) -> bool:
    return getattr(loader, "__name__", None) != "online_process_loader"
