"""Planning for a trillion-parameter mixture of experts, from metadata alone: no weight of it exists.

The layout, the plan and the manifest are made by the code that a run uses. Records are given the sizes that a real
chunk has at 1% changed; digests and checksums are random, as real ones are.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeVar

import numpy as np
from omegaconf import DictConfig

from refit.pipeline.cli.workloads import Count, Figures, sigma_for, stepped, synthetic
from refit.pipeline.config.compose import resolved
from refit.pipeline.errors import whole_number
from refit.pipeline.geometry.layout import BandSettings, Layout, lay_out
from refit.pipeline.geometry.placement import Claim, Holding, combine, tiles_of
from refit.pipeline.geometry.plan import plan
from refit.pipeline.geometry.tensors import Box, Rectangle
from refit.pipeline.history.format import MAX_CHUNK_BYTES, Manifest, Part, pack, pack_layout, ref, unpack, unpack_layout
from refit.pipeline.memory.chunk import Chunk
from refit.stages.diff import SparseDiff
from refit.stages.encode import PlanesEncode

T = TypeVar("T")
_HIDDEN, _EXPERT, _VOCABULARY, _ATTENTION = 7168, 2048, 163840, 8192
_TENSOR_PARALLEL = 8


@dataclass(frozen=True)
class _Kind:
    """Tensors of one kind are split alike."""

    rows: int
    cols: int
    expert: Fraction | None = None  # how far along its layer's experts this one is, from 0 up to 1
    by_column: bool = False  # on the generator

    def share(self, rank: int, ranks: int, whole_experts: bool, serving: bool = False) -> Rectangle | None:
        """What one rank holds of such a tensor. Trainers cut it by rows, over all their ranks."""
        if whole_experts and self.expert is not None:
            return (0, self.rows, 0, self.cols) if int(self.expert * ranks) == rank else None
        ranks, by_column = (min(_TENSOR_PARALLEL, ranks), self.by_column) if serving else (ranks, False)
        length = self.cols if by_column else self.rows
        start, stop = -(-length * rank // ranks), -(-length * (rank + 1) // ranks)
        if start == stop:
            return None
        return (0, self.rows, start, stop - start) if by_column else (start, stop - start, 0, self.cols)


def measure(
    config: DictConfig, layers: Count = 61, experts: Count = 384, trainers: Count = 256, generators: Count = 128
) -> list[Figures]:
    """A row for experts placed whole on trainer ranks, and one for the worst case: every tensor split over all."""
    _measure(config, dict(_model(1, 1)), 2, 2, True, 0.01)  # loads the kernels
    model, cost = dict(_model(layers, experts)), _cost_of_a_step()
    return [_measure(config, model, trainers, generators, whole, cost) for whole in (True, False)]


def _measure(
    config: DictConfig, model: dict[str, _Kind], trainers: int, generators: int, whole: bool, cost: float
) -> Figures:
    def arranged(claims: list[Claim]) -> Layout:
        layout = lay_out(*combine(claims), chunk_bytes, False)
        count = settings.count(layout.schema.total_bytes, trainers, chunk_bytes, config.memory_bytes)
        return replace(layout, bands=settings.choose(layout.schema, count) if count > 1 else None)

    chunk_bytes = whole_number("bench: for planning, chunk_bytes", config.chunk_bytes, 1 << 20, MAX_CHUNK_BYTES)
    settings = BandSettings(**resolved(config, "layout"))
    first_boxes, claims = _boxes(model, lambda kind: kind.share(0, trainers, whole)), _claims(model, trainers, whole)
    claims[0], claim_seconds = _timed(lambda: Claim.of(first_boxes, {}))
    layout, leader_seconds = _timed(lambda: arranged(claims))
    packed, pack_seconds = _timed(lambda: pack_layout(layout))
    _, grid_seconds = _timed(lambda: layout.grid(0))
    read, read_seconds = _timed(lambda: unpack_layout(packed, "the layout"))
    boxes = _boxes(model, lambda kind: kind.share(0, generators, True, serving=True))
    made, plan_seconds = _timed(lambda: plan(read, tiles_of(boxes, read.schema.index)[0]))
    manifest = _manifest(layout, packed, cost)
    sources = {window.rank for window in made.windows}
    parts, parse_seconds = _timed(lambda: unpack(manifest, Manifest, "the manifest").parts)
    _, records_seconds = _timed(lambda: [parts[rank].records() for rank in sources])
    shard = sum(2 * rows * cols for *_, (rows, cols) in boxes)
    return {
        "trainer_layout": "whole experts" if whole else "all split by rows",
        "tensors": len(model),
        "parameters": sum(kind.rows * kind.cols for kind in model.values()),
        "trainers": trainers,
        "generators": generators,
        "trainer_plan_seconds": claim_seconds + grid_seconds,
        "leader_plan_seconds": leader_seconds + pack_seconds,
        "generator_plan_seconds": read_seconds + plan_seconds,
        "layout_once_bytes": len(packed),
        "manifest_each_step_bytes": len(manifest),
        "manifest_parse_seconds": parse_seconds + records_seconds,
        "generator_shard_bytes": shard,
        "delta_share_bytes": int(cost * shard),
        "delta_read_bytes": int(cost * sum(window.size * window.width for window in made.windows)),
    }


def _model(layers: int, experts: int) -> Iterator[tuple[str, _Kind]]:
    yield from ((name, _Kind(_VOCABULARY, _HIDDEN)) for name in ("model.embed_tokens.weight", "lm_head.weight"))
    for layer in (f"model.layers.{number}" for number in range(layers)):
        yield f"{layer}.self_attn.q_proj.weight", _Kind(_ATTENTION, _HIDDEN)
        yield f"{layer}.self_attn.kv_proj.weight", _Kind(_ATTENTION // 4, _HIDDEN)
        yield f"{layer}.self_attn.o_proj.weight", _Kind(_HIDDEN, _ATTENTION, by_column=True)
        yield f"{layer}.mlp.gate.weight", _Kind(experts, _HIDDEN)
        for expert in range(experts):
            along = Fraction(expert, experts)
            yield f"{layer}.mlp.experts.{expert}.gate_proj.weight", _Kind(_EXPERT, _HIDDEN, along)
            yield f"{layer}.mlp.experts.{expert}.up_proj.weight", _Kind(_EXPERT, _HIDDEN, along)
            yield f"{layer}.mlp.experts.{expert}.down_proj.weight", _Kind(_HIDDEN, _EXPERT, along)


def _boxes(model: dict[str, _Kind], share: Callable[[_Kind], Rectangle | None]) -> list[Box]:
    return [
        (name, "BF16", (kind.rows, kind.cols), (tile[0], tile[2]), (tile[1], tile[3]))
        for name, kind in model.items()
        if (tile := share(kind))
    ]


def _claims(model: dict[str, _Kind], ranks: int, whole_experts: bool) -> list[Claim]:
    """What `Claim.of` gives on each rank, made a kind at a time, since one process stands for all of them."""
    kinds: dict[_Kind, int] = {}
    kind_of = np.array([kinds.setdefault(kind, len(kinds)) for kind in model.values()])
    names, described = np.array(list(model), object), np.empty(len(kinds), object)
    described[:] = [("BF16", (kind.rows, kind.cols)) for kind in kinds]
    claims: list[Claim] = []
    tensors: dict[bytes, dict] = {}  # ranks that hold the same tensors share one, to spare memory
    for rank in range(ranks):
        held: dict[tuple[Rectangle, ...], int] = {(): 0}
        tiles = (kind.share(rank, ranks, whole_experts) for kind in kinds)
        shares = [held.setdefault((tile,) if tile else (), len(held)) for tile in tiles]
        numbers = np.array(shares, np.int32)[kind_of]
        if (key := (numbers > 0).tobytes()) not in tensors:
            tensors[key] = dict(zip(names[numbers > 0], described[kind_of[numbers > 0]], strict=True))
        claims.append(Claim(tensors[key], Holding(list(held), numbers[numbers > 0]), {}, []))
    return claims


def _cost_of_a_step() -> float:
    """Encoded bytes for each byte of weights, at 1% changed."""
    before = synthetic(4e6, 1)
    after = next(stepped(before, sigma_for(before, 0.01)))
    new, old = (Chunk.of(next(iter(weights.values()))) for weights in (after, before))
    return PlanesEncode()(SparseDiff()(new, old)).nbytes / old.nbytes


def _manifest(layout: Layout, packed: bytes, cost: float) -> bytes:
    random, parts = np.random.default_rng(0), []
    for rank in range(layout.placement.ranks):
        grid = layout.grid(rank)
        sizes = (grid.sizes * grid.widths * cost * random.lognormal(0, 0.3, len(grid))).astype(np.int64) + 1
        columns = (0 * sizes, np.cumsum(sizes) - sizes, sizes, random.integers(1 << 32, size=len(grid)))
        records = list(zip(*(column.tolist() for column in columns), strict=True))
        parts.append(Part.of([f"_refit/data/{random.bytes(8).hex()}/{rank:05d}-00000.bin"], records))
    facts = {"version": "v2", "base": "v1", "encoding": "planes", "checksum": "xxh3"}
    digests, where = random.bytes(8 * len(layout.schema)), ref("layout", packed)
    return pack(Manifest(**facts, layout=where, digests=digests, parts=tuple(parts)))  # type: ignore[arg-type]


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start
