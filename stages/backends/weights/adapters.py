"""PEFT adapters: the merged weights that a layer stands for, or the adapter's own tensors and config.

PEFT's own `merge` runs on a stand-in, so the model is not touched.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from refit.pipeline.errors import WeightsError
from refit.stages.backends.weights.boxes import Boxes, box_in, boxes, gathered, padded
from refit.stages.backends.weights.modules import QUANTISED_LAYERS, Quantised, Walk, is_unmerged, undecorated


def merged(walk: Walk, prefix: str, dtype: torch.dtype) -> dict[str, object]:
    """What this rank holds of the adapted layer at `prefix`, with its adapters merged in.

    A quantised base is dequantised to `dtype` first. If the layer is sharded, all ranks must call this together.
    """
    layer = walk.adapted[prefix]
    base = Walk(layer, walk).tensors
    weight = base.get("weight", base.get("qweight"))
    if isinstance(weight, torch.Tensor) and not (weight.is_floating_point() and weight.element_size() > 1):
        raise WeightsError(
            f"{prefix}weight is quantised ({weight.dtype}), and only a base that bitsandbytes quantised can be merged "
            "with its adapters. Publish the adapter alone, with capture=adapter."
        )
    # Plain LoRA adds element by element, so a rank's box needs the adapters whole but no other rank's base.
    local = all(getattr(m, "lora_variant", None) == {} for m in layer.modules() if "base_layer" in m._modules)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        stand_in = _StandIns(walk, prefix, dtype, local).of(layer, is_base=False)
        try:
            while outermost := Walk(stand_in).adapted:  # one layer can wrap another
                inner = next(iter(outermost.values()))
                inner.merge()
                if is_unmerged(inner):
                    raise NotImplementedError(f"{type(inner).__name__}.merge did nothing")
        except (NotImplementedError, RuntimeError, ValueError) as error:
            raise WeightsError(f"PEFT cannot merge the adapters of {prefix.rstrip('.')!r}: {error}") from error
    whole = Walk(stand_in).tensors
    return {prefix + name: _own_part(prefix + name, whole[name].detach(), value) for name, value in base.items()}


@dataclass(frozen=True)
class _StandIns:
    """Makes copies of a layer's modules that share no parameter with it, and are neither sharded nor quantised."""

    walk: Walk
    prefix: str
    dtype: torch.dtype  # of a dequantised weight
    local: bool  # whether the base needs only this rank's values

    def of(self, module: nn.Module, is_base: bool) -> Any:
        module = undecorated(module)
        is_base &= "base_layer" not in module._modules  # the base of one PEFT layer may be another
        parameters = self.walk.parameters(module)
        twin = object.__new__(self._dense_class(module))
        for key, value in vars(module).items():
            if key not in parameters:  # FSDP1 shows a parameter as a plain attribute, a view of its own memory
                vars(twin)[key] = dict(value) if key == "_parameters" else _shallow_copy(value)
        for key, child in module._modules.items():
            twin._modules[key] = None if child is None else self.of(child, key == "base_layer" or is_base)
        for key, value in parameters.items():
            if value is not None:
                twin._parameters[key] = nn.Parameter(self._copy(self.prefix + key, value, is_base), False)
        return twin

    def _copy(self, name: str, value: Any, is_base: bool) -> torch.Tensor:
        if isinstance(value, Quantised):
            return value.dequantised(name, self.dtype)
        return padded(name, value) if is_base and self.local else gathered(name, value)

    def _dense_class(self, module: nn.Module) -> type[nn.Module]:
        """PEFT's layers for bitsandbytes would quantise the sum again, and lose most of what the adapter learned."""
        if not any(kind.__name__ in QUANTISED_LAYERS for kind in type(module).__mro__):
            return type(module)
        if "base_layer" not in module._modules:
            return nn.Linear
        from peft.tuners import lora

        if not isinstance(module, lora.LoraLayer):
            raise WeightsError(
                f"{self.prefix.rstrip('.')!r} is quantised, and only LoRA can be merged into a quantised base. "
                "Publish the adapter alone, with capture=adapter."
            )
        return lora.Linear


def _shallow_copy(value: Any) -> Any:
    return value.copy() if isinstance(value, dict | list | set) else value


def _own_part(name: str, whole: torch.Tensor, original: Any) -> object:
    """The boxes of `whole` that this rank holds of `original`. Every rank has all of a dequantised weight."""
    if isinstance(original, Quantised):
        return whole
    own, whole = boxes(name, original), whole.to(original.dtype)
    return Boxes(own.shape, [(offset, box_in(whole, offset, view)) for offset, view in own.held])
