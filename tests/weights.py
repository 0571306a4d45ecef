"""Small models, steps and exact comparison, for tests of the core."""

import torch

from refit.pipeline.geometry.tensors import INTEGERS

GRAPHS = ("sparse_delta", "xor_delta", "full")
DELTA_GRAPHS = GRAPHS[:2]


def raw(tensor):
    """A tensor's bytes, in row-major order."""
    return (
        tensor.detach()
        .view(INTEGERS[tensor.itemsize])
        .cpu()
        .clone(memory_format=torch.contiguous_format)
        .reshape(-1)
        .view(torch.uint8)
    )


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(raw(found[name]), raw(tensor)), name


def noise(shape, dtype, generator):
    """Random bits, NaN payloads among them."""
    count = torch.Size(shape).numel() * dtype.itemsize
    if not count:
        return torch.empty(shape, dtype=dtype)
    bits = torch.randint(2 if dtype is torch.bool else 256, (count,), dtype=torch.uint8, generator=generator)
    return bits.view(dtype).view(shape)


def model(seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embed": (300, 64), "left": (64, 64), "right": (64, 64), "experts": (3, 16, 32), "norm": (64,)}
    weights = {name: (torch.randn(shape, generator=generator) / 50).bfloat16() for name, shape in shapes.items()}
    weights["router"] = torch.randn(7, generator=generator)
    return {name: tensor.to(device) for name, tensor in weights.items()}


def step(weights, share=0.02, seed=1):
    """Move about `share` of the elements by one step in the last place, in place."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in weights.values():
        bits = tensor.detach().view(INTEGERS[tensor.itemsize])
        moved = (torch.rand(tensor.shape, generator=generator) < share).to(bits)
        bits.bitwise_xor_(moved) if tensor.dtype is torch.bool else bits.add_(moved)
    return weights


def blank(weights):
    return {
        name: torch.zeros(t.shape, dtype=INTEGERS[t.itemsize], device=t.device).view(t.dtype)
        for name, t in weights.items()
    }


def cloned(weights):
    return {name: tensor.clone() for name, tensor in weights.items()}
