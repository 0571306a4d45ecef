import pytest
import torch
from torch import nn

from refit.stages.engines.servers.loader_trace import NotPlainError, owners, trace, views
from tests.stages.engines.toy_server import Model, blank, schema_of, weights


class OneWeight(nn.Module):
    def __init__(self, shape, load):
        super().__init__()
        self.w, self.load = blank(*shape), load

    def load_weights(self, weights):
        for _, tensor in weights:
            self.load(self, tensor)


def write_through_the_trace(model, tensors):
    schema = schema_of(tensors)
    for shard in views(trace(model, schema), owners(model), schema):
        box = tuple(slice(at, at + size) for at, size in zip(shard.offset, shard.tensor.shape, strict=True))
        shard.tensor.copy_(tensors[shard.name][box])


@pytest.mark.parametrize("ranks", [1, 2])
def test_writing_through_the_trace_equals_the_loaders_own_load(ranks):
    traced, loaded = Model(ranks), Model(ranks)
    write_through_the_trace(traced, weights(1))
    loaded.load_weights(weights(1).items())
    assert all(map(torch.equal, traced.parameters(), loaded.parameters()))


def test_tracing_writes_nothing():
    model = Model()
    for parameter in model.parameters():
        parameter.fill_(7)
    trace(model, schema_of(weights(0)))
    assert all((parameter == 7).all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("source", "target", "pick"),
    [
        ((12, 4), (2, 2, 4), lambda t: t.view(2, 3, 2, 4)[:, 1]),  # k of a qkv that is interleaved by head
        ((6, 4), (3, 4), lambda t: t[1::2]),
        ((3, 4, 5), (5, 2), lambda t: t[2, 1:3].t()),
        ((4, 1, 3), (4, 3), lambda t: t.squeeze(1)),
        ((4,), (2, 4), lambda t: t),  # one source in two places
        ((), (1,), lambda t: t.reshape(1)),
    ],
)
def test_any_view_that_is_made_of_boxes_is_traced(source, target, pick):
    tensor = (torch.arange(torch.Size(source).numel()) + 1).view(source).bfloat16()
    model = OneWeight(target, lambda model, tensor: model.w.data.copy_(pick(tensor)))
    write_through_the_trace(model, {"w": tensor})
    assert torch.equal(model.w, pick(tensor).expand(target))


def test_padding_that_is_zeroed_by_a_copy_is_still_plain():
    def load(model, tensor):
        model.w.data[2:].copy_(torch.zeros_like(model.w.data[2:]))
        model.w.data[:2].copy_(tensor)

    model = OneWeight((3,), load)
    write_through_the_trace(model, {"w": torch.ones(2).bfloat16()})
    assert model.w.tolist() == [1, 1, 0]


def swallowing(model, tensor):
    try:
        model.w.data.copy_(tensor + 1)
    except Exception:
        model.w.data.copy_(tensor)


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda m, t: m.w.data.copy_(t * 2), "aten.mul"),
        (lambda m, t: m.w.data.copy_(t.float()), "_to_copy"),
        (lambda m, t: m.w.data.copy_(t).add_(1), "aten.add_"),
        (lambda m, t: setattr(m, "derived", m.w.data.copy_(t).t().contiguous()), "aten.clone"),
        (lambda m, t: m.w.data.view(-1)[:6].copy_(t.view(-1)[:6]), "not made of boxes"),
        (lambda m, t: m.w.data.view(torch.int16).copy_(t.view(torch.int16)), "casts"),
        (lambda m, t: m.missing, "AttributeError"),
        (swallowing, "aten.add"),
    ],
)
def test_a_loader_that_does_more_than_copy_is_refused_with_the_reason(load, reason):
    model = OneWeight((4, 4), load)
    with pytest.raises(NotPlainError, match=reason):
        trace(model, schema_of({"w": torch.ones(4, 4).bfloat16()}))
    assert not model.w.any()


def test_what_a_loader_assigns_does_not_reach_the_serving_model():
    model = OneWeight((2,), lambda model, tensor: setattr(model, "w", nn.Parameter(tensor)))
    before = model.w
    with pytest.raises(NotPlainError, match="keeps 'w' itself"):
        trace(model, schema_of({"w": torch.ones(2).bfloat16()}))
    assert model.w is before
