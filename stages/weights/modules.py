"""A module's tensors under the names that the bare model gives them, whatever wraps it or its layers."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import nn

from refit.pipeline.errors import WeightsError
from refit.stages.weights import fsdp

# Wrappers are known by class name, so that none of their packages has to be imported. Each gives the wrapped child.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "Float16Module": "module",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
    "BaseTunerLayer": "base_layer",
    "TrainableTokensWrapper": "token_adapter",
    "ModulesToSaveWrapper": "original_module",
}
_SEGMENTS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
_SEGMENT = re.compile(rf"(?<![^.])(?:{'|'.join(map(re.escape, _SEGMENTS))})")
EXTRA_STATE = "_extra_state"  # pickled objects in a state dict, never weights


def bare_name(name: str) -> str:
    """A state dict's key without what compiling, activation checkpointing and FSDP put into it."""
    return _SEGMENT.sub("", name)


def bare_names(names: Sequence[str]) -> Sequence[str]:
    """`bare_name` of each; DDP's `module.` goes too, where every name has it."""
    joined = "\n".join(names)
    if any(segment in joined for segment in _SEGMENTS):
        names = [bare_name(name) for name in names]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def is_unmerged(layer: Any) -> bool:
    """Whether a PEFT layer computes with more than its base weights."""
    if layer.disable_adapters or layer.merged:
        return False
    return not set(layer.active_adapters).isdisjoint(layer._all_available_adapter_names())


class Walk:
    """One pass over a module: what its `state_dict` would list, without the wrappers and without copies."""

    def __init__(self, module: nn.Module) -> None:
        self.tensors: dict[str, Any] = {}  # a tensor, a DTensor or Boxes
        self.adapted: dict[str, Any] = {}  # PEFT layers to merge, by prefix; `tensors` has their base weights
        self.tuners: list[Any] = []  # all PEFT layers, in use or not
        self.custom: list[str] = []  # names from a module's own state-dict code, which may have made copies
        self.sharded: list[Any] = []  # fully_shard modules
        self.holders: list[dict[str, Any]] = []  # while their values stay the same, so does this walk
        self._placed: dict[object, dict[str, object]] = {}
        self.root = self._visit(module, "")

    def _visit(self, module: Any, prefix: str) -> nn.Module:
        """Returns the module inside the wrappers."""
        wrapper, sharded, custom = _traits(module.__class__)
        if sharded:
            self.sharded.append(module)
            self._place(fsdp.sharded_parameters(module))
        children = module._modules
        if children:
            self.holders.append(children)
        if wrapper:
            return self._visit(self._unwrap(wrapper, module, prefix), prefix)
        if custom or module._state_dict_hooks:
            self._ask(module, prefix)
            return module
        self._collect(module, prefix)
        for key, child in children.items():
            if child is not None:
                self._visit(child, f"{prefix}{key}.")
        return module

    def _unwrap(self, wrapper: str, module: Any, prefix: str) -> nn.Module:
        if wrapper == "FullyShardedDataParallel":
            self._place(fsdp.flat_parameters(module))
        elif wrapper == "PeftModel" and module.active_peft_config.is_prompt_learning:
            raise WeightsError(
                f"{type(module.active_peft_config).__name__} learns a prompt, which cannot be merged into weights. "
                "Pass a mapping of its tensors, such as peft.get_peft_model_state_dict(model)."
            )
        elif wrapper == "BaseTunerLayer":
            self.tuners.append(module)
            # The walk is depth first, so only the layer found last can enclose this one.
            if is_unmerged(module) and not (self.adapted and prefix.startswith(next(reversed(self.adapted)))):
                self.adapted[prefix] = module
        elif wrapper == "ModulesToSaveWrapper" and not module.disable_adapters:
            for adapter in module.active_adapters:
                if adapter in module.modules_to_save:
                    return module.modules_to_save[adapter]
        return module._modules[_WRAPPERS[wrapper]]

    def _place(self, parameters: Any) -> None:
        for owner, attribute, value in parameters:
            self._placed.setdefault(owner, {})[attribute] = value

    def _collect(self, module: nn.Module, prefix: str) -> None:
        parameters: dict[str, Any] = module._parameters
        if parameters:
            self.holders.append(parameters)
        if self._placed:
            parameters = parameters | self._placed.get(module, {})
        for key, value in parameters.items():
            if value is not None and key != "_flat_param":
                self.tensors[prefix + key] = value
        if module._buffers:
            self.holders.append(module._buffers)
            for key, value in module._buffers.items():
                if value is not None and key not in module._non_persistent_buffers_set:
                    self.tensors[prefix + key] = value

    def _ask(self, module: nn.Module, prefix: str) -> None:
        """Take the word of a module that writes its own state dict."""
        inner = Walk(nn.Module())
        inner._placed = self._placed
        for key, child in module.named_children():
            inner._visit(child, f"{prefix}{key}.")
        inner._collect(module, prefix)
        self.holders += inner.holders
        self.sharded += inner.sharded
        self.tuners += inner.tuners
        if inner.adapted or self._placed:  # the state dict would show adapters, or gather
            self.tensors |= inner.tensors
            self.adapted |= inner.adapted
            return
        for key, value in module.state_dict(keep_vars=True).items():
            if value is not None and not key.endswith(EXTRA_STATE):
                name = prefix + bare_name(key)
                self.tensors[name] = value
                if value is not inner.tensors.get(name):
                    self.custom.append(name)


@cache
def _traits(kind: Any) -> tuple[str | None, bool, bool]:
    """The wrapper that a class is, whether `fully_shard` made it, and whether it writes its own state dict."""
    names = [base.__name__ for base in kind.__mro__]
    custom = (
        kind._save_to_state_dict is not nn.Module._save_to_state_dict or kind.state_dict is not nn.Module.state_dict
    )
    return next((name for name in names if name in _WRAPPERS), None), "FSDPModule" in names, custom
