"""Seeded random pairs of layouts, with random shapes, dtypes, densities, graphs and chunk sizes."""

import random
from math import prod

import torch
import torch.distributed as dist

import refit
from refit.pipeline.geometry.tensors import Shard
from tests.stages.weights.ranks import on_ranks
from tests.stages.weights.samples import GRAPHS, where


def random_boxes(rng, offset, size, depth):
    """Cut a box at random, along any dimension."""
    long = [dim for dim, length in enumerate(size) if length > 1]
    if not long or not depth or rng.random() < 0.2:
        return [(offset, size)]
    dim = rng.choice(long)
    cut = rng.randrange(1, size[dim])

    def put(values, value):
        return (*values[:dim], value, *values[dim + 1 :])

    low = random_boxes(rng, offset, put(size, cut), depth - 1)
    return low + random_boxes(rng, put(offset, offset[dim] + cut), put(size, size[dim] - cut), depth - 1)


def random_layout(rng, tensors, ranks, rank):
    """`rank`'s zeroed shards, where each box goes to one rank or several, and some lie transposed in memory."""
    shards = []
    for name, tensor in tensors.items():
        for offset, size in random_boxes(rng, (0,) * tensor.ndim, tuple(tensor.shape), 3):
            owners, transposed = rng.sample(range(ranks), rng.choice([1, 1, ranks])), rng.random() < 0.3
            memory = torch.zeros(size[::-1] if transposed else size, dtype=tensor.dtype)
            view = memory.permute(tuple(reversed(range(len(size))))) if transposed else memory
            if rank in owners:
                shards.append(Shard(name, view, tuple(tensor.shape), offset))
    return shards


def random_history(rng):
    shapes = [[rng.choice([1, 2, 7, 33]) for _ in range(rng.randrange(4))] for _ in range(rng.randint(1, 4))]
    dtypes = [rng.choice([torch.uint8, torch.bfloat16, torch.float32, torch.int64]) for _ in shapes]
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    values = [torch.zeros(prod(shape)) for shape in shapes]
    for share in (1, *rng.choices([0, 0.02, 0.3, 1], k=3)):
        fresh = [torch.randint(256, v.shape, generator=generator) for v in values]
        values = [
            torch.where(torch.rand(v.shape, generator=generator) < share, f, v)
            for v, f in zip(values, fresh, strict=True)
        ]
        yield {
            f"t{i}": v.to(dtype).view(shape)
            for i, (v, dtype, shape) in enumerate(zip(values, dtypes, shapes, strict=True))
        }


def reshard_at_random(uri, seeds):
    rank = dist.get_rank()
    groups = {size: dist.new_group(list(range(size))) for size in (1, 2, 3, 4)}
    for seed in seeds:
        rng = random.Random(seed)
        history, (writers, readers) = list(random_history(rng)), rng.choices([1, 2, 3, 4], k=2)
        source, target = (random_layout(rng, history[0], ranks, rank) for ranks in (writers, readers))
        overrides = [
            f"uri={uri}/{seed}",
            f"graph={rng.choice([GRAPHS[0], *GRAPHS])}",
            f"chunk_bytes={rng.choice([256, 4096, 65536])}",
        ]
        if rank < writers:
            with refit.publisher(*overrides, "capture.nonfinite=allow", group=groups[writers]) as publisher:
                for tensors in history:
                    for shard in source:
                        shard.tensor.copy_(tensors[shard.name][where(shard)])
                    publisher.publish(source)
        dist.barrier()
        if rank < readers:
            with refit.subscriber(target, overrides[0], group=groups[readers]) as subscriber:
                for number in rng.choices([1, 2, 3, 4], k=4):
                    subscriber.sync(f"v{number}")
                    assert all(torch.equal(s.tensor, history[number - 1][s.name][where(s)]) for s in target), seed


def test_any_layout_reaches_any_other(tmp_path):
    on_ranks(4, reshard_at_random, tmp_path, range(14))
