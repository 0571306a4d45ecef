"""Tensors that are already on this machine, such as the seed, as a feed."""

import json
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from refit.pipeline.chunk import Delta, Whole
from refit.pipeline.context import Context
from refit.pipeline.dtypes import DTYPES
from refit.pipeline.errors import MissingError, WeightsError
from refit.pipeline.geometry.layout import Claim, Layout, combine, lay_out
from refit.pipeline.geometry.plan import Window
from refit.pipeline.geometry.tiles import TENSOR, box_of
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.bits import Bits, to_host
from refit.pipeline.memory.digest import digest_pieces
from refit.pipeline.publishing.source import Source, flattened, settled
from refit.pipeline.schema import Schema, listed
from refit.pipeline.shard import Captured, Shard
from refit.pipeline.workers import Workers


class LocalFeed:
    """A whole version, read from shards that hold all of `layout`'s tensors. Only the chunks asked for are touched."""

    whole, needs_base = True, False

    def __init__(self, layout: Layout, shards: Sequence[Shard]) -> None:
        self.layout, self._shards = layout, shards
        self._readers: dict[int, Callable[[int], Bits]] = {}

    @classmethod
    def of(cls, shards: Sequence[Shard], chunk_bytes: int) -> "LocalFeed":
        """With a layout of its own."""
        schema, held = combine([Claim.of(list(map(box_of, shards)), {})])
        return cls(lay_out(schema, held, chunk_bytes, False), shards)

    def reader(self, rank: int) -> Callable[[int], Bits]:
        if rank not in self._readers:
            source = Source(self.layout.schema, self.layout.grid(rank), list(map(box_of, self._shards)))
            self._readers[rank] = source.reader(self._shards)
        return self._readers[rank]

    def digests(self, workers: Workers) -> np.ndarray:
        digests = np.zeros(len(self.layout.schema), np.uint64)
        for rank in range(self.layout.placement.ranks):
            grid, read = self.layout.grid(rank), self.reader(rank)
            sums = workers.map(lambda n, g=grid, r=read: digest_pieces(g.pieces_of(n), r(n)), range(len(grid)))  # type: ignore[misc]
            np.add.at(digests, grid.pieces[:, TENSOR], np.concatenate([np.empty(0, np.uint64), *sums]))
        return digests

    def fetch(self, windows: Sequence[Window]) -> None:
        for rank in {window.rank for window in windows}:
            self.reader(rank)

    def changes(self, window: Window) -> bool:
        return True

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        bits = to_host(self._readers[window.rank](window.chunk)).view()
        bits.flags.writeable = False  # it may be the shards' own memory
        return Whole(window.size, bits)


def seed_shards(capture: Callable[[object], Captured], context: Context, schema: Schema, lenient: bool) -> list[Shard]:
    """The seed's tensors, under the names of `schema`, which they must match.

    With `lenient` they are cast and filtered as the trainer's capture may have done; digests then show if it did.
    """
    captured = settled(capture(context.seed), context.spool())
    shards = flattened(captured)
    present = {shard.name for shard in shards}
    # A tie is recorded under one name or the other, and a checkpoint may store both.
    other = {alias: name for alias, name in schema.ties.items() if name not in present}
    shards = [
        s._replace(name=other.get(s.name, s.name)) for s in shards if s.name in other or s.name not in schema.ties
    ]
    for alias, name in captured.ties.items():
        if alias in schema.names and alias not in present and name not in other:
            shards += [shard._replace(name=alias) for shard in shards if shard.name == name]
    shards += _untied_heads(shards, schema, captured.files)
    if lenient:
        shards = [_as_published(shard, schema) for shard in shards if shard.name in schema.index]
    else:  # a model knows which of its tensors a cast must leave; a checkpoint does not
        shards = [shard._replace(dtype=None) if _is_as_published(shard, schema) else shard for shard in shards]
    found, _ = combine([Claim.of(list(map(box_of, shards)), {})])
    if problems := found.differences(schema):
        raise WeightsError(f"The seed {context.seed} is not this model: in it, {listed(problems)}.")
    return shards


def _untied_heads(shards: Sequence[Shard], schema: Schema, files: Mapping[str, bytes]) -> list[Shard]:
    """An adapter on the head or the embedding parts the two, of which the base checkpoint stores only one."""
    present = {shard.name for shard in shards}
    heads = [name for name in schema.names if name.endswith("lm_head.weight") and name not in present]
    if not heads or "config.json" not in files or not json.loads(files["config.json"]).get("tie_word_embeddings", True):
        return []
    embeddings = [shard for shard in shards if re.search(r"(embed_tokens|wte|word_embeddings)\.weight$", shard.name)]
    return [embeddings[0]._replace(name=name) for name in heads] if len(embeddings) == 1 else []


def _is_as_published(shard: Shard, schema: Schema) -> bool:
    return shard.name in schema.index and shard.tensor.dtype == DTYPES[schema.dtypes[schema.index[shard.name]]]


def _as_published(shard: Shard, schema: Schema) -> Shard:
    return shard._replace(dtype=DTYPES[schema.dtypes[schema.index[shard.name]]])


def seed_feed(capture: Callable[[object], Captured], context: Context, version: Version) -> LocalFeed:
    if context.seed is None:
        raise MissingError(
            f"The history in {context.catalog.uri} starts from a seed checkpoint, {version.entry.version}, that is not "
            "stored there, and these weights are not that checkpoint's. Pass the trainer's seed=DIR here too."
        )
    return LocalFeed(version.layout, seed_shards(capture, context, version.layout.schema, lenient=True))
