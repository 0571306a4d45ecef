"""A tensor-parallel rank reads little more than its share, and a history keeps the format that it has."""

import msgspec
import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from refit.pipeline.cli.bench import planning
from refit.pipeline.config.compose import compose
from refit.pipeline.errors import ConfigError, FormatError, IntegrityError
from refit.pipeline.geometry.layout import Bands, BandSettings, Layout, Split
from refit.pipeline.geometry.placement import Claim, combine
from refit.pipeline.history.format import pack_layout, unpack_layout
from tests.tools.sizing import measure

LAYER = {"self_attn.q_proj": (128, 128), "self_attn.o_proj": (128, 128), "mlp.up_proj": (512, 128)}
LAYER |= {"mlp.gate_proj": (512, 128), "mlp.down_proj": (128, 512), "norm": (128,)}


def layout_of(shapes, ranks, count, splits, groups, chunk_bytes=64):
    claims = []
    for rank in range(ranks):
        edges = [(rows * rank // ranks, rows * (rank + 1) // ranks) for rows, _ in shapes]
        boxes = [
            (f"{n}", "BF16", s, (a, 0), (b - a, s[1])) for n, (s, (a, b)) in enumerate(zip(shapes, edges, strict=True))
        ]
        claims.append(Claim.of(boxes, {}))
    schema, placement = combine(claims)
    return Layout(schema, placement, chunk_bytes, True, Bands.of(schema, count, splits, groups))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 12), st.integers(1, 40), st.sampled_from(Split), st.integers(0, 2)),
        min_size=1,
        max_size=6,
    ),
    st.integers(1, 3),
    st.integers(1, 9),
)
def test_a_stored_layout_with_bands_puts_every_element_in_one_place(tensors, ranks, count):
    shapes = [tensor[:2] for tensor in tensors]
    written = layout_of(shapes, ranks, count, [t[2] for t in tensors], [t[3] for t in tensors])
    layout, seen = unpack_layout(pack_layout(written), "it"), [np.zeros(shape, int) for shape in shapes]
    assert layout.structure == written.structure
    for grid in map(layout.grid, range(ranks)):
        filled = [np.zeros(size, int) for size in grid.sizes]
        for tensor, row, rows, col, cols, offset, chunk in grid.pieces.tolist():
            seen[tensor][row : row + rows, col : col + cols] += 1
            filled[chunk][offset : offset + rows * cols] += 1
        assert all((chunk == 1).all() and len(chunk) <= 32 for chunk in filled)
    assert all((tensor == 1).all() for tensor in seen)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"format": 3}, FormatError, "format 3, and this release reads up to 2"),
        ({"format": 1}, IntegrityError, "bands in format 2"),
        ({"bands": {"count": 2, "splits": [], "groups": [0]}}, IntegrityError, "differ in length"),
        ({"bands": {"count": 2, "splits": [4], "groups": [0]}}, IntegrityError, "splits"),
        ({"bands": {"count": 10**6, "splits": [0], "groups": [0]}}, IntegrityError, "count"),
    ],
)
def test_a_layout_that_is_newer_or_malformed_is_refused(change, error, words):
    stored = msgspec.json.decode(zstandard.decompress(pack_layout(layout_of([(4, 4)], 1, 2, [0], [0]))))
    with pytest.raises(error, match=words):
        unpack_layout(zstandard.compress(msgspec.json.encode(stored | change)), "it")


def test_bands_cut_what_a_replica_reads_and_hardly_grow_the_step():
    random, found = torch.Generator().manual_seed(0), {}
    for bands in (1, 4):
        weights = {
            f"layers.{number}.{name}.weight": (torch.randn(shape, generator=random) * 0.03).bfloat16()
            for number in range(12)
            for name, shape in LAYER.items()
        }
        found[bands] = measure(weights, 2, 4, f"layout.bands={bands}", sigma=2e-6)[1]
    assert 4 * found[1]["read_bytes"] > 3.5 * found[1]["delta_bytes"]
    assert 4 * found[4]["read_bytes"] < 1.05 * found[4]["delta_bytes"]
    assert found[4]["delta_bytes"] < 1.05 * found[1]["delta_bytes"]


@pytest.mark.parametrize(
    ("model_bytes", "ranks", "memory_bytes", "count"),
    [(270e6, 8, 4e9, 8), (270e6, 1, 4e9, 1), (270e6, 64, 4e9, 2), (1e6, 2, 4e9, 1), (16e9, 8, 2**28, 2)],
)
def test_by_default_only_a_sharded_trainer_with_room_uses_bands(model_bytes, ranks, memory_bytes, count):
    assert BandSettings().count(model_bytes, ranks, 16 << 20, memory_bytes) == count


@pytest.mark.parametrize("setting", [{"bands": 0}, {"bands": "many"}, {"by_column": "o_proj"}, {"replicated": [1]}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ConfigError, match=f"layout.{next(iter(setting))}"):
        BandSettings(**setting)


def test_a_rank_reads_little_more_than_its_own_experts_though_the_trainer_splits_them_all():
    def shares(*overrides):
        config = compose(overrides)
        _, row = planning.measure(config, layers=3, experts=64, trainers=128, generators=16)
        assert row["manifest_each_step_bytes"] < row["delta_share_bytes"] / 100
        return row["delta_read_bytes"] / row["delta_share_bytes"]

    assert shares() < 2 < 3 < shares("layout.bands=1")
