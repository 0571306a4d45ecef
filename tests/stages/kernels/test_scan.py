import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import refit
from refit.pipeline.memory.bits import to_torch
from refit.pipeline.memory.chunk import Chunk, Op
from refit.stages.diff import HostScanner, SparseDiff, differing
from refit.stages.encode import PlanesEncode


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize("back_end", [np.asarray, to_torch])
def test_both_back_ends_find_exactly_the_elements_that_differ(width, back_end):
    random = np.random.default_rng(width)
    for size in (1, 63, 64, 65, 1000, 4096):
        for share, op in itertools.product((0, 0.01, 0.2, 1), Op):
            old = random.integers(256, size=size * width, dtype=np.uint8).view(f"u{width}")
            changed = random.random(size) < share
            new = old ^ (changed.astype(old.dtype) << random.integers(8 * width, size=size).astype(old.dtype))
            delta = differing(back_end(new), back_end(old), size // 2, op)
            count, positions, values = delta.changed_bytes // width, delta.positions, delta.values
            at = np.flatnonzero(changed) if changed.sum() <= size // 2 else slice(None)
            assert count == changed.sum()
            assert positions is None if isinstance(at, slice) else positions.tolist() == at.tolist()
            assert values.tolist() == {Op.SET: new, Op.ADD: new - old, Op.XOR: new ^ old}[op][at].tolist()


def test_arrays_that_are_not_alike_are_refused_before_the_kernel_reads_them():
    with pytest.raises(ValueError, match="flat and alike"):
        differing(np.zeros(128, np.uint16), np.zeros(64, np.uint16), 8)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_the_scan_of_a_chunk_takes_the_digests_of_its_new_bits(width):
    random = np.random.default_rng(width)
    boxes = [(0, 1, 0, 1), (7, 300, 0, 3), (2, 130, 0, 576), (5, 9, 4001, 9001), (1, 3, 64, 64)]  # row, rows, col, cols
    starts = np.cumsum([0] + [rows * cols for _, rows, _, cols in boxes])
    pieces = np.array([[0, *box, start, 0] for box, start in zip(boxes, starts, strict=False)])
    new = random.integers(256, size=starts[-1] * width, dtype=np.uint8).view(f"u{width}")
    expected = Chunk(to_torch(new), pieces, None).digests().tolist()
    scanner = HostScanner(SimpleNamespace(grid=SimpleNamespace(pieces_of=lambda _: pieces)))
    for share in (0.05, 0.5):
        changed = random.random(len(new)) < share
        scanned = scanner.scan(0, bits := new.copy(), [new ^ changed.astype(new.dtype)], None)
        assert scanned.changed == changed.sum()
        found = scanned.changes
        assert found is None if share > 0.1 else np.array_equal(found.delta.positions, np.flatnonzero(changed))
        bits.fill(0)  # so a second read would show
        assert Chunk(scanned, pieces, None).digests().tolist() == expected


@pytest.mark.parametrize("chunk_bytes", [8192, 1 << 20])
def test_masters_that_are_cast_in_the_scan_are_stored_as_if_torch_had_cast_them(tmp_path, chunk_bytes):
    """Every exponent with ties, their neighbours and NaNs; beside bfloat16, and a view that torch must read."""
    tails = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0x18000, 0x7F8000, 0x7FFFFF], np.uint32)
    edges = torch.from_numpy((np.arange(512, dtype=np.uint32)[:, None] << 23 | tails).view(np.float32))
    random = torch.Generator().manual_seed(0)
    masters = {"edges": edges, "long": torch.randn(3, 30_001, generator=random), "one": torch.ones(())}
    masters["plain"] = torch.randn(70, generator=random).bfloat16()
    stored = {}
    for kind, step in (("fused", lambda weights: weights), ("torch", _cast)):
        weights = {name: tensor.clone() for name, tensor in masters.items()}
        weights |= {"turned": weights["long"][:, :90].t()} if chunk_bytes == 8192 else {}
        overrides = f"chunk_bytes={chunk_bytes}", "capture.dtype=bfloat16", "capture.nonfinite=allow"
        with refit.publisher(f"uri={tmp_path / kind}", *overrides, "snapshot.mode=never") as publisher:
            for stride in (1, 97, 1):
                for moved in (weights[name].view(-1)[::stride] for name in ("edges", "long")):
                    moved.copy_(moved.roll(1))
                publisher.publish(step(weights))
        stored[kind] = [path.read_bytes() for path in sorted((tmp_path / kind).rglob("*.bin"))]
        with refit.subscriber(target := _cast(weights), f"uri={tmp_path / kind}") as subscriber:
            assert subscriber.check().matches and target["edges"].isnan().any()
    assert stored["fused"] == stored["torch"] and len(stored["torch"]) >= 3


def _cast(weights):
    return {name: tensor.bfloat16() for name, tensor in weights.items()}


@pytest.mark.parametrize("share", [0.13, 0.24])
def test_changes_are_listed_where_that_takes_fewer_bytes_than_a_dense_delta(share):
    random, old = np.random.default_rng(0), torch.full((1 << 18,), 1000, dtype=torch.int16)
    steps = (random.random(len(old)) < share) * random.geometric(0.5, len(old)) * random.choice([-1, 1], len(old))
    delta = SparseDiff()(Chunk.of(old + torch.from_numpy(steps).short()), Chunk.of(old))
    dense = refit.Delta(len(old), steps.astype(np.uint16), None, Op.ADD)
    assert delta.sparse and PlanesEncode()(delta).nbytes < PlanesEncode()(dense).nbytes
