"""The toy server's model as one array of 16-bit words, and the parts of it that a rank holds."""

import math

import numpy as np
import torch

import refit
from tests.stages.engines.toy_server import SHAPES, weights

SEED = np.concatenate([tensor.view(torch.int16).numpy().ravel() for tensor in weights(0).values()])
_ENDS = np.cumsum([math.prod(shape) for shape in SHAPES.values()])
PLACES = {
    name: places.reshape(SHAPES[name])
    for name, places in zip(SHAPES, np.split(np.arange(len(SEED)), _ENDS[:-1]), strict=True)
}


NAN = 0x7FC0


def is_finite(words):
    return not (words == NAN).any()


def _boxes(rank, size, by_column):
    """Each rank has all of `k`, one has each expert, and the rest is split."""
    for name, places in PLACES.items():
        if name == "k" or (name.startswith("experts") and int(name[-1]) % size == rank):
            yield name, places, (0, 0)
        elif not name.startswith("experts"):
            axis = int(name == by_column)
            parts = np.array_split(places, size, axis)
            start = sum(part.shape[axis] for part in parts[:rank])
            yield name, parts[rank], (0, start) if axis else (start, 0)


class Part:
    """One rank's `memory`, and the `shards` in it. With `mixed`, the words of `k` are read as fp32."""

    def __init__(self, words, mixed, rank=0, size=1, by_column=None):
        boxes = list(_boxes(rank, size, by_column))
        self.places = np.concatenate([places.ravel() for _, places, _ in boxes])
        self.memory, self.shards = words[self.places], []
        flat = torch.from_numpy(self.memory).split([places.size for _, places, _ in boxes])
        for (name, places, offset), tensor in zip(boxes, flat, strict=True):
            tensor = tensor.view(places.shape).view(torch.float32 if mixed and name == "k" else torch.bfloat16)
            self.shards.append(refit.Shard(name, tensor, tuple(tensor.shape) if name == "k" else SHAPES[name], offset))

    def load(self, words):
        self.memory[:] = words[self.places]

    def holds(self, words):
        return self.memory.tobytes() == words[self.places].tobytes()
