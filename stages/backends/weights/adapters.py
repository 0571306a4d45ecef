"""The merged weights that a layer with PEFT adapters stands for. The model is not touched.

Plain LoRA on a linear layer is added here, with PEFT's arithmetic. For all else, PEFT's `merge` runs on a stand-in.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from refit.pipeline.errors import WeightsError
from refit.pipeline.runtime.jit import kernel, to_bfloat16
from refit.stages.backends.weights.boxes import Boxes, boxes, gathered, padded
from refit.stages.backends.weights.copies import Box
from refit.stages.backends.weights.modules import QUANTISED_LAYERS, Quantised, Walk, is_unmerged, undecorated

_NAN = 0x7FC0


def merged(walk: Walk, prefix: str, dtype: torch.dtype) -> dict[str, object]:
    """What this rank holds of the adapted layer at `prefix`, with its adapters merged in.

    A quantised base is dequantised to `dtype` first. If the layer is sharded, all ranks must call this together.
    """
    layer = walk.adapted[prefix]
    if found := _plain_lora(walk, layer, prefix):
        return found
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


def _plain_lora(walk: Walk, layer: Any, prefix: str) -> dict[str, object] | None:
    """`merged` in one pass over the base, if the layer is PEFT's linear LoRA with one adapter and no variation."""
    from peft.tuners.lora import Linear

    parts, kind = layer._modules, type(layer)
    as_usual = kind.merge is Linear.merge and getattr(kind, "get_delta_weight", None) is Linear.get_delta_weight
    if not as_usual or type(parts["base_layer"]) is not nn.Linear:
        return None
    active = [name for name in layer.active_adapters if name in parts["lora_A"]]
    if len(active) != 1 or layer.lora_variant or layer.lora_bias[active[0]] or layer.fan_in_fan_out:
        return None
    base = {key: value for key, value in walk.parameters(parts["base_layer"]).items() if value is not None}
    if not (base["weight"].dtype.is_floating_point and base["weight"].dtype.itemsize > 1):
        return None
    name, scaling = f"{prefix}weight", layer.scaling[active[0]]
    down, up = (
        gathered(name, walk.parameters(undecorated(parts[factor][active[0]]))["weight"])
        for factor in ("lora_A", "lora_B")
    )
    widened = up.is_cpu and up.itemsize == 2  # PEFT then multiplies in float32, and rounds the scaled product
    with torch.autocast(up.device.type, enabled=False):
        product = up.float() @ down.float() if widened else up @ down
    weight = boxes(name, base["weight"])
    held = [(at, _added(box, Box(at, box.shape).of(product), scaling, up.dtype)) for at, box in weight.held]
    return {prefix + key: value for key, value in base.items()} | {name: Boxes(weight.shape, held)}


def _added(base: torch.Tensor, product: torch.Tensor, scaling: float, dtype: torch.dtype) -> torch.Tensor:
    """A new `base + (product * scaling).to(dtype)`, in the dtype of `base`. It may overwrite `product`."""
    usual = base.dtype == torch.bfloat16 and dtype in (torch.float32, torch.bfloat16)
    if usual and all(tensor.is_cpu and tensor.is_contiguous() for tensor in (base, product)):
        bits = base.view(torch.uint16).numpy()
        total = np.empty_like(bits)
        _add(bits.ravel(), product.numpy().ravel(), np.float32(scaling), dtype == torch.bfloat16, total.ravel())
        return torch.from_numpy(total).view(torch.bfloat16)
    return torch.add(base.to(product.device), product.mul_(scaling).to(dtype)).to(base.dtype)


@kernel
def _add(base: np.ndarray, product: np.ndarray, scaling: np.float32, narrowed: bool, total: np.ndarray) -> None:
    """`base` and `total` hold the bits of bfloat16."""
    for index in range(len(base)):
        change = np.float32(product[index] * scaling)
        if narrowed:
            change = np.uint32(to_bfloat16(np.float32(change).view(np.uint32), _NAN) << 16).view(np.float32)
        value = np.float32(np.uint32(base[index] << 16).view(np.float32) + change)
        total[index] = to_bfloat16(np.float32(value).view(np.uint32), _NAN)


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
    local, whole = boxes(name, original), whole.to(original.dtype)
    return Boxes(local.shape, [(offset, Box(offset, view.shape).of(whole)) for offset, view in local.held])
