"""Engines that transform their weights: patches go into a host mirror, and the engine's own loader reads that."""

import os
import re
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import torch

from refit.pipeline.errors import ConfigError, InstallError
from refit.pipeline.geometry.tensors import DTYPES, Schema, Shard, listed
from refit.pipeline.stage import Change, Engine
from refit.stages.backends.weights.checkpoints import open_checkpoint
from refit.stages.engines.loader.box_mirror import BoxMirror, check_scales
from refit.stages.engines.loader.copies import Box, Kind

Needs: TypeAlias = Callable[[str, tuple[int, ...]], bool | tuple[slice, ...]]
_LAYER = re.compile(r"(?:.*?\.)??\d+(?=\.)")


def same_layer(name: str) -> str:
    """The name up to its first number. All the tensors outside numbered layers count as one more layer."""
    layer = _LAYER.match(name)
    return layer[0] if layer else ""


class MirrorEngine(Engine):
    """Keeps what this rank needs of the checkpoint in host memory, and hands `load` whatever changed.

    Args:
        load: called in the pause with a list of (checkpoint name, tensor). It must copy what it keeps, and change
            no tensor over 4 MiB that it is given. The first install gives it everything.
        needs: given a name and its shape, whether this rank needs that tensor, or the slices of it that it needs.
            `load` still gets whole shapes, with zeros outside the slices; rows of zeros take no memory.
        companions: tensors for which it returns equal values always come in one call, if any of them changed.
        bucket_bytes: about the most that one call is given. Companions are never parted.
        initial: the checkpoint that the engine has loaded, as a path or tensors. With it the first install fetches
            only what differs, and can be undone.

    It cannot see the engine's memory. After the engine has lost its weights, as in sleep, call `mark_weights_lost`
    and then `sync` with a version's name, which may be the one already held. To pause and resume the engine, subclass
    this and override `pause` and `resume`.
    """

    def __init__(
        self,
        load: Callable[[list[tuple[str, torch.Tensor]]], object],
        *,
        needs: Needs | None = None,
        companions: Callable[[str], Hashable] = same_layer,
        bucket_bytes: int | None = None,
        initial: str | os.PathLike[str] | Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        if bucket_bytes is not None and bucket_bytes < 1:
            raise ConfigError(f"bucket_bytes is {bucket_bytes}; give a positive number, or None for a single call.")
        self.load = load
        self.needs = needs
        self.companions = companions
        self.bucket_bytes = bucket_bytes
        self.initial = initial
        self._lock = threading.Lock()
        self._schema: Schema | None = None
        self._mirror = BoxMirror(compact=False)
        self._stored: dict[str, str] = {}  # each name that this rank needs -> the name that it is tied to, or itself
        self._shards: list[Shard] = []
        self._groups: list[list[str]] = []
        self._pending: set[str] = set()  # names for which the engine may not hold what the mirror does
        self._given: set[str] = set()  # names that `load` has seen
        self._lost_names: set[str] = set()  # names that the engine is said to have lost, until they are loaded again

    def shards(self, schema: Schema) -> Sequence[Shard]:
        with self._lock:
            if schema is not self._schema and schema != self._schema:
                self._allocate(schema)
            self._schema = schema
            return self._shards

    def ignores(self, name: str) -> bool:
        return name not in self._stored

    def mark_weights_lost(self) -> None:
        """Make the next install give `load` everything, even if it is of the version already held."""
        self._lost_names = set(self._stored)

    def drifted_outside_shards(self) -> Sequence[str]:
        return sorted(self._lost_names)

    def refresh(self, change: Change) -> None:
        assert self._schema is not None
        changed = set(change.names)
        changed |= {alias for alias, name in self._schema.ties.items() if name in changed}
        self._pending |= (changed | self._lost_names) & self._stored.keys()
        if change.version is None:
            if lost := {name for name in self._given if self._stored[name] in self._mirror.blank}:
                raise InstallError(
                    f"The engine's first weights cannot be put back ({listed(sorted(lost), 3)}), as the mirror never "
                    "had them. Install again; to make a first install undoable, give MirrorEngine initial=."
                )
            due = set(self._given)
        else:
            due = set(self._pending)
        for bucket in self._buckets(due):
            self._given.update(bucket)
            self._pending.update(bucket)
            self.load([(name, self._mirror.full(self._stored[name])) for name in bucket])
        self._pending -= {name for group in self._groups if not due.isdisjoint(group) for name in group}
        self._lost_names &= self._pending

    def close(self) -> None:
        self._schema, self._mirror, self._stored, self._shards = None, BoxMirror(compact=False), {}, []

    def _buckets(self, due: Collection[str]) -> Iterator[list[str]]:
        assert self._schema is not None
        bucket: list[str] = []
        filled = 0
        for group in self._groups:
            if any(name in due for name in group):
                size = sum(int(self._schema.nbytes[self._schema.index[name]]) for name in group)
                if bucket and self.bucket_bytes is not None and filled + size > self.bucket_bytes:
                    yield bucket
                    bucket, filled = [], 0
                bucket, filled = bucket + group, filled + size
        if bucket:
            yield bucket

    def _allocate(self, schema: Schema) -> None:
        boxes, groups = dict[str, Box](), dict[Hashable, list[str]]()
        wanted: dict[str, tuple[Kind, list[Box]]] = {}
        initial = (
            open_checkpoint(self.initial)[0] if isinstance(self.initial, str | os.PathLike) else self.initial or {}
        )
        stored = {name: schema.names[position] for name, position in sorted(schema.index.items())}
        start = {}
        for name, home in stored.items():
            kind = Kind(DTYPES[schema.dtypes[schema.index[name]]], schema.shapes[schema.index[name]])
            if (needed := self.needs(name, kind.shape) if self.needs else True) is not False and needed is not None:
                boxes[name] = _box(name, needed, kind.shape)
                wanted.setdefault(home, (kind, []))[1].append(boxes[name])
                groups.setdefault(self.companions(name), []).append(name)
                if (first := initial.get(name, initial.get(home))) is not None and (first.dtype, first.shape) == kind:
                    start[home] = first
        check_scales(schema, boxes)
        mirror = BoxMirror(compact=False)
        mirror.keep(wanted, start, 1, "its engine is a MirrorEngine")
        self._mirror, self._stored, self._groups = mirror, {name: stored[name] for name in boxes}, list(groups.values())
        self._shards = [
            Shard(name, mirror.pieces[stored[name]][box], wanted[stored[name]][0].shape, box.offset)
            for name, box in boxes.items()
        ]
        self._pending, self._given = set(boxes), self._given & boxes.keys()


def _box(name: str, box: object, shape: Sequence[int]) -> Box:
    where = () if box is True else box
    if (
        not isinstance(where, tuple)
        or len(where) > len(shape)
        or not all(isinstance(part, slice) and part.step in (None, 1) for part in where)
    ):
        raise ConfigError(f"needs gave {box!r} for {name!r} {tuple(shape)}. Give True, False or a tuple of slices.")
    ranges = [range(size)[where[dim] if dim < len(where) else slice(None)] for dim, size in enumerate(shape)]
    return Box(tuple(each.start for each in ranges), tuple(map(len, ranges)))
