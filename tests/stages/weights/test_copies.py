from functools import partial
from math import prod
from random import Random

import pytest
import torch
import torch.nn.functional as F

from refit.stages.backends.weights.boxes import Boxes
from refit.stages.backends.weights.copies import Box, Kind, Tracer, row_major
from refit.stages.backends.weights.pretrained import Conversion, linked
from tests.stages.weights.samples import assemble, where

SHAPE = (4, 6, 2)
MOVES = {
    "chunk": lambda x: torch.chunk(x, 4, dim=1)[-1],
    "split": lambda x: torch.split(x, [1, 3])[1].tensor_split(4, dim=1)[2],
    "slices": lambda x: x[1, ..., None, -1:][2:-1],
    "transposes": lambda x: torch.transpose(x, 0, -1).permute(1, 2, 0)[3].T,
    "cat and stack": lambda x: torch.stack([torch.cat(x.unbind(2)[::-1], dim=-1), x.reshape(4, 12)], 1),
    "interleave": lambda x: x.reshape(4, 3, 2, 2).transpose(1, 2).reshape(SHAPE).contiguous(),
    "unrelated shape": lambda x: x.view(3, -1, 1, 8).squeeze(),
    "flat": lambda x: x.transpose(0, 1).reshape(-1),
    "across rows": lambda x: x.view(-1)[3:41].view(2, 19),
    "repeated": lambda x: x[:, :1].expand(4, 3, 2),
    "steps": lambda x: x[::2, 1::3],
    "empty part": lambda x: torch.cat([x[4:], x[1:]]).transpose(0, 2)[:, 1:],
}


def at_random(seed, x):
    pick = Random(seed)
    for _ in range(6):
        dim = pick.randrange(x.ndim)
        first, factor = pick.randrange(x.shape[dim]), pick.choice([n for n in range(1, 7) if x.numel() % n == 0])
        x = pick.choice(
            [
                x.narrow(dim, first, pick.randint(1, x.shape[dim] - first)),
                x.transpose(0, dim),
                x.reshape(factor, -1),
                x.reshape(-1, 1, factor),
                torch.cat(x.chunk(2, dim)[::-1], dim),
                torch.stack(x.unbind(dim), -1),
            ]
        )
    return x


MOVES |= {f"seed {seed}": partial(at_random, seed) for seed in range(40)}


def traced(move, shape=SHAPE):
    with Tracer() as tracer:
        return tracer, move(tracer.stand_in("x", Kind(torch.int64, shape)))


def halves(tensor):
    """As two ranks would hold it, each in memory of its own."""
    first = tensor.shape[-1] // 2
    corner = (0,) * (tensor.ndim - 1)
    return [((*corner, 0), tensor[..., :first].clone()), ((*corner, first), tensor[..., first:].clone())]


@pytest.mark.parametrize("move", MOVES)
def test_a_trace_says_where_torch_itself_puts_each_element(move):
    source = torch.arange(prod(SHAPE)).view(SHAPE)
    expected, (tracer, made) = MOVES[move](source), traced(MOVES[move])
    held = [(offset, torch.full_like(half, -1)) for offset, half in halves(expected)]
    for shard in tracer.shards(made, held):
        assert (shard.tensor == -1).all()
        shard.tensor.copy_(source[where(shard)])
    assert torch.equal(torch.cat([half for _, half in held], -1), expected)
    links = [Conversion("y", made.shape, copy) for copy in tracer.copies(made, "", 0, row_major(made.shape))]
    assert torch.equal(assemble(linked("x", Boxes(SHAPE, halves(source)), links))["y"], expected)


def test_padding_is_no_copy():
    tracer, made = traced(lambda x: F.pad(x, (0, 0, 1, 4)), (3, 2))
    (copy,) = tracer.copies(made, "", 0, made.stride())
    assert (made.shape, copy.box, copy.start, copy.stride) == ((8, 2), Box.around((3, 2)), 2, (2, 1))


@pytest.mark.parametrize(
    "compute",
    [
        torch.neg,
        lambda x: x * 2,
        lambda x: x.add_(1),
        lambda x: x.float(),
        lambda x: x[[1]],
        lambda x: torch.cat([x, torch.zeros(SHAPE)]),
        lambda x: torch.cat([x, x[:, 1:]]),
    ],
)
def test_anything_but_a_move_fails(compute):
    with pytest.raises(TypeError):
        traced(compute)
