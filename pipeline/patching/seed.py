"""The seed: a checkpoint that both sides already have, read as the first version."""

import json
import logging
import os
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import torch

from refit.pipeline.contracts.context import Context
from refit.pipeline.contracts.local_feed import LocalFeed
from refit.pipeline.errors import MissingError, WeightsError
from refit.pipeline.geometry.dtypes import DTYPES
from refit.pipeline.geometry.layout import Claim, combine
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.shard import Captured, Shard
from refit.pipeline.geometry.tiles import box_of
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.chunker import flattened, in_place, settled

log = logging.getLogger("refit")


def seed_shards(capture: Callable[[object], Captured], context: Context, schema: Schema) -> list[Shard]:
    """The seed's tensors as a model with `schema` would have loaded them: renamed, cast, and without the spare ones.

    Trainer and generator both read it this way, and the first version's digests show whether they read the same.
    """
    captured = settled(capture(context.seed), context.spool())
    shards = _with_prefix_of(schema.index, flattened(captured))
    present = {shard.name for shard in shards}
    # A tie is recorded under one name or the other, and a checkpoint may store both.
    other = {alias: name for alias, name in schema.ties.items() if name not in present}
    shards = [
        s._replace(name=other.get(s.name, s.name)) for s in shards if s.name in other or s.name not in schema.ties
    ]
    for alias, name in captured.ties.items():
        if alias in schema.names and alias not in present and name not in other:
            shards += [shard._replace(name=alias) for shard in shards if shard.name == name]
    shards = [shard for shard in shards if shard.name in schema.index]
    shards = [_as_published(shard, schema) for shard in shards + _parted_ties(shards, schema, captured.files)]
    found = combine([Claim.of(list(map(box_of, shards)), {})])[0] if shards else Schema((), (), ())
    if problems := found.differences(schema):
        raise WeightsError(f"The seed {context.seed} is not this model: in it, {listed(problems)}.")
    return shards


def seed_feed(capture: Callable[[object], Captured], context: Context, version: Version) -> LocalFeed:
    if context.seed is None:
        raise MissingError(
            f"The history in {context.catalog.uri} starts from a seed checkpoint, {version.entry.version}, that is not "
            "stored there, and these weights are not that checkpoint's. Pass the trainer's seed=DIR here too."
        )
    return LocalFeed(version.layout, seed_shards(capture, context, version.layout.schema))


@dataclass(frozen=True)
class SeedRest:
    """This rank's share of the tensors that the trainer leaves out, such as frozen ones. Versions hold the seed's."""

    shards: Sequence[Shard] = ()
    ties: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def find(
        cls, weights: object, captured: Captured, capture: Callable[[object], Captured], context: Context
    ) -> "SeedRest":
        """Every rank calls this together. A model or a checkpoint is complete: it leaves nothing out."""
        if not context.seed:
            return cls()
        parts = weights if isinstance(weights, list | tuple) else [weights]
        group, complete = context.group, any(isinstance(part, torch.nn.Module | str | os.PathLike) for part in parts)
        names = {shard.name for shard in flattened(captured)} | captured.ties.keys()
        ranks = group.gather("seed", None if complete else names)
        if None in ranks:
            return cls()
        given = set(chain.from_iterable(filter(None, ranks)))
        seed = group.each("seed", lambda: settled(capture(context.seed), context.spool()))
        rest = [shard for shard in _with_prefix_of(given, flattened(seed)) if shard.name not in given]
        if not (left_out := sorted({shard.name for shard in rest})):
            return cls()
        if group.rank == 0:
            log.warning("The weights lack these tensors, so every version has the seed's: %s.", listed(left_out, 3))
        share = set(left_out[group.rank :: group.size])
        ties = {alias: name for alias, name in seed.ties.items() if alias not in given}
        return cls([shard for shard in rest if shard.name in share], ties)

    def added_to(self, captured: Captured) -> Captured:
        if not self.shards and not self.ties:
            return captured
        # A view, because a capture may fill in its ties only after its last bucket.
        ties = ChainMap[str, str](captured.ties, self.ties)  # type: ignore[arg-type]
        if in_place(captured):
            return replace(captured, buckets=[*captured.buckets, self.shards], ties=ties)
        return replace(captured, buckets=chain(captured.buckets, ([shard] for shard in self.shards)), ties=ties)


def _with_prefix_of(names: Collection[str], shards: Sequence[Shard]) -> list[Shard]:
    """A model with a head names its body's tensors with one more leading part than a checkpoint of the body does."""
    present = {shard.name for shard in shards}
    missing = {name for name in names if name not in present}
    longer = {name.partition(".")[2]: name for name in sorted(missing)}

    def spelled(name: str) -> str:
        shorter = name.partition(".")[2]
        return name if name in names else longer.get(name, shorter if shorter in missing else name)

    return [shard._replace(name=spelled(shard.name)) for shard in shards]


def _parted_ties(shards: Sequence[Shard], schema: Schema, files: Mapping[str, bytes]) -> list[Shard]:
    """A tied checkpoint stores one of two tensors that an adapter can make differ. Both start as that one.

    It is known by its shape, which no other tensor has outside the numbered layers.
    """
    if "config.json" not in files or not json.loads(files["config.json"]).get("tie_word_embeddings", True):
        return []
    present, found = {shard.name for shard in shards}, []
    outside = [shard for shard in shards if shard.tensor.ndim == 2 and not _is_numbered(shard.name)]
    for name, shape in zip(schema.names, schema.shapes, strict=True):
        if name not in present and not _is_numbered(name):
            alike = [shard for shard in outside if shard.tensor.shape == shape]
            found += [alike[0]._replace(name=name)] if len(alike) == 1 else []
    return found


def _is_numbered(name: str) -> bool:
    return any(part.isdecimal() for part in name.split("."))


def _as_published(shard: Shard, schema: Schema) -> Shard:
    """Loading casts floating-point tensors. Any other difference of dtype is left, to be reported."""
    published = DTYPES[schema.dtypes[schema.index[shard.name]]]
    castable = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (published, shard.tensor.dtype))
    return shard._replace(dtype=published) if castable else shard
