"""Checking, at the first step, that ranks which claim the same box hold the same bits.

Replicas share the work, so if they differed a version would be a mix of them. That is what plain local tensors of a
tensor- or pipeline-parallel model would give. A sample of each box is enough to show it.
"""

from collections.abc import Sequence

import xxhash

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.placement import Placement
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.geometry.tiles import Box
from refit.pipeline.memory.bits import integers
from refit.pipeline.runtime.group import Group

_SAMPLE = 16  # along each dimension
_BY_RANK = ("running_mean", "running_var")  # statistics that data-parallel ranks keep apart; any rank's will do


def check_replicas(
    shards: Sequence[Shard], boxes: Sequence[Box], schema: Schema, held: Placement, group: Group
) -> None:
    """Every rank calls this together."""
    copied = [any(len(ranks) > 1 for ranks in copies.values()) for copies in held.holders]

    def local() -> dict[Box, int]:
        return {
            box: _sampled(shard)
            for shard, box in zip(shards, boxes, strict=True)
            if copied[held.table_of[schema.index[shard.name]]] and not shard.name.endswith(_BY_RANK)
        }

    def decide(ranks: list[dict[Box, int]]) -> None:
        first: dict[Box, tuple[int, int]] = {}
        differing: dict[str, str] = {}
        for rank, samples in enumerate(ranks):
            for box, sample in samples.items():
                if (seen := first.setdefault(box, (rank, sample)))[1] != sample:
                    differing.setdefault(box[0], f"{box[0]!r} differs between ranks {seen[0]} and {rank}")
        if differing:
            raise WeightsError(
                f"publish: {listed(differing.values())}, though they claim the same box. No version was made. Say "
                "which part each rank holds, with DTensors or refit.Shard, or leave it out with capture.exclude."
            )

    if any(copied):
        group.agree("publish", local, decide)


def _sampled(shard: Shard) -> int:
    bits = integers(shard.tensor)[tuple(slice(None, None, size // _SAMPLE + 1) for size in shard.tensor.shape)]
    return xxhash.xxh3_64_intdigest(bits.cpu().numpy().tobytes())
