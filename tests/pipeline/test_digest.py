import numpy as np
import pytest
import torch

from refit.pipeline.memory.bits import integers
from refit.pipeline.memory.chunk import Chunk
from refit.pipeline.memory.digest import FOLD, LANE_KEYS, collect, digest_matrix, digest_pieces
from tests.weights import noise, raw

WIDTHS = [torch.uint8, torch.bfloat16, torch.float32, torch.float64]


def digest(tensor):
    chunk = Chunk.of(tensor)
    return int(digest_pieces(chunk.pieces, chunk.bits).sum())


def by_the_book(tensor):
    """The definition in docs/formats.md, in plain integers."""

    def mix(word):
        word = (word + 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    lanes = raw(tensor).numpy().view("u1" if tensor.itemsize == 1 else "<u2").reshape(tensor.shape[:-1].numel(), -1)
    terms = (
        value * (mix(mix(row) + lane // 4096) | 1) * (mix(lane % 4096) >> 32 | 1)
        for row, values in enumerate(lanes.tolist())
        for lane, value in enumerate(values)
    )
    return sum(terms) % 2**64


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (torch.tensor(1, dtype=torch.uint8), "19a86eeeb185feb7"),
        (torch.arange(6.0).view(2, 3).bfloat16(), "9f518b9fb0cb5260"),
        (torch.arange(10_000, dtype=torch.int32), "1b7639c905e83268"),
        (-torch.arange(24.0, dtype=torch.float64).view(2, 3, 4), "85301ce3d6050b70"),
    ],
)
def test_the_digest_is_fixed_by_vectors(tensor, expected):
    assert f"{digest(tensor):016x}" == f"{by_the_book(tensor):016x}" == expected


@pytest.mark.parametrize("dtype", WIDTHS)
def test_boxes_add_up_to_the_whole_and_both_back_ends_agree(dtype):
    tensor = noise((5, 9001), dtype, torch.Generator().manual_seed(0))
    host, device = [], []
    for row, rows in ((0, 2), (2, 3)):
        for col, cols in ((0, 1), (1, 4100), (4101, 4900)):
            box = integers(tensor)[row : row + rows, col : col + cols]
            host += digest_pieces(np.array([[0, row, rows, col, cols, 0, 0]]), Chunk.of(box).bits).tolist()
            device.append(digest_matrix(box, row, col))
    assert host == collect(device).tolist()
    assert sum(host) % 2**64 == digest(tensor) == by_the_book(tensor)


def test_lane_keys_are_distinct_so_plus_and_minus_one_in_a_fold_always_show():
    assert len(set(LANE_KEYS.tolist())) == FOLD


@pytest.mark.parametrize("shape", [(1 << 18,), (512, 512), (1 << 18, 1)])
def test_plus_and_minus_one_show_at_any_distance(shape):
    bits = torch.full(shape, 100, dtype=torch.int16)
    seen = {digest(bits)}
    distances = {*range(1, 40), *(1 << n for n in range(18)), 3 * FOLD, 65521, 131042}
    for distance in distances:
        moved = bits.clone()
        moved.view(-1)[[0, distance]] += torch.tensor([1, -1], dtype=torch.int16)
        seen.add(digest(moved))
    assert len(seen) == len(distances) + 1


@pytest.mark.parametrize("dtype", WIDTHS[1:])
def test_sign_flips_and_swapped_rows_show(dtype):
    tensor = torch.randn(8, 6, generator=torch.Generator().manual_seed(0)).to(dtype)
    paired = tensor.clone()
    paired[0, :2].neg_()
    variants = [tensor, -tensor, paired, tensor[[1, 0, *range(2, 8)]], tensor[:, [1, 0, 2, 3, 4, 5]]]
    assert len(set(map(digest, variants))) == len(variants)


@pytest.mark.parametrize("lane", [0, 0x7FFF, 0x8000, 0xFFFF])
def test_extreme_lanes_do_not_overflow_the_vector_sums(lane):
    tensor = torch.from_numpy(np.full((1, FOLD), lane, np.uint16).view(np.int16))
    assert digest(tensor) == by_the_book(tensor)
