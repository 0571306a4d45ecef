import numpy as np
import pytest
import torch
import xxhash

from refit.pipeline.geometry.tensors import (
    ADDRESS,
    COL,
    COL_OFFSETS,
    COL_STEP,
    COLS,
    ROW,
    ROW_OFFSETS,
    ROW_STEP,
    ROWS,
    RUN,
    Schema,
)
from refit.pipeline.history.format import fingerprint
from refit.pipeline.memory.bits import integers, to_torch
from refit.pipeline.memory.chunk import Chunk
from refit.pipeline.memory.digest import (
    FOLD,
    KEY_DIGITS,
    LANE_KEYS,
    collect,
    digest_matrix,
    digest_pieces,
    digest_spans,
    digit_table,
    flat_spans,
)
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
    assert host == collect(device).tolist() and host[:1] == collect(device[:1]).tolist()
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


@pytest.mark.parametrize("digit", range(3))
def test_the_lanes_that_make_the_vector_sums_largest_do_not_overflow_them(digit):
    """Each lane is as far from the middle as it can be, on the side of its key's digit."""
    tensor = torch.from_numpy(np.where(KEY_DIGITS[digit] < 0, 0, 0xFFFF).astype(np.uint16).view(np.int16))
    assert digest(tensor) == by_the_book(tensor)


def test_the_digits_of_any_key_are_small_enough_for_the_vector_sums_and_start_on_a_cache_line(monkeypatch):
    keys = np.array([*LANE_KEYS, 0, 2**32 - 1], np.uint32)
    memory = np.empty(4 * len(keys), np.int16)
    for offset in range(32):  # every place in a cache line at which an allocation could begin
        with monkeypatch.context() as patch:
            patch.setattr(np, "empty", lambda count, _, offset=offset: memory[offset : offset + count])
            table = digit_table(keys)
        assert (np.array([1, 1 << 11, 1 << 22]) @ table).tolist() == keys.tolist()
        assert np.abs(table).max() <= 1024 and table.ctypes.data % 64 == 0


@pytest.mark.parametrize("dtype", WIDTHS)
def test_a_view_with_any_strides_has_the_digest_of_its_copy(dtype):
    whole = integers(noise((6, 4400), dtype, torch.Generator().manual_seed(0)))
    for view in (whole[::2, 7:], whole[:, ::2], whole[:, :70].t(), whole[2:3, 1::2]):
        span = np.zeros((1, COL_STEP + 1), np.int64)
        span[0, [ROW, COL, ROWS, COLS, ADDRESS]] = 5, 3000, *view.shape, view.data_ptr()
        span[0, [ROW_STEP, COL_STEP]] = np.multiply(view.stride(), view.itemsize)
        on_torch = collect([digest_matrix(own, 5, 3000) for own in (view, view.contiguous())])
        assert digest_spans(span, view.itemsize).tolist() * 2 == on_torch.tolist()


@pytest.mark.parametrize("dtype", WIDTHS)
def test_a_matrix_has_one_digest_whether_it_is_scattered_or_not(dtype):
    generator, (rows, cols), run, first = torch.Generator().manual_seed(0), (3, 4400), 8, 5
    plain = integers(noise((rows, cols), dtype, generator))
    down = torch.randperm(rows, generator=generator) * cols
    across = (torch.randperm(cols // run, generator=generator)[:, None] * run + torch.arange(run)).flatten()
    scattered = torch.empty_like(plain)
    scattered.view(-1)[down[:, None] + across] = plain
    down, across = down * dtype.itemsize, across * dtype.itemsize
    spans = np.zeros((2, RUN + 1), np.int64)
    spans[:, [ROWS, COL, COLS, COL_STEP]] = rows, first, cols - first, dtype.itemsize
    spans[0, [ADDRESS, ROW_OFFSETS, COL_OFFSETS, RUN]] = scattered.data_ptr(), down.data_ptr(), across.data_ptr(), run
    spans[1, [ADDRESS, ROW_STEP]] = plain[:, first:].data_ptr(), cols * dtype.itemsize
    expected = collect([digest_matrix(plain[:, first:], 0, first)]).tolist() * 2
    assert digest_spans(spans, dtype.itemsize).tolist() == expected
    staged = Chunk.of(plain[:, first:]).bits
    assert digest_spans(flat_spans(spans, staged, spans[:, COLS]), dtype.itemsize).tolist() == expected


@pytest.mark.parametrize("dtype", WIDTHS)
def test_both_back_ends_agree_on_the_pieces_of_a_chunk_at_the_edges_of_folds(dtype):
    fold = FOLD // max(dtype.itemsize // 2, 1)  # in elements
    boxes = [(3, 2, col, cols) for col in (0, 1, fold - 1, fold) for cols in (1, fold - 1, fold, fold + 1, 2 * fold)]
    starts = np.cumsum([0] + [rows * cols for _, rows, _, cols in boxes])
    pieces = np.array([[0, *box, start, 0] for box, start in zip(boxes, starts, strict=False)])
    bits = Chunk.of(noise((starts[-1],), dtype, torch.Generator().manual_seed(0))).bits
    assert digest_pieces(pieces, bits).tolist() == digest_pieces(pieces, to_torch(bits)).tolist()
    assert digest_pieces(pieces[:0], bits).tolist() == digest_pieces(pieces[:0], to_torch(bits)).tolist() == []


def test_a_tensor_is_digested_by_torch_since_its_address_may_be_a_gpus(monkeypatch):
    chunk = Chunk.of(noise((3, 70), torch.bfloat16, torch.Generator().manual_seed(0)))
    expected = digest_pieces(chunk.pieces, chunk.bits).tolist()
    monkeypatch.delattr("refit.pipeline.memory.digest.digest_spans")
    assert digest_pieces(chunk.pieces, to_torch(chunk.bits)).tolist() == expected


def test_a_fingerprint_is_the_hash_of_the_digests_seeded_with_their_number():
    schema, digests = Schema(("a", "b"), ("U8", "U8"), ((1,), (1,))), np.array([1, 2], np.uint64)
    assert fingerprint(schema, digests) == xxhash.xxh3_64_hexdigest(bytes([1, *[0] * 7, 2, *[0] * 7]), seed=2)
