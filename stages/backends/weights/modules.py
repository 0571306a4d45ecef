"""A module's tensors under the names that the bare model gives them, whatever wraps it or its layers."""

import re
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Dims, Shard
from refit.pipeline.memory.bits import view_key
from refit.stages.backends.weights.boxes import flat_parameters, gathered, sharded_parameters, zero3_partition

QUANTISED_LAYERS = ("Linear4bit", "Linear8bitLt")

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
_TOWER_WORDS = "vision|visual|image|video|audio|speech|projector|connector|resampler|aligner"
_TOWER = re.compile(rf"([a-z_]\w*\.)*?(\w*({_TOWER_WORDS})\w*|vit|vpm|mlp1|mtp)(\.|$)")  # before any layer's number
EXTRA_STATE = "_extra_state"  # pickled objects in a state dict, never weights

HEAD = "lm_head.weight"
EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")  # how an embedding's name ends


@dataclass(frozen=True, eq=False)
class Quantised:
    """A layer's quantised weight. `packed` is its storage as this rank holds it, which may be sharded."""

    layer: Any
    packed: Any

    @property
    def shape(self) -> Dims:
        return self.layer.out_features, self.layer.in_features

    def dequantised(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """A new whole tensor. If the storage is sharded, all of its ranks must call this together."""
        import bitsandbytes as bnb

        layer, packed = self.layer, gathered(name, self.packed)
        if packed.dtype == torch.int8:  # the first forward pass moves the scales from the weight to the layer
            scales = layer.weight.SCB if layer.state.SCB is None else layer.state.SCB
            return bnb.functional.int8_vectorwise_dequant(packed, scales).to(dtype)
        state = _four_bit_state(layer)
        if getattr(state, "packing_format_for_cpu", False):  # a CPU repacks for inference, and only matmul reads that
            identity = torch.eye(layer.in_features, dtype=state.dtype)
            return bnb.matmul_4bit(identity, packed, quant_state=state).t().contiguous().to(dtype)
        return bnb.functional.dequantize_4bit(packed, state).to(dtype)


def _four_bit_state(layer: Any) -> Any:
    """The layer has a reference of its own, which outlives a parameter that FSDP has replaced."""
    return getattr(getattr(layer, "weight", None), "quant_state", None) or getattr(layer, "quant_state", None)


def bare_name(name: str) -> str:
    """A state dict's key without what compiling, activation checkpointing and FSDP put into it."""
    return _SEGMENT.sub("", name)


def tower_of(name: str) -> str | None:
    """The vision or audio tower, projector or draft head that a tensor is in. None if it is in the language model."""
    found = _TOWER.match(name)
    return found and found[0]


def bare_names(names: Sequence[str]) -> Sequence[str]:
    """`bare_name` of each; DDP's `module.` goes too, where every name has it."""
    joined = "\n".join(names)
    if any(segment in joined for segment in _SEGMENTS):
        names = [bare_name(name) for name in names]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def is_pretrained(module: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def is_unmerged(layer: Any) -> bool:
    """Whether a PEFT layer computes with more than its base weights."""
    if layer.disable_adapters or layer.merged:
        return False
    by_adapter = (getattr(layer, key) for key in (*layer.adapter_layer_names, *layer.other_param_names))
    return any(name in parts for parts in by_adapter if hasattr(parts, "keys") for name in layer.active_adapters)


def undecorated(module: Any) -> nn.Module:
    """The module inside the wrappers that compile, checkpoint or shard it."""
    child = _WRAPPERS.get(_traits(module.__class__).wrapper or "")
    return undecorated(getattr(module, child)) if child and f"{child}." in _SEGMENTS else module


class Walk:
    """One pass over a module: what its `state_dict` would list, without the wrappers and without copies.

    FSDP keeps a module's parameters in a wrapper around it, so to walk a part of a model, give the `outer` walk.
    """

    def __init__(self, module: nn.Module, outer: "Walk | None" = None) -> None:
        self.tensors: dict[str, Any] = {}  # a tensor, a DTensor, a Partition or a Quantised
        self.adapted: dict[str, Any] = {}  # PEFT layers to merge, by prefix; `tensors` has their base weights
        self.tuners: list[Any] = []  # all PEFT layers, in use or not
        self.custom: list[str] = []  # names from a module's own state-dict code, which may have made copies
        self.sharded: list[Any] = []  # fully_shard modules
        self.holders: list[dict[str, Any]] = []  # while their values stay the same, so does this walk
        self._placed: dict[object, dict[str, object]] = outer._placed if outer else {}  # what FSDP holds, by owner
        self._deepspeed = "deepspeed" in sys.modules
        self.root = self._visit(module, "")

    def parameters(self, module: Any) -> dict[str, Any]:
        """A module's own parameters as this rank holds them, whatever gathered copies the module shows."""
        found: dict[str, Any] = module._parameters
        if self._placed:
            found = {key: value for key, value in found.items() if key != "_flat_param"} | self._placed.get(module, {})
        if self._deepspeed:
            found = {key: zero3_partition(value) for key, value in found.items()}
        # A layer of bitsandbytes is quantised only once it has moved to its device.
        if _traits(module.__class__).quantises and (found["weight"].dtype == torch.int8 or _four_bit_state(module)):
            found = {**found, "weight": Quantised(module, found["weight"])}
        return found

    def _visit(self, module: Any, prefix: str) -> nn.Module:
        """Returns the module inside the wrappers."""
        wrapper, sharded, custom, _ = _traits(module.__class__)
        if sharded or wrapper:
            self._place(module)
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
        if wrapper == "PeftModel" and module.active_peft_config.is_prompt_learning:
            raise WeightsError(
                f"{type(module.active_peft_config).__name__} learns a prompt, which cannot be merged into weights. "
                "Pass a mapping of its tensors, such as peft.get_peft_model_state_dict(model)."
            )
        elif wrapper == "BaseTunerLayer":
            self.tuners.append(module)
            for key, child in module._modules.items():  # the walk does not enter adapters, and FSDP may wrap each
                for part in child.modules() if child is not None and key != "base_layer" else ():
                    self._place(part)
            # The walk is depth first, so only the layer found last can enclose this one.
            if is_unmerged(module) and not (self.adapted and prefix.startswith(next(reversed(self.adapted)))):
                self.adapted[prefix] = module
        elif wrapper == "ModulesToSaveWrapper" and not module.disable_adapters:
            for adapter in module.active_adapters:
                if adapter in module.modules_to_save:
                    return module.modules_to_save[adapter]
        return module._modules[_WRAPPERS[wrapper]]

    def _place(self, module: Any) -> None:
        """Note the parameters that `module` keeps for the modules inside it, if FSDP made it."""
        traits = _traits(module.__class__)
        if traits.sharded:
            self.sharded.append(module)
            kept = sharded_parameters(module)
        elif traits.wrapper == "FullyShardedDataParallel":
            kept = flat_parameters(module)
        else:
            return
        for owner, attribute, value in kept:
            self._placed.setdefault(owner, {})[attribute] = value

    def _collect(self, module: nn.Module, prefix: str) -> None:
        if module._parameters:
            self.holders.append(module._parameters)
        for key, value in self.parameters(module).items():
            if value is not None and key != "_flat_param":
                self.tensors[prefix + key] = value
        if module._buffers:
            self.holders.append(module._buffers)
            for key, value in module._buffers.items():
                if value is not None and key not in module._non_persistent_buffers_set:
                    self.tensors[prefix + key] = value

    def _ask(self, module: nn.Module, prefix: str) -> None:
        """Take the word of a module that writes its own state dict."""
        inner = Walk(nn.Module(), self)
        for key, child in module.named_children():
            inner._visit(child, f"{prefix}{key}.")
        inner._collect(module, prefix)
        self.holders += inner.holders
        self.sharded += inner.sharded
        self.tuners += inner.tuners
        partitioned = any(not isinstance(value, torch.Tensor) for value in inner.tensors.values())
        if inner.adapted or self._placed or partitioned:  # the state dict would show adapters or storage, or gather
            self.tensors |= inner.tensors
            self.adapted |= inner.adapted
            return
        for key, value in module.state_dict(keep_vars=True).items():
            if value is not None and not key.endswith(EXTRA_STATE):
                name = prefix + bare_name(key)
                self.tensors[name] = value
                if value is not inner.tensors.get(name):
                    self.custom.append(name)


class _Traits(NamedTuple):
    wrapper: str | None  # the entry of `_WRAPPERS` that the class derives from
    sharded: bool  # whether `fully_shard` made it
    custom: bool  # whether its state dict must be asked for, because it writes its own
    quantises: bool  # whether it is a bitsandbytes layer, whose own state dict code may repack its weight


@cache
def _traits(kind: Any) -> _Traits:
    names = [base.__name__ for base in kind.__mro__]
    wrapper = next((name for name in names if name in _WRAPPERS), None)
    quantises = wrapper is None and any(name in QUANTISED_LAYERS for name in names)
    custom = (
        kind._save_to_state_dict is not nn.Module._save_to_state_dict or kind.state_dict is not nn.Module.state_dict
    )
    return _Traits(wrapper, "FSDPModule" in names, custom and not quantises, quantises)


def find_ties(shards: Sequence[Shard], aliases: Collection[str] = ()) -> dict[str, str]:
    """Each name whose shards are exactly another's, with that other.

    The name that stays is the first that loaders expect in a checkpoint: not one of `aliases`, and not a head.
    The tensors must all be alive and unchanged, which is not so for an iterator's.
    """
    addresses = list(map(torch.Tensor.data_ptr, map(itemgetter(1), shards)))
    if len(set(addresses)) == len(addresses):
        return {}
    shared = {address for address, count in Counter(addresses).items() if count > 1}
    places: dict[str, list[object]] = {
        shard.name: [] for shard, address in zip(shards, addresses, strict=True) if address in shared
    }
    for name, tensor, *box in (shard for shard in shards if shard[0] in places):
        places[name].append((view_key(tensor), *box) if tensor.numel() else name)
    kept: dict[object, str] = {}
    ties = {}
    for name in sorted(places, key=lambda name: (name in aliases, "lm_head" in name)):
        place = tuple(places[name])
        if len(set(place)) == len(place) and kept.setdefault(place, name) != name:  # a repeated name is an error
            ties[name] = kept[place]
    return ties
