"""The weights of bitsandbytes' 4-bit and 8-bit linear layers, which QLoRA trains on, as the values they stand for."""

from dataclasses import dataclass
from typing import Any

import torch

from refit.stages.weights.boxes import Index, gathered

LAYERS = ("Linear4bit", "Linear8bitLt")


@dataclass(frozen=True, eq=False)
class Quantised:
    """A layer's quantised weight. `packed` is its storage as this rank holds it, which may be sharded."""

    layer: Any
    packed: Any

    @property
    def shape(self) -> Index:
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


def weight_of(layer: Any, held: Any) -> object:
    """What a layer of one of `LAYERS` holds as its weight. It is quantised only once it has moved to its device."""
    return Quantised(layer, held) if held.dtype == torch.int8 or _four_bit_state(layer) is not None else held


def _four_bit_state(layer: Any) -> Any:
    """The layer has a reference of its own, which outlives a parameter that FSDP has replaced."""
    return getattr(getattr(layer, "weight", None), "quant_state", None) or getattr(layer, "quant_state", None)
