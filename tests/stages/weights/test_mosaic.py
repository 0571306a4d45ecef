from functools import partial
from math import prod
from random import Random

import pytest
import torch
import torch.nn.functional as F

from refit.pipeline.geometry.tensors import Shard
from refit.stages.backends.weights.mosaic import Mosaic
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


@pytest.mark.parametrize("move", MOVES)
def test_tiles_say_where_torch_itself_puts_each_element(move):
    source = torch.arange(prod(SHAPE)).view(SHAPE)
    with torch.inference_mode():
        expected, mosaic = MOVES[move](source), MOVES[move](Mosaic.of("x", SHAPE))
    halves = [((0, 0, 0), source[:, :1]), ((0, 1, 0), source[:, 1:])]
    found = [view for tile in mosaic.tiles for half in halves if (view := tile.view(*half))]
    assert torch.equal(assemble(Shard("y", view, mosaic.shape, offset) for offset, view in found)["y"], expected)
    for tile in mosaic.tiles:
        offset, view = tile.inverse("y").view((0,) * expected.ndim, expected)
        assert torch.equal(view, source[where(Shard("x", view, SHAPE, offset))])


def test_padding_has_no_tile():
    mosaic = F.pad(Mosaic.of("x", (3, 2)), (0, 0, 1, 4))
    assert (tuple(mosaic.shape), [(tile.offset, tile.size) for tile in mosaic.tiles]) == ((8, 2), [((1, 0), (3, 2))])


@pytest.mark.parametrize(
    "compute",
    [torch.neg, lambda x: x * 2, lambda x: x.float(), lambda x: x[[1]], lambda x: x[9], lambda x: x.permute(0, 0, 1)],
)
def test_anything_but_a_move_fails(compute):
    with pytest.raises((TypeError, AttributeError, IndexError)):
        compute(Mosaic.of("x", SHAPE))
