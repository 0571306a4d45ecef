"""The boxes of a tensor that this rank holds: all of a plain tensor, the local part of a DTensor or of a flat shard."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, product
from math import prod
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Dims, Shard
from refit.stages.backends.weights.copies import Box, cut

Runs: TypeAlias = list[range]  # the positions along one global dimension, in local order


@dataclass(frozen=True, eq=False)
class Boxes:
    """A tensor's global shape, and each box held here as (offset, view). A rank may hold none."""

    shape: Dims
    held: Sequence[tuple[Dims, torch.Tensor]]


@dataclass(frozen=True, eq=False)
class Partition(Boxes):
    """This rank's part of a parameter that FSDP1 or ZeRO-3 has flattened and cut into runs of elements."""

    dtype: torch.dtype
    device: torch.device  # where `group` communicates, which is not where an offloaded parameter is
    group: Any  # the process group whose ranks hold one copy between them; None if this rank holds all of it


def is_dtensor(value: object) -> bool:
    # There is none until its module is imported, which takes a second.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def plain(name: str, tensor: object) -> torch.Tensor:
    """`tensor`'s memory as an ordinary tensor outside autograd."""
    if not isinstance(tensor, torch.Tensor):
        raise WeightsError(f"{name!r} is a {type(tensor).__name__}, not a torch tensor. Convert it or leave it out.")
    kind = type(tensor)
    if kind is not torch.Tensor:
        if kind.__name__ == "WeightWithDynamicFloat8CastTensor":  # torchao's float8 training wraps the master weight
            return plain(name, vars(tensor)["_tensor"])
        if torch.nn.parameter.is_lazy(tensor):
            raise WeightsError(f"{name!r} is not initialised yet. Run the lazy module once first.")
        if hasattr(tensor, "ds_id") and not tensor.numel():
            raise WeightsError(f"{name!r} is partitioned by ZeRO-3. Pass the model or its DeepSpeed engine itself.")
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or kind.__name__ == "ShardedTensor":
            raise WeightsError(f"{name!r} is a {kind.__name__}, whose memory is not its values. Pass a plain tensor.")
    if tensor.is_meta:
        raise WeightsError(f"{name!r} is on the meta device and has no memory. Load it, or turn off offloading.")
    if tensor.layout is not torch.strided or tensor.is_quantized:
        raise WeightsError(f"{name!r} is sparse or packed ({tensor.layout}, {tensor.dtype}). Pass a dense tensor.")
    detached = tensor.detach()
    return detached if type(detached) is torch.Tensor else detached.as_subclass(torch.Tensor)


def boxes(name: str, value: object) -> Boxes:
    if isinstance(value, Boxes):
        return value
    if is_dtensor(value):
        return _local_boxes(name, value)
    tensor = plain(name, value)
    return Boxes(tuple(tensor.shape), [((0,) * tensor.ndim, tensor)])


def shards_of(name: str, value: object) -> list[Shard]:
    """What this rank holds of a tensor, a DTensor or `Boxes`, under `name`."""
    if not isinstance(value, Boxes) and not is_dtensor(value):
        return [Shard(name, plain(name, value))]
    found = boxes(name, value)
    return [Shard(name, view, found.shape, offset) for offset, view in found.held]


def padded(name: str, value: Any) -> torch.Tensor:
    """A new whole tensor with the values that this rank holds, and zeros elsewhere."""
    if not isinstance(value, Boxes) and not is_dtensor(value):
        return plain(name, value).clone()
    sharded: Any = value
    whole = torch.zeros(sharded.shape, dtype=sharded.dtype, device=sharded.device)
    for offset, view in boxes(name, value).held:
        Box(offset, view.shape).of(whole).copy_(view)
    return whole


def gathered(name: str, value: Any) -> torch.Tensor:
    """A new whole tensor with every rank's values. If `value` is sharded, all of its ranks must call this together."""
    if is_dtensor(value):
        return plain(name, value.detach().to(value.device_mesh.device_type).full_tensor()).to(value.device, copy=True)
    whole = padded(name, value)
    if isinstance(value, Partition) and value.group is not None:
        # Each byte is zero on all ranks but one, so their sum is exact for every dtype.
        torch.distributed.all_reduce(whole.view(-1).view(torch.uint8), group=value.group)
    return whole


def resolved(shard: Shard) -> list[Shard]:
    """A user's own `Shard`, whose tensor may be a parameter or a DTensor, as plain ones."""
    name, tensor, shape, offset, dtype, _ = shard
    if not is_dtensor(tensor):
        return [Shard(name, plain(name, tensor), shape, offset, dtype)]
    local = _local_boxes(name, tensor)
    full_shape, held = local.shape, local.held
    start = offset or (0,) * len(full_shape)
    if len(start) != len(full_shape):
        raise WeightsError(f"A shard of {name!r} has {len(full_shape)} dimensions, but its offset is {start}.")
    return [Shard(name, view, shape or full_shape, tuple(map(int.__add__, start, at)), dtype) for at, view in held]


def flat_boxes(flat: torch.Tensor, start: int, shape: Dims) -> list[tuple[Dims, torch.Tensor]]:
    """Cut `flat`, the elements from `start` on of a row-major tensor of `shape`, into boxes."""
    found = cut(shape, start, 0, [(len(flat), 1, 1)])
    return [(box.offset, flat[first : first + prod(box.size)].view(box.size)) for box, first, _ in found]


def _local_boxes(name: str, tensor: Any) -> Boxes:
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if any(placement.is_partial() for placement in tensor.placements):
        raise WeightsError(
            f"{name!r} is placed {tensor.placements}: a Partial tensor holds addends, not values. "
            "Redistribute it to Shard or Replicate first."
        )
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Boxes(shape, [])
    local = tensor._local_tensor
    local = plain(name, local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local)
    expected, places = _places(shape, tuple(tensor.placements), tuple(mesh.shape), tuple(coordinate))
    if not prod(shape):
        return Boxes(shape, [((0,) * len(shape), local.reshape(shape))])
    if local.shape != expected and (local.numel() or prod(expected)):
        raise WeightsError(
            f"{name!r} is {shape} placed {tensor.placements}, so this rank should hold {expected}, but it holds "
            f"{tuple(local.shape)}. For uneven shards, give DTensor.from_local the global shape= and stride=."
        )
    return Boxes(shape, [(offset, local if len(places) == 1 else local[where]) for offset, where in places])


@lru_cache(maxsize=4096)
def _places(
    shape: Dims, placements: tuple[Any, ...], sizes: Dims, coordinate: Dims
) -> tuple[Dims, list[tuple[Dims, tuple[slice, ...]]]]:
    """The local shape, and for each box that is not empty its global offset and its slices of the local tensor."""
    runs: list[Runs] = [[range(size)] for size in shape]
    for placement, size, index in zip(placements, sizes, coordinate, strict=True):
        if placement.is_replicate():
            continue
        # A strided shard cuts the dimension into `split_factor` parts and takes this rank's chunk of each.
        factor = int(getattr(placement, "split_factor", 1))
        parts = (_chunk(runs[placement.dim], factor, part) for part in range(factor))
        runs[placement.dim] = [run for part in parts for run in _chunk(part, size, index)]
    along = [_joined(dimension) for dimension in runs]
    places = [(tuple(start for start, _ in box), tuple(where for _, where in box)) for box in product(*along)]
    return tuple(sum(map(len, dimension)) for dimension in runs), places


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """Chunk `index` of `count`, cut as torch.chunk does, of the positions that `runs` lists."""
    step = -(-sum(map(len, runs)) // count)
    starts = accumulate(map(len, runs), initial=-index * step)  # of each run, counted from the chunk's start
    return [run[max(-start, 0) : max(step - start, 0)] for run, start in zip(runs, starts, strict=False)]


def _joined(runs: Runs) -> list[tuple[int, slice]]:
    """Each stretch of adjacent runs, as its global start and its local slice."""
    stretches: list[tuple[int, slice]] = []
    local, end = 0, None
    for run in filter(None, runs):
        first, where = stretches.pop() if run.start == end else (run.start, slice(local, local))
        local, end = local + len(run), run.stop
        stretches.append((first, slice(where.start, local)))
    return stretches


def sharded_parameters(module: Any) -> Iterator[tuple[object, str, object]]:
    """(owner, attribute, DTensor) for `fully_shard`. After a forward pass the owner may show a gathered copy."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        # At its first forward pass, FSDP adopts whatever parameters the modules have been given since it was applied.
        adopts = group.is_sharded and not group._reset_sharded_params
        for parameter in group.fsdp_params:
            info = parameter._module_info
            value = getattr(info.module, info.param_name) if adopts else parameter.sharded_param
            yield info.module, info.param_name, value
            for owner, attribute in zip(info.shared_modules, info.shared_param_names, strict=True):
                yield owner, attribute, value


def flat_parameters(wrapper: Any) -> Iterator[tuple[object, str, object]]:
    """(owner, attribute, partition) for `FullyShardedDataParallel`, whose ranks each hold a run of one flat tensor."""
    if wrapper._handle is None or wrapper.training_state.name == "SUMMON_FULL_PARAMS":
        return
    flat = wrapper._handle.flat_param
    local = getattr(flat, "_local_shard", flat).detach()
    group = wrapper.process_group if wrapper._handle.uses_sharded_strategy else None
    found = {}
    for info, shape, here in zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True):
        held = []
        if here.in_shard:
            run = local.narrow(0, here.offset_in_shard, here.numel_in_shard)
            held = flat_boxes(run, here.intra_param_start_idx, tuple(shape))
        found[info.module, info.param_name] = Partition(tuple(shape), held, local.dtype, wrapper.compute_device, group)
        yield info.module, info.param_name, found[info.module, info.param_name]
    for shared in flat._shared_param_infos:
        yield shared.module, shared.param_name, found[shared.prim_module, shared.prim_param_name]


def zero3_partition(parameter: Any) -> object:
    """This rank's part of a ZeRO-3 parameter. Any other value is returned as it is.

    DeepSpeed leaves some parameters gathered after a pass, but only the partition is there at every step. Inside
    `GatheredParameters` the user has asked for the whole parameter, and may have changed it.
    """
    run = getattr(parameter, "ds_tensor", None)
    if run is None or getattr(parameter, "_ds_z3_gathered_param_context_depth", None):
        return parameter
    if run.status.name != "AVAILABLE" or hasattr(run, "ds_quant_scale"):
        raise WeightsError(
            "ZeRO-3 keeps this model's parameters on NVMe or quantised, where they cannot be read in place. "
            "Pass an iterator that gathers each parameter with deepspeed.zero.GatheredParameters."
        )
    group, shape = parameter.ds_process_group, tuple(parameter.ds_shape)
    start = run.ds_numel * dist.get_rank(group)
    count = max(0, min(run.ds_numel, parameter.ds_numel - start))  # the last ranks' runs end in padding
    return Partition(shape, flat_boxes(run.detach()[:count], start, shape), run.dtype, parameter.device, group)
