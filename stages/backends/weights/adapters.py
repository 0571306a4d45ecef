"""The merged weights that a layer with PEFT adapters stands for. The model is not touched.

Plain LoRA on a linear layer is added here, with PEFT's arithmetic. For all else, PEFT's `merge` runs on a stand-in.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import nn

from refit.pipeline.errors import WeightsError
from refit.pipeline.memory.bits import at_address
from refit.pipeline.runtime.jit import kernel, prefetch_run, to_bfloat16
from refit.stages.backends.weights.boxes import Boxes, boxes, gathered, padded
from refit.stages.backends.weights.copies import Box
from refit.stages.backends.weights.modules import QUANTISED_LAYERS, Quantised, Walk, is_unmerged, undecorated

_NAN, _I64 = 0x7FC0, ir.IntType(64)
_ROWS, _COLS = 4, 32  # of a tile of the product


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
    factors = (undecorated(parts[key][active[0]]) for key in ("lora_A", "lora_B"))
    down, up = (gathered(name, walk.parameters(factor)["weight"]) for factor in factors)
    weight = boxes(name, base["weight"])
    # The kernels take runs of whole rows of a bfloat16 base on the host. Everything else is left to torch.
    usual = up.dtype in (torch.float32, torch.bfloat16) and weight.shape == (len(up), down.shape[1])
    usual &= all(tensor.is_cpu and tensor.is_contiguous() for tensor in (up, down, *(box for _, box in weight.held)))
    usual &= all(b.dtype == torch.bfloat16 and len(b) >= _ROWS and b.shape[1] == down.shape[1] for _, b in weight.held)
    product, held = None if usual and _kernel_suits(up.shape, down.shape) else _product(up, down), []
    for at, box in weight.held:
        part: Any = None if product is None else Box(at, box.shape).of(product)
        if usual:
            held.append((at, _merged_rows(box, up[at[0] : at[0] + len(box)], down, part, scaling)))
        else:
            held.append((at, (box.to(up.device) + part.mul_(scaling).to(up.dtype)).to(box.dtype)))
    return {prefix + key: value for key, value in base.items()} | {name: Boxes(weight.shape, held)}


def _product(up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    """As PEFT makes it. On a CPU it multiplies 16-bit factors in float32, and rounds only the scaled product."""
    with torch.autocast(up.device.type, enabled=False):
        return up.float() @ down.float() if up.is_cpu and up.itemsize == 2 else up @ down


@cache
def _kernel_suits(up_shape: torch.Size, down_shape: torch.Size) -> bool:
    """Whether `_multiply` gives torch's bits at these shapes, which depends on the order in which its BLAS sums."""
    (rows, rank), cols = up_shape, down_shape[1]
    if min(rows, cols) < _COLS or rank > 32:  # a tile must fit, and at a high rank torch's threads are faster
        return False
    random = np.random.default_rng(0)
    up, down = (random.standard_normal(shape, np.float32) for shape in (up_shape, down_shape))
    up[0], down[:, 0] = 0, -1  # a new adapter is zero, and the sign of its product must be right too
    _multiply(up, down, product := np.empty((rows, cols), np.float32), product.ctypes.data)
    return _product(torch.from_numpy(up), torch.from_numpy(down)).numpy().tobytes() == product.tobytes()


def _merged_rows(base: torch.Tensor, up: torch.Tensor, down: torch.Tensor, product: Any, scaling: float) -> Any:
    """A new `base + up @ down * scaling`. Unless it is given, the `product` is made here, on one thread."""
    bits = at_address(base.data_ptr(), base.numel(), 2)  # after `numpy()`, a trainer could not free its storage
    total, how = np.empty(len(bits), np.uint16), (np.float32(scaling), up.dtype == torch.bfloat16)
    if product is None:
        _multiply_and_add(bits, up.float().numpy(), down.float().numpy(), *how, total)
    else:
        _add(bits, product.numpy().ravel(), *how, total)
    return torch.from_numpy(total.reshape(base.shape)).view(torch.bfloat16)


@kernel
def _multiply_and_add(
    base: np.ndarray, up: np.ndarray, down: np.ndarray, scaling: np.float32, narrowed: bool, total: np.ndarray
) -> None:
    """A few rows at a time, so that their product stays cached."""
    strip = np.empty((_ROWS, down.shape[1]), np.float32)
    for row in range(0, len(up), _ROWS):
        top = min(row, len(up) - _ROWS)
        start = top * down.shape[1]
        _multiply(up[top : top + _ROWS], down, strip, np.int64(base[start:].ctypes.data))
        _add(base[start:], strip.reshape(-1), scaling, narrowed, total[start:])


@kernel
def _add(base: np.ndarray, product: np.ndarray, scaling: np.float32, narrowed: bool, total: np.ndarray) -> None:
    """`base` and `total` hold the bits of bfloat16."""
    for at in range(len(product)):
        change = np.float32(product[at] * scaling)
        if narrowed:
            change = np.uint32(to_bfloat16(np.float32(change).view(np.uint32), _NAN) << 16).view(np.float32)
        value = np.float32(np.uint32(base[at] << 16).view(np.float32) + change)
        total[at] = to_bfloat16(np.float32(value).view(np.uint32), _NAN)


@kernel
def _multiply(up: np.ndarray, down: np.ndarray, product: np.ndarray, base: int) -> None:
    """The last tile in each direction is moved back to fit. Meanwhile, memory past the address `base` is prefetched."""
    rows, cols = product.shape
    for row in range(0, rows, _ROWS):
        for col in range(0, cols, _COLS):
            prefetch_run(base + 2 * _ROWS * col, 2 * _ROWS * _COLS)
            _fill_tile(up, down, product, min(row, rows - _ROWS), min(col, cols - _COLS))


@intrinsic
def _fill_tile(_: Any, up: Any, down: Any, product: Any, top: Any, left: Any) -> Any:
    """A tile of `up @ down`. Its sums stay in vector registers, and take their terms in order, rounding once each."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def place(argument: int, row: Any, col: Any, kind: Any) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, args[argument])
            element = cgutils.get_item_pointer(context, builder, signature.args[argument], array, [row, col])
            return builder.bitcast(element, kind.as_pointer())

        vector, rows = ir.VectorType(ir.FloatType(), _COLS), [builder.add(args[3], _I64(row)) for row in range(_ROWS)]
        fma = builder.module.declare_intrinsic(f"llvm.fma.v{_COLS}f32", fnty=ir.FunctionType(vector, [vector] * 3))
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
        rank = builder.extract_value(context.make_array(down)(context, builder, args[1]).shape, 0)
        with cgutils.for_range(builder, rank) as term:
            across = builder.load(place(1, term.index, args[4], vector), align=4)
            for row, total in zip(rows, sums, strict=True):
                factor = builder.load(place(0, row, term.index, ir.VectorType(ir.FloatType(), 1)))
                repeated = builder.shuffle_vector(factor, factor, ir.VectorType(ir.IntType(32), _COLS)(None))
                builder.store(builder.call(fma, [repeated, across, builder.load(total)]), total)
        for row, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), place(2, row, args[4], vector), align=4)

    return types.none(up, down, product, types.int64, types.int64), build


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
