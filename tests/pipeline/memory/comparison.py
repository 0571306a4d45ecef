"""A random run of a few steps, made once with numba on the host and once with another back end on any device."""

import json
import random
from pathlib import Path

import pytest
import torch

import refit
from refit.pipeline.geometry.tensors import DTYPES, INTEGERS
from tests.weights import assert_same_bits, cloned, noise

_SHAPES = [(), (0, 8), (5,), (4104,), (3, 1400), (9, 333), (40, 64), (2, 4200), (3, 6, 16)]
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Failing(refit.Engine):
    """Its `refresh` fails once for each version in `failures`."""

    def __init__(self, shards):
        self.own, self.failures = shards, set()

    def shards(self, schema):
        return self.own

    def refresh(self, change):
        if change.version in self.failures:
            self.failures.remove(change.version)
            raise RuntimeError("no")


def _layout(draw, shape):
    """The shape of a buffer, and how to take a view of `shape` from it: shifted, padded, turned or spaced."""
    kind, shift, size = draw.randrange(6), draw.choice([1, 3, 8]), torch.Size(shape).numel()
    if kind < 2 or not shape:
        return (size + 16,), lambda flat: flat[kind % 2 * shift :][:size].view(shape)
    if kind < 4:
        return (*shape[:-1], shape[-1] + 2 * shift), lambda padded: padded[..., shift:-shift]
    if kind == 4:
        return shape[::-1], lambda turned: turned.permute(*reversed(range(len(shape))))
    return (*shape[:-1], 2 * shape[-1]), lambda spaced: spaced[..., 1::2]


def _held(draw, kinds, device):
    """Shards of these tensors, some split in two, and the buffers that they are views of."""
    shards, buffers = [], []
    for name, (shape, dtype) in kinds.items():
        boxes = [((0,) * len(shape), shape)]
        if shape and min(shape) > 1 and draw.random() < 0.4:
            dim = draw.randrange(len(shape))
            middle = draw.choice([shape[dim] // 2, draw.randrange(1, shape[dim])])
            boxes = [
                ((0,) * dim + (start,) + (0,) * (len(shape) - dim - 1), (*shape[:dim], length, *shape[dim + 1 :]))
                for start, length in ((0, middle), (middle, shape[dim] - middle))
            ]
        for offset, size in boxes:
            whole, view = _layout(draw, size)
            buffers.append(torch.ones(whole, dtype=INTEGERS[dtype.itemsize], device=device))
            shards.append(refit.Shard(name, view(buffers[-1]).view(dtype), shape, offset))
    return shards, buffers


def _box(whole, shard):
    box = tuple(slice(at, at + n) for at, n in zip(shard.offset, shard.tensor.shape, strict=True))
    return whole.view(INTEGERS[whole.itemsize])[box]


def run(seed, folder, backend, device="cpu", tensors=5):
    """Gives the stored records, each version's digests, and the generator's buffers after each install and undo."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    cast = draw.choice([None, None, *_FLOATS[:3]])
    dtypes = [*DTYPES.values(), *_FLOATS[:3] * (12 if cast else 3)]
    kinds = {f"t{n}": (draw.choice(_SHAPES), draw.choice(dtypes)) for n in range(tensors)}
    published = {name: (shape, cast if cast and dtype in _FLOATS else dtype) for name, (shape, dtype) in kinds.items()}
    (weights, _), (target, buffers) = _held(draw, kinds, device), _held(draw, published, device)
    wholes = {name: noise(*kind, generator) for name, kind in kinds.items()}
    graph, base = draw.choice(["sparse_delta"] * 3 + ["xor_delta", "full"]), draw.choice(["host", "device"])
    shared = (f"uri={folder}", f"device_bytes={draw.choice([1 << 16, 1 << 18, 1 << 28])}", "snapshot.mode=never")
    chosen = [f"graph={graph}", f"diff.backend={backend}", f"chunk_bytes={draw.choice([8192, 1 << 20])}"]
    chosen += [f"diff.base={base}"] * (graph != "full" and backend != "numba")
    chosen += [f"capture.dtype={str(cast).removeprefix('torch.')}"] * bool(cast)
    engine, seen = Failing(target), []
    with (
        refit.publisher(*shared, *chosen, "capture.nonfinite=allow") as sender,
        refit.subscriber(engine, *shared, f"install.backend={backend}") as receiver,
    ):
        for number in range(1, 4):
            for whole in wholes.values():
                bits, fresh = (
                    t.view(INTEGERS[t.itemsize]) for t in (whole, noise(whole.shape, whole.dtype, generator))
                )
                share = draw.choice([0, 0.002, 0.01, 0.01, 0.1, 0.25, 1])
                bits.copy_(torch.where(torch.rand(whole.shape, generator=generator) < share, fresh, bits))
                if cast and whole.dtype in _FLOATS:  # torch itself casts a NaN to different bits in different loops
                    whole.copy_(torch.where(whole.isnan(), 0, whole))
            for shard in weights:
                shard.tensor.view(INTEGERS[shard.tensor.itemsize]).copy_(_box(wholes[shard.name], shard))
            streamed = number > 1 and draw.random() < 0.15
            staged = sender.stage(iter(weights) if streamed else weights)
            for shard in weights:  # the trainer is free
                shard.tensor.view(INTEGERS[shard.tensor.itemsize]).zero_()
            seen.append(staged.publish().changed_bytes)
            if draw.random() < 0.4:
                engine.failures.add(f"v{number}")
                with pytest.raises(refit.InstallError, match="wholly at"):
                    receiver.sync()
                seen.append([buffer.tolist() for buffer in buffers])
            if number == 3 or draw.random() < 0.8:  # else the next install is of two versions
                seen.append(receiver.sync().changed_bytes)
                seen.append([buffer.tolist() for buffer in buffers])
    for shard in target:
        expected = _box(wholes[shard.name].to(shard.tensor.dtype), shard)
        assert torch.equal(shard.tensor.view(expected.dtype).cpu(), expected), shard.name
    stored = sorted(path for path in Path(folder).rglob("*") if path.suffix in (".bin", ".safetensors"))
    entries = [json.loads(path.read_bytes()) for path in sorted(Path(folder).glob("_refit/log/*.json"))]
    assert stored and len(entries) == 3
    return [path.read_bytes() for path in stored], [entry["fingerprint"] for entry in entries], seen


def assert_gaps_are_stored_as_by_numba(folder, device="cpu", device_bytes=1 << 28):
    """One chunk, whose gaps lead across words, blocks and tensors with no change, and take up to three bytes."""
    stored, changed = {}, {"a": [0, 31, 32, 95, 4095], "b": [], "c": [66_000, 66_001], "d": [4096, 4099]}
    for backend, where in (("numba", "cpu"), ("triton", device)):
        sizes = {"a": 8200, "b": 7, "c": 66_100, "d": 4100}
        weights = {name: torch.zeros(size, dtype=torch.int16, device=where) for name, size in sizes.items()}
        shared = (f"uri={folder / backend}", "snapshot.mode=never", f"device_bytes={device_bytes}")
        with (
            refit.publisher(*shared, f"diff.backend={backend}") as sender,
            refit.subscriber(target := cloned(weights), *shared, f"install.backend={backend}") as receiver,
        ):
            sender.publish(weights)
            for name, places in changed.items():
                weights[name][places] = torch.tensor([1, -1, 300, -32768, 2][: len(places)]).to(weights[name])
            sender.publish(weights)
            receiver.sync()
        assert_same_bits(target, weights)
        stored[backend] = [path.read_bytes() for path in sorted((folder / backend).rglob("*.bin"))]
    assert stored["triton"] == stored["numba"] and len(stored["numba"]) == 2


def assert_same_as_numba(seed, folder, backend, device="cpu", tensors=5):
    expected = run(seed, folder / "numba", "numba", "cpu", tensors)
    assert run(seed, folder / backend, backend, device, tensors) == expected
