from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

from refit.stages.backends.weights.copies import Box, Copy, Kind
from refit.stages.engines.loader.trace import MOST_BOXES, padding, trace
from tests.stages.engines.toy_server import Host, Model, blank, weights


class OneWeight(nn.Module):
    def __init__(self, shape, load):
        super().__init__()
        self.w, self.load = blank(*shape), load

    def load_weights(self, weights):
        for _, tensor in weights:
            self.load(self, tensor)


def traced(model, tensors):
    host = Host(None, {}, dummy=True)
    host.model = model
    return trace(host, {name: Kind(tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()})


def write_through_the_trace(model, tensors):
    found = traced(model, tensors)
    assert (found.failure, found.computed) == (None, [])
    for copy in found.copies:
        copy.view(model.get_parameter(copy.owner)).copy_(copy.box.of(tensors[copy.name]))


def counting(*shape):
    return (torch.arange(torch.Size(shape).numel()) + 1).view(shape).bfloat16()


@pytest.mark.parametrize("ranks", [1, 2])
def test_writing_through_the_trace_equals_the_loaders_own_load(ranks):
    written, loaded = Model(ranks), Model(ranks)
    write_through_the_trace(written, weights(1))
    loaded.load_weights(weights(1).items())
    assert all(map(torch.equal, written.parameters(), loaded.parameters()))


@pytest.mark.parametrize(
    ("source", "target", "pick"),
    [
        ((12, 4), (2, 2, 4), lambda t: t.view(2, 3, 2, 4)[:, 1]),  # k of a qkv that is interleaved by head
        ((12, 4), (4, 4), lambda t: t.view(2, 3, 2, 4)[:, 1].reshape(4, 4)),
        ((6, 4), (3, 4), lambda t: t[1::2]),
        ((3, 4, 5), (5, 2), lambda t: t[2, 1:3].t()),
        ((3, 4), (12,), lambda t: t.t().contiguous().view(-1)),
        ((4, 4), (10,), lambda t: t.view(-1)[3:13]),
        ((4, 1, 3), (4, 3), lambda t: t.squeeze(1)),
        ((4,), (2, 4), lambda t: t),  # one source in two places
        ((), (1,), lambda t: t.reshape(1).clone()),
        ((4, 4), (3, 4), lambda t: torch.cat([t[2:], t[:2].clone()])[1:]),
        ((4, 4), (4, 6), lambda t: torch.cat([t, torch.zeros(4, 2, dtype=t.dtype, device=t.device)], -1)),
        ((4, 4), (4, 4), lambda t: t.float()),
    ],
)
def test_any_rearrangement_that_is_made_of_boxes_is_traced(source, target, pick):
    model = OneWeight(target, lambda model, tensor: model.w.data.copy_(pick(tensor)))
    write_through_the_trace(model, {"w": counting(*source)})
    assert torch.equal(model.w, pick(counting(*source)).bfloat16().expand(target))


def test_a_loader_may_look_things_up_in_a_table_of_the_models():
    model = OneWeight((2, 4), lambda m, t: m.w.data[m.expert_map[1].item()].copy_(t))
    model.register_buffer("expert_map", torch.tensor([-1, 1]), persistent=False)
    write_through_the_trace(model, {"w": counting(4)})
    assert model.w.tolist() == [[0] * 4, [1, 2, 3, 4]]


def test_padding_is_what_no_copy_writes():
    copies = [Copy("w", Box((0, 0), (2, 3)), "w", start, (4, 1)) for start in (0, 12)]
    marks = torch.zeros(6, 4)
    for part in [copy.view(marks) for copy in copies] + [box.of(marks) for box in padding((6, 4), copies)]:
        part += 1
    assert (marks == 1).all()


def through_a_buffer(model, tensor):
    padded = torch.zeros(4, 4, dtype=tensor.dtype)
    padded[:2] = tensor[:2]
    model.w.data.copy_(padded)


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda m, t: m.w.data.copy_(t * 2), "aten.mul"),
        (lambda m, t: m.w.data.copy_(t.half()), "casts to torch.float16"),
        (lambda m, t: m.w.data.copy_(t).add_(1), "aten.add_"),
        (lambda m, t: m.w.data.copy_(t.add_(1)), "aten.add_"),
        (lambda m, t: m.w.data.fill_(t[0, 0].item()), "inspects"),
        (lambda m, t: m.w.data.view(torch.int16).copy_(t.view(torch.int16)), "rearranges"),
        (lambda m, t: setattr(m, "w", nn.Parameter(t)), "keeps"),
        (through_a_buffer, "aten.copy_"),
    ],
)
def test_a_loader_that_does_more_than_copy_is_noted_with_the_reason(load, reason):
    model = OneWeight((4, 4), load)
    ((owner, computed),) = traced(model, {"w": counting(4, 4)}).computed
    assert owner == "w" and reason in computed.reason


def test_a_copy_of_too_many_boxes_is_noted_as_a_rearrangement():
    model = OneWeight((MOST_BOXES + 1, 2), lambda m, t: m.w.data.copy_(t[::2]))
    found = traced(model, {"w": counting(2 * MOST_BOXES + 2, 2)})
    assert found.copies == [] and "rearranges" in found.computed[0][1].reason


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda m, t: m.missing, "AttributeError at 'w'"),
        (lambda m, t: m.w.data_ptr(), "address"),
        (lambda m, t: t.any() and m.w.data.copy_(t), "depends on the values"),
    ],
)
def test_a_loader_that_cannot_be_followed_gives_no_trace(load, reason):
    assert reason in traced(OneWeight((4, 4), load), {"w": counting(4, 4)}).failure


def test_after_any_trace_every_tensor_and_attribute_of_the_serving_model_is_as_before():
    @dataclass
    class Pending:
        halves: dict = field(default_factory=dict)

    class Meddling(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.pending, self.seen, self.plain = blank(2, 2, 4), Pending(), [], torch.ones(2)
            self.register_buffer("count", torch.tensor(0))
            self.w.weight_loader = self.load
            original = self.load_weights
            self.load_weights = lambda weights: original(weights)  # as vLLM wraps it

        def load(self, parameter, tensor):
            parameter.data = parameter.data.reshape(4, 4)
            parameter.data.copy_(tensor)
            parameter.loaded = self.loaded = self.pending.halves["w"] = True
            self.seen.append(tensor)
            self.count += 1
            self.plain.zero_()

        def load_weights(self, weights):
            for _, tensor in weights:
                self.w.weight_loader(self.w, tensor)

    model = Meddling()
    before = set(vars(model)), set(vars(model.w)), model.w.data_ptr(), model.w.shape
    assert len(traced(model, {"w": counting(4, 4)}).copies) == 1
    assert (set(vars(model)), set(vars(model.w)), model.w.data_ptr(), model.w.shape) == before
    assert (model.pending, model.seen, model.count, model.plain.tolist()) == (Pending(), [], 0, [1, 1])
    assert not model.w.any()
