"""Filling the base of a publisher that starts, or has lost track: from the seed, or from a stored version."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refit.pipeline.contracts.local_feed import LocalFeed
from refit.pipeline.geometry.dtypes import DTYPES
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.geometry.tiles import TENSOR, matrix
from refit.pipeline.graph.session import Session
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.digest import digest_pieces
from refit.pipeline.memory.rank_memory import RankMemory
from refit.pipeline.patching.builder import PatchBuilder
from refit.pipeline.patching.seed import seed_shards
from refit.pipeline.publishing.base import Base
from refit.pipeline.publishing.layout import PublishLayout
from refit.pipeline.runtime.metrics import Metrics


def from_seed(session: Session, plan: PublishLayout, base: Base | None) -> np.ndarray:
    """Read this rank's part of the seed, and no other, into the base. Gives its share of the seed's digests."""
    context, layout, grid = session.context, plan.layout, plan.grid
    shards = seed_shards(session.capture_seed, context, layout.schema)
    read = LocalFeed(layout, shards).reader(context.group.rank)

    def take(chunk: int) -> np.ndarray:
        bits = read(chunk)
        if base:
            base.write(chunk, bits)
        return digest_pieces(grid.pieces_of(chunk), bits)

    digests = np.zeros(len(layout.schema), np.uint64)
    for chunk, sums in enumerate(context.workers.map(take, range(len(grid)))):
        np.add.at(digests, grid.pieces_of(chunk)[:, TENSOR], sums)
    return digests


def from_history(
    session: Session, plan: PublishLayout, base: Base, target: Version, shards: Sequence[Shard] | None
) -> None:
    """Bring the base to `target` as a generator would. Every rank calls this together.

    The base first becomes the trainer's `shards`, if given, so that tensors which are equal are not downloaded.
    """
    context, schema, metrics = session.context, plan.layout.schema, Metrics()
    if shards is not None and not plan.gather:
        read = plan.chunker.reader(shards)
        context.workers.map(lambda chunk: base.write(chunk, read(chunk)), range(len(base.grid)))
    flat = replace(schema, shapes=tuple(map(matrix, schema.shapes)))
    tiles = [
        Shard(flat.names[tensor], bits.view(DTYPES[flat.dtypes[tensor]]), flat.shapes[tensor], (row, col))
        for tensor, row, col, bits in base.tiles()
    ]
    memory = session.installer.memory(flat, tiles)
    memory.device_bytes = context.device_bytes
    rank_memory = RankMemory(memory, np.ones(len(memory.tiles), np.uint64), np.zeros(len(flat), bool))
    builder = PatchBuilder(session, session.history)
    patch = builder.prepare(rank_memory, *builder.measure(rank_memory, metrics), target, None, metrics).patch
    try:
        context.group.each("publish", lambda: context.workers.map(lambda write: write.apply(), patch.writes))
    finally:
        patch.close()
