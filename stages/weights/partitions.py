"""The parameters of FSDP and ZeRO-3 modules, found without a collective and without changing the module's state."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from refit.pipeline.errors import WeightsError
from refit.stages.weights.boxes import Partition, flat_boxes


def sharded_parameters(module: Any) -> Iterator[tuple[object, str, object]]:
    """(owner, attribute, DTensor) for `fully_shard`. After a forward pass the owner may show a gathered copy."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for parameter in (parameter for group in groups if group is not None for parameter in group.fsdp_params):
        info = parameter._module_info
        yield info.module, info.param_name, parameter.sharded_param
        for owner, attribute in zip(info.shared_modules, info.shared_param_names, strict=True):
            yield owner, attribute, parameter.sharded_param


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
            held = list(flat_boxes(run, here.intra_param_start_idx, tuple(shape)))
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
    held = list(flat_boxes(run.detach()[:count], start, shape)) if count else []
    return Partition(shape, held, run.dtype, parameter.device, group)
