import pytest
import torch
from torch import nn

from refit.pipeline.errors import ConfigError, WeightsError
from refit.pipeline.geometry.tensors import Shard
from refit.stages.engines.module import as_engine
from tests.stages.weights.samples import bits, schema_of, tiny, write


def network():
    module = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    module[1].register_buffer("cache", torch.ones(2), persistent=False)
    return module


TARGETS = {
    "module": lambda module: module,
    "compiled": lambda module: torch.compile(module, backend="eager"),
    "state dict": nn.Module.state_dict,
    "a wrapper's state dict": lambda module: nn.DataParallel(torch.compile(module, backend="eager")).state_dict(),
    "shards": lambda module: [Shard(*pair) for pair in module.state_dict(keep_vars=True).items()],
}


@pytest.mark.parametrize("kind", TARGETS)
def test_a_target_is_written_in_place(kind):
    source, target = network(), network()
    engine = as_engine(TARGETS[kind](target))
    assert write(engine, source.state_dict()) == set()
    assert bits(target) == bits(source)
    assert as_engine(engine) is engine


def test_every_tied_name_has_a_shard():
    model = tiny(tie_word_embeddings=True)
    stored = dict(model.named_parameters())
    for ties in ({}, {"lm_head.weight": "model.embed_tokens.weight"}):
        assert {shard.name for shard in as_engine(model).shards(schema_of(stored, ties))} == set(model.state_dict())


MOVES = {
    "new data": lambda module: setattr(module[0].weight, "data", torch.ones(3, 2)),
    "new parameter": lambda module: setattr(module[0], "weight", nn.Parameter(torch.ones(3, 2))),
    "new buffer": lambda module: setattr(module[1], "running_var", torch.ones(3)),
    "new layer": lambda module: module.__setitem__(0, nn.Linear(2, 3)),
    "there and back": lambda module: module.double().float(),
    "shared memory": nn.Module.share_memory,
}


@pytest.mark.parametrize("move", MOVES)
def test_shards_are_the_same_object_until_memory_moves(move):
    source, target = network(), network()
    engine = as_engine(target)
    first = engine.shards(schema_of(source.state_dict()))
    target[0].weight.detach().add_(1)
    target[1].cache = torch.zeros(5)
    assert engine.shards(schema_of(source.state_dict())) is first
    MOVES[move](target)
    write(engine, source.state_dict())
    assert bits(target) == bits(source)


def test_a_mapping_is_followed_when_an_entry_is_replaced_or_renamed():
    target = {"a": torch.zeros(2)}
    engine, schema = as_engine(target), schema_of(target)
    assert engine.shards(schema) is engine.shards(schema)
    target["a"] = torch.ones(2)
    assert engine.shards(schema)[0].tensor.data_ptr() == target["a"].data_ptr()
    target["b"] = target.pop("a")
    assert [shard.name for shard in engine.shards(schema)] == ["b"]


def test_a_state_dict_of_copies_is_refused():
    module = network()
    module.register_state_dict_post_hook(lambda _, state, *__: state.update({"0.bias": state["0.bias"].clone()}))
    with pytest.raises(WeightsError, match=r"copies, not its memory, for '0\.bias'"):
        write(as_engine(module), module.state_dict())


@pytest.mark.parametrize("target", [None, "path", torch.ones(2), [torch.ones(2)], network().named_parameters()])
def test_what_cannot_be_written_into_is_refused(target):
    with pytest.raises(ConfigError, match="Cannot install into"):
        as_engine(target)
