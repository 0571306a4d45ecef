"""The weights that a PEFT layer stands for. PEFT's own `merge` runs on a stand-in, so the base is not touched."""

from typing import Any

import torch
from torch import nn

from refit.pipeline.errors import WeightsError
from refit.stages.weights.boxes import Boxes, boxes, is_dtensor
from refit.stages.weights.modules import Walk, is_unmerged


def merged(layer: Any, prefix: str) -> dict[str, object]:
    """The layer's base tensors with its adapters merged in. With DTensors this is a collective call."""
    base = Walk(layer).tensors
    for name, value in base.items():
        if isinstance(value, Boxes) or hasattr(layer.get_base_layer(), "_is_fsdp_flattened"):
            raise WeightsError(
                f"{prefix + name!r} has adapters and is flattened by FullyShardedDataParallel. Publish inside "
                "FullyShardedDataParallel.summon_full_params(model), or shard with fully_shard."
            )
    weight = getattr(layer.get_base_layer(), "weight", None)
    if isinstance(weight, torch.Tensor) and not (weight.is_floating_point() and weight.element_size() > 1):
        raise WeightsError(
            f"{prefix}weight is quantised ({weight.dtype}), so its adapters cannot be merged exactly. Train on an "
            "unquantised base, or pass a mapping of the adapters' own tensors."
        )
    # Plain LoRA adds element by element, so a rank's box needs the adapters whole but no other rank's base.
    local = all(getattr(m, "lora_variant", None) == {} for m in layer.modules() if "base_layer" in m._modules)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        stand_in = _stand_in(layer, {id(value) for value in base.values()}, local)
        try:
            while outermost := Walk(stand_in).adapted:  # one layer can wrap another
                inner = next(iter(outermost.values()))
                inner.merge()
                if is_unmerged(inner):
                    raise NotImplementedError(f"{type(inner).__name__}.merge did nothing")
        except (NotImplementedError, RuntimeError, ValueError) as error:
            raise WeightsError(f"PEFT cannot merge the adapters of {prefix.rstrip('.')!r}: {error}") from error
    whole = Walk(stand_in).tensors
    return {prefix + name: _like(prefix + name, whole[name], value) for name, value in base.items()}


def _stand_in(module: nn.Module, base: set[int], local: bool) -> Any:
    """A module with its own containers and its own copies of the base tensors; adapters are shared, or gathered."""
    twin = object.__new__(type(module))
    vars(twin).update({key: v.copy() if isinstance(v, dict | list | set) else v for key, v in vars(module).items()})
    for key, child in module._modules.items():
        twin._modules[key] = None if child is None else _stand_in(child, base, local)
    for key, value in module._parameters.items():
        if value is not None:
            twin._parameters[key] = nn.Parameter(_whole(value, id(value) in base, local), requires_grad=False)
    return twin


def _whole(value: Any, is_base: bool, local: bool) -> torch.Tensor:
    if not is_dtensor(value):
        return value.detach().clone() if is_base else value.detach()
    if not (is_base and local):
        return value.full_tensor().clone()
    whole = torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    for offset, view in boxes("a base weight", value).held:
        _box(whole, offset, view).copy_(view)
    return whole


def _like(name: str, whole: torch.Tensor, original: Any) -> Boxes:
    shape, held = boxes(name, original)
    whole = whole.detach().to(original.dtype)
    return Boxes(shape, [(offset, _box(whole, offset, view)) for offset, view in held])


def _box(whole: torch.Tensor, offset: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    return whole[tuple(slice(start, start + size) for start, size in zip(offset, like.shape, strict=True))]
