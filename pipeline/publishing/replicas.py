"""Checking, at every step, that ranks which claim the same box hold the same bits.

Replicas share the work, so if they differed a version would be a mix that no rank holds. That is what plain local
tensors of a tensor-parallel model would give, and so would a router's bias that each rank updates by itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.placement import Placement
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.shard import Captured, Shard
from refit.pipeline.memory.bits import integers
from refit.pipeline.memory.chunker import in_place

_BY_RANK = ("running_mean", "running_var")  # statistics that data-parallel ranks keep apart; any rank's will do
_LANES = 509  # a prime, so that rows or experts which swap places do not fall into the same lanes


def replicated_names(schema: Schema, held: Placement) -> frozenset[str]:
    """The tensors of which some box is held by several ranks."""
    copied = [any(len(ranks) > 1 for ranks in copies.values()) for copies in held.holders]
    tables = zip(schema.names, held.table_of.tolist(), strict=True)
    return frozenset(name for name, table in tables if copied[table] and not name.endswith(_BY_RANK))


class ReplicaCheck:
    """One step's hashes of this rank's replicated shards. Every element is read, on the device where it lies."""

    def __init__(self, schema: Schema, names: frozenset[str]) -> None:
        self._schema, self._names = schema, names
        self._folded: list[tuple[tuple[int, int], torch.Tensor]] = []  # each with its tensor's number, and its place

    def watching(self, captured: Captured) -> Captured:
        """The same weights. If they come from an iterator, each bucket is read as it passes."""
        if in_place(captured) or not self._names:
            return captured

        def buckets() -> Iterator[Sequence[Shard]]:
            for bucket in captured.buckets:
                yield bucket
                self._add(bucket)

        return replace(captured, buckets=buckets())

    def _add(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            if shard.name in self._names and shard.tensor.numel():
                offset = [int(at) for at in shard.offset or [0] * shard.tensor.dim()]
                place = xxh3_64_intdigest(repr((offset, tuple(shard.tensor.shape))).encode())
                published = shard.tensor.detach().to(shard.dtype or shard.tensor.dtype)
                self._folded.append(((self._schema.index[shard.name], place), _folded(published)))

    def hashes(self, shards: Sequence[Shard]) -> np.ndarray:
        """A row for each shard that has passed, or is among `shards`: its tensor, its place, and a hash of its bits."""
        self._add(shards)
        rows = []
        for device in {folded.device for _, folded in self._folded}:  # one copy to the host for each
            here = [(box, folded) for box, folded in self._folded if folded.device == device]
            parts = torch.cat([folded for _, folded in here]).cpu().split([len(folded) for _, folded in here])
            rows += [(*box, xxh3_64_intdigest(part.numpy().data)) for (box, _), part in zip(here, parts, strict=True)]
        self._folded = []
        return np.array(rows, np.uint64).reshape(-1, 3)

    def compare(self, ranks: Sequence[np.ndarray]) -> None:
        """On the leader: raise if the ranks' `hashes` differ for any box."""
        rows, rank_of = np.concatenate(ranks), np.repeat(np.arange(len(ranks)), [len(rows) for rows in ranks])
        order = np.lexsort((rows[:, 1], rows[:, 0]))
        rows, rank_of = rows[order], rank_of[order]
        differing: dict[str, str] = {}
        for at in np.flatnonzero((rows[1:, :2] == rows[:-1, :2]).all(1) & (rows[1:, 2] != rows[:-1, 2])):
            name = self._schema.names[rows[at, 0]]
            differing.setdefault(name, f"{name!r} differs between ranks {rank_of[at]} and {rank_of[at + 1]}")
        if differing:
            raise WeightsError(
                f"publish: {listed(differing.values())}, though they claim the same box. No version was made. Say "
                "which part each rank holds, with DTensors or refit.Shard; make the copies equal; or leave the tensor "
                "out with capture.exclude."
            )


def _folded(tensor: torch.Tensor) -> torch.Tensor:
    """A few kB that depend on every bit: the tensor's 64-bit words added up in lanes, and the bytes left over."""
    data = integers(tensor).contiguous().view(-1).view(torch.uint8)
    whole = len(data) - len(data) % (8 * _LANES)
    if not whole:
        return data.clone()
    words = (data[:whole].clone() if data.storage_offset() % 8 else data[:whole]).view(torch.int64)
    return torch.cat([words.view(-1, _LANES).sum(0).view(torch.uint8), data[whole:]])
