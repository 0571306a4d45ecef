"""The seed: a checkpoint that both sides already have, read as the first version."""

import json
import re
from collections.abc import Callable, Mapping, Sequence

from refit.pipeline.contracts.context import Context
from refit.pipeline.contracts.local_feed import LocalFeed
from refit.pipeline.errors import MissingError, WeightsError
from refit.pipeline.geometry.dtypes import DTYPES
from refit.pipeline.geometry.layout import Claim, combine
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.shard import Captured, Shard
from refit.pipeline.geometry.tiles import box_of
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.chunker import flattened, settled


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
