"""Engines whose shards are found once, and again only when their memory has moved."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch

from refit.pipeline.contracts.engine import Engine
from refit.pipeline.geometry.schema import Schema
from refit.pipeline.geometry.shard import Shard
from refit.stages.weights.boxes import is_dtensor


class MemoryWatch:
    """Tells whether some dicts still hold the same objects, and some tensors the same memory.

    It is asked inside the pause, so no Python code runs for each tensor.
    """

    def __init__(self, holders: Sequence[Mapping[str, Any]], tensors: Iterable[object]) -> None:
        self._views = [holder.values() for holder in holders]
        self._values = list(chain.from_iterable(self._views))
        every = list(tensors)
        self._plain: list[Any] = [tensor for tensor in every if not is_dtensor(tensor)]
        self._distributed = [tensor for tensor in every if is_dtensor(tensor)]
        self._addresses = self._now()

    def _now(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, chain(self._plain, map(attrgetter("_local_tensor"), self._distributed))))

    def holds(self) -> bool:
        values = list(chain.from_iterable(self._views))
        return (
            len(values) == len(self._values) and all(map(is_, values, self._values)) and self._now() == self._addresses
        )


class Watched(Engine):
    """Finds the shards again only when the schema or the memory has changed.

    The shards keep their memory alive, so a tensor that has moved cannot be back at its old address.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._schema: Schema | None = None
        self._watch: MemoryWatch | None = None
        self._shards: Sequence[Shard] = ()

    def shards(self, schema: Schema) -> Sequence[Shard]:
        with self._lock:
            if self._watch is None or (schema is not self._schema and schema != self._schema) or self._moved():
                self._watch = None
                found, watch = self._find(schema)
                if list(map(_identity, found)) != list(map(_identity, self._shards)):
                    self._shards = found
                self._watch = watch
            self._schema = schema
            return self._shards

    def close(self) -> None:
        self._watch, self._shards = None, ()

    def _moved(self) -> bool:
        return self._watch is None or not self._watch.holds()

    def _find(self, schema: Schema) -> tuple[list[Shard], MemoryWatch]:
        raise NotImplementedError


def _identity(shard: Shard) -> tuple[object, ...]:
    tensor = shard.tensor
    return shard.name, shard[2:], tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
