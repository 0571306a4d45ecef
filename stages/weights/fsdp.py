"""The sharded parameters of FSDP modules, found without a collective and without changing the module's state."""

from collections.abc import Iterator
from typing import Any

from refit.stages.weights.boxes import Boxes, flat_boxes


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
    """(owner, attribute, boxes) for `FullyShardedDataParallel`, whose ranks each hold a run of one flat tensor."""
    if wrapper._handle is None or wrapper.training_state.name == "SUMMON_FULL_PARAMS":
        return
    flat = wrapper._handle.flat_param
    local = getattr(flat, "_local_shard", flat).detach()
    found = {}
    for info, shape, here in zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True):
        held = []
        if here.in_shard:
            run = local.narrow(0, here.offset_in_shard, here.numel_in_shard)
            held = list(flat_boxes(run, here.intra_param_start_idx, tuple(shape)))
        found[info.module, info.param_name] = Boxes(tuple(shape), held)
        yield info.module, info.param_name, found[info.module, info.param_name]
    for shared in flat._shared_param_infos:
        yield shared.module, shared.param_name, found[shared.prim_module, shared.prim_param_name]
