from itertools import combinations, product

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor, init_device_mesh
from torch.distributed.tensor import Shard as Cut
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Shard
from refit.stages.backends.weights.boxes import flat_boxes
from refit.stages.capture import Capture
from refit.stages.engines.module import as_engine
from tests.stages.weights.ranks import on_ranks
from tests.stages.weights.samples import assemble, bits, drain, logits, step, tiny, write

PLACEMENTS = [Replicate(), Cut(0), Cut(1), _StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)]


def shard_model(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole_tensors():
    shapes = [(7, 5), (2, 1), (12, 12), (0, 3)]
    return {
        f"{shape} {first} {second}": (torch.arange(shape[0] * shape[1]).view(shape), [first, second])
        for shape, first, second in product(shapes, PLACEMENTS, PLACEMENTS)
    }


def capture_placements():
    mesh = init_device_mesh("cpu", (2, 2))
    cases = whole_tensors().items()
    return drain(Capture()({name: distribute_tensor(t, mesh, how, src_data_rank=None) for name, (t, how) in cases}))


def test_uneven_empty_replicated_and_strided_placements_on_a_2d_mesh_give_their_boxes():
    shards = [shard for rank in on_ranks(4, capture_placements) for shard in rank]
    assert bits(assemble(shards, replicated=True)) == bits({name: t for name, (t, _) in whole_tensors().items()})


def capture_odd_ones():
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    with pytest.raises(WeightsError, match=r"'w' is placed .*Partial"):
        Capture()({"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])})
    with pytest.raises(WeightsError, match=r"'w' .* should hold \(2,\)"):
        Capture()({"w": DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Cut(0)], shape=(4,), stride=(1,))})
    half = distribute_tensor(torch.arange(3), mesh, [Cut(0)])
    return drain(Capture()([Shard("w", half, (6,), (0,)), Shard("w", half + 3, (6,), (3,))]))


def test_a_dtensor_can_be_a_box_of_another_tensor_but_cannot_be_partial_or_misshapen():
    assert assemble(s for rank in on_ranks(2, capture_odd_ones) for s in rank)["w"].tolist() == list(range(6))


def sample(kind):
    if kind == "packed experts":
        return tiny("qwen3_moe", num_experts=5)
    model = tiny(tie_word_embeddings=True)
    if kind in ("lora", "dora"):
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", use_dora=kind == "dora"))
        step(model)
    return model


def capture_wrapped(kind):
    model = sample(kind)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif kind.startswith("flat"):
        policy = ModuleWrapPolicy({type(model.model.layers[0])})
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params="original" in kind
        )
    elif kind == "fsdp and tp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for layer in model.model.layers:
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
            parallelize_module(layer.mlp, mesh["tp"], plan)
        shard_model(model, mesh["dp"])
    else:
        shard_model(model)
    logits(model)  # leaves the root's parameters gathered
    result = Capture()(model)
    return drain(result), result.ties, dict(result.files)


@pytest.mark.parametrize(
    "kind",
    ["ddp", "fsdp", "fsdp and tp", "flat fsdp", "flat fsdp, original parameters", "packed experts", "lora", "dora"],
)
def test_the_ranks_of_a_wrapped_model_add_up_to_the_bare_model(kind):
    results = on_ranks(4 if kind == "fsdp and tp" else 3, capture_wrapped, kind)
    bare = Capture()(sample(kind))
    shards = [shard for held, _, _ in results for shard in held]
    assert bits(assemble(shards, replicated=kind in ("ddp", "fsdp and tp"))) == bits(assemble(drain(bare)))
    assert {alias: name for _, ties, _ in results for alias, name in ties.items()} == bare.ties
    assert all(files == bare.files for _, _, files in results)


def write_sharded(tensors):
    model = shard_model(tiny("qwen3_moe", seed=1, num_experts=5))
    write(as_engine(model), tensors)
    # The expected logits are computed here too, since their last bits depend on the number of threads.
    return logits(model), logits(sample("packed experts"))


def test_packed_experts_are_written_into_a_sharded_model():
    source = sample("packed experts")
    for outputs, expected in on_ranks(3, write_sharded, assemble(drain(Capture()(source)))):
        assert torch.equal(outputs, expected)


def test_any_run_of_a_flattened_tensor_is_cut_into_its_boxes():
    whole = torch.arange(24).view(2, 3, 4)
    for low, high in combinations(range(25), 2):
        runs = [(0, low), (low, high), (high, 24)]
        found = [box for a, b in runs for box in flat_boxes(whole.view(-1)[a:b], a, (2, 3, 4))]
        assert torch.equal(assemble(Shard("w", view, (2, 3, 4), offset) for offset, view in found)["w"], whole)
