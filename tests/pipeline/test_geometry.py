import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.layout import lay_out
from refit.pipeline.geometry.placement import Claim, combine
from refit.pipeline.geometry.tensors import rectangles


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3), st.integers(0, 1)), max_size=4), st.randoms())
def test_rectangles_name_each_element_of_a_box_once_and_say_where_it_is(dims, random):
    offset, size, shape = (
        (tuple(column) for column in zip(*((a, n, a + n + b) for a, n, b in dims), strict=True)) if dims else ((),) * 3
    )
    box = np.arange(np.prod(shape, dtype=int)).reshape(shape)[(*(slice(a, a + n) for a, n, _ in dims), ...)]
    order = random.sample(range(len(dims)), len(dims))
    memory = np.array(box.transpose(order), order="C")
    strides = tuple(stride // 8 for stride in memory.transpose(np.argsort(order)).strides)
    found = [
        (memory.reshape(-1)[distance + r * step + c * (strides or (0,))[-1]], (row + r) * (shape or (1,))[-1] + col + c)
        for (row, rows, col, cols), distance, step in rectangles(shape, offset, size, strides)
        for r in range(rows)
        for c in range(cols)
    ]
    assert all(stored == place for stored, place in found)
    assert sorted(place for _, place in found) == box.reshape(-1).tolist()


def rows_of(*spans):
    return [Claim.of([("w", "BF16", (8, 4), (start, 0), (stop - start, 4))], {}) for start, stop in spans]


@pytest.mark.parametrize(
    ("spans", "phrase"),
    [([(0, 3), (4, 8)], "gap: its shards hold 28 of 32"), ([(0, 5), (4, 8)], "overlap"), ([(0, 4), (3, 7)], "overlap")],
)
def test_shards_must_cover_a_tensor_exactly_once(spans, phrase):
    with pytest.raises(WeightsError, match=f"'w' has .*{phrase}"):
        combine(rows_of(*spans))


@pytest.mark.parametrize("whole_tensors", [False, True])
def test_replicas_share_the_work(whole_tensors):
    boxes = [(f"t{n}", "BF16", (n + 10, 8), (0, 0), (n + 10, 8)) for n in range(40)]
    schema, held = combine([Claim.of(boxes, {})] * 4)
    layout = lay_out(schema, held, 256, whole_tensors)
    shares = [int(layout.grid(rank).sizes.sum()) * 2 for rank in range(4)]
    assert sum(shares) == schema.total_bytes and max(shares) < 1.1 * min(shares)


def test_the_cut_into_chunks_is_fixed_because_readers_repeat_it():
    shapes = {
        "a": ("BF16", (5, 24)),
        "b": ("BF16", (3,)),
        "c": ("F32", (2,)),
        "d": ("BF16", (150,)),
        "e": ("BF16", (2, 2)),
    }
    schema, held = combine([Claim.of([(n, d, s, (0,) * len(s), s) for n, (d, s) in shapes.items()], {})])
    # tensor, row, rows, col, cols, offset, chunk
    assert lay_out(schema, held, 128, False).grid(0).pieces.tolist() == [
        [0, 0, 2, 0, 24, 0, 0],
        [0, 2, 2, 0, 24, 0, 1],
        [0, 4, 1, 0, 24, 0, 2],
        [1, 0, 1, 0, 3, 0, 3],
        [4, 0, 2, 0, 2, 3, 3],
        [2, 0, 1, 0, 2, 0, 4],
        [3, 0, 1, 0, 64, 0, 5],
        [3, 0, 1, 64, 64, 0, 6],
        [3, 0, 1, 128, 22, 0, 7],
    ]
