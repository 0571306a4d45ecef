"""Engines that transform their weights: patches go into a host mirror, and the engine's own loader reads that."""

import mmap
import os
import re
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import TypeAlias

import torch

from refit.pipeline.errors import ConfigError, InstallError, WeightsError
from refit.pipeline.geometry.tensors import DTYPES, Schema, Shard, listed
from refit.pipeline.stage import Change, Engine
from refit.stages.backends.weights.checkpoints import open_checkpoint

Needs: TypeAlias = Callable[[str, tuple[int, ...]], bool | tuple[slice, ...]]
_LAYER = re.compile(r"(?:.*?\.)??\d+(?=\.)")
_WEIGHT_SCALE = re.compile(r"(?!.*(input|output|activation|_act$))(?!(act|[qkv]|kv|prob)_scale).*scale.*")
_COPIED_BYTES = 4 << 20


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
        self._tensors: dict[str, torch.Tensor] = {}
        self._shards: list[Shard] = []
        self._groups: list[list[str]] = []
        self._blank: set[str] = set()  # names whose mirror began as zeros, not as what the engine held
        self._owed: set[str] = set()  # names for which the engine may not hold what the mirror does
        self._given: set[str] = set()  # names that `load` has seen
        self._lost_names: set[str] = set()  # names that the engine is said to have lost, until they are loaded again

    def shards(self, schema: Schema) -> Sequence[Shard]:
        with self._lock:
            if schema is not self._schema and schema != self._schema:
                self._allocate(schema)
            self._schema = schema
            return self._shards

    def ignores(self, name: str) -> bool:
        return name not in self._tensors

    def mark_weights_lost(self) -> None:
        """Make the next install give `load` everything, even if it is of the version already held."""
        self._lost_names = set(self._tensors)

    def drifted_outside_shards(self) -> Sequence[str]:
        return sorted(self._lost_names)

    def refresh(self, change: Change) -> None:
        assert self._schema is not None
        changed = set(change.names)
        changed |= {alias for alias, name in self._schema.ties.items() if name in changed}
        self._owed |= (changed | self._lost_names) & self._tensors.keys()
        if change.version is None:
            if lost := self._given & self._blank:
                raise InstallError(
                    f"The engine's first weights cannot be put back ({listed(sorted(lost), 3)}), as the mirror never "
                    "had them. Install again; to make a first install undoable, give MirrorEngine initial=."
                )
            due = set(self._given)
        else:
            due = set(self._owed)
        for bucket in self._buckets(due):
            self._given.update(bucket)
            self._owed.update(bucket)
            self.load([(name, lent(self._tensors[name])) for name in bucket])
        self._owed -= {name for group in self._groups if not due.isdisjoint(group) for name in group}
        self._lost_names &= self._owed

    def close(self) -> None:
        self._schema, self._tensors, self._shards = None, {}, []

    def _buckets(self, due: Collection[str]) -> Iterator[list[str]]:
        bucket: list[str] = []
        filled = 0
        for group in self._groups:
            if any(name in due for name in group):
                size = sum(self._tensors[name].nbytes for name in group)
                if bucket and self.bucket_bytes is not None and filled + size > self.bucket_bytes:
                    yield bucket
                    bucket, filled = [], 0
                bucket, filled = bucket + group, filled + size
        if bucket:
            yield bucket

    def _allocate(self, schema: Schema) -> None:
        wanted = {
            name: self.needs(name, schema.shapes[position]) if self.needs else True
            for name, position in schema.index.items()
        }
        wanted = {name: box for name, box in sorted(wanted.items()) if box is not False and box is not None}
        check_scales(schema, wanted)
        start = open_checkpoint(self.initial)[0] if isinstance(self.initial, str | os.PathLike) else self.initial or {}
        positions = sorted({schema.index[name] for name in wanted})
        kinds = [(DTYPES[schema.dtypes[position]], schema.shapes[position]) for position in positions]
        stored = dict(zip(positions, untouched_zeros(kinds), strict=True))
        tensors = {name: stored[schema.index[name]] for name in wanted}
        shards, blank, groups = [], set(), dict[Hashable, list[str]]()
        for name, box in wanted.items():
            whole = tensors[name]
            where, offset = _box(name, box, whole.shape)
            shards.append(Shard(name, whole[where], tuple(whole.shape), offset))
            first = start.get(name, start.get(schema.names[schema.index[name]]))
            if first is not None and (first.shape, first.dtype) == (whole.shape, whole.dtype):
                whole[where].copy_(first.detach()[where])
            else:
                blank.add(name)
            groups.setdefault(self.companions(name), []).append(name)
        self._tensors, self._shards, self._groups = tensors, shards, list(groups.values())
        self._blank, self._owed, self._given = blank, set(tensors), self._given & tensors.keys()


def check_scales(schema: Schema, wanted: Collection[str]) -> None:
    """A loader keeps its old value for what it is not given, so an FP8 weight without its own scale is refused."""
    scaled = {name.rpartition(".")[0] for name in schema.names if _WEIGHT_SCALE.fullmatch(name.rpartition(".")[2])}
    bare = [
        name
        for name in sorted(wanted)
        if schema.dtypes[schema.index[name]].startswith(("F8_E4", "F8_E5"))
        and len(schema.shapes[schema.index[name]]) > 1
        and name.rpartition(".")[0] not in scaled
    ]
    if bare:
        raise WeightsError(
            f"FP8 weights were published without their scales: {listed(map(repr, bare))}. Nothing was written. "
            "Publish each weight's scale beside it, as capture=fp8 does."
        )


def lent(tensor: torch.Tensor) -> torch.Tensor:
    """A mirrored tensor for a loader. Some loaders write to the norms and biases that they get, so those are copied."""
    return tensor.clone() if tensor.nbytes <= _COPIED_BYTES else tensor.detach()


def untouched_zeros(kinds: Sequence[tuple[torch.dtype, tuple[int, ...]]]) -> list[torch.Tensor]:
    """A tensor for each dtype and shape, in one anonymous map whose pages take memory only once they are written."""
    sizes = [-(-dtype.itemsize * prod(shape) // 64) * 64 for dtype, shape in kinds]
    pages = mmap.mmap(-1, sum(sizes) + 64, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return [
        torch.frombuffer(pages, dtype=dtype, count=prod(shape), offset=end - size).view(shape)
        if size
        else torch.empty(shape, dtype=dtype, device="cpu")
        for (dtype, shape), size, end in zip(kinds, sizes, accumulate(sizes), strict=True)
    ]


def _box(name: str, box: object, shape: Sequence[int]) -> tuple[tuple[slice, ...], tuple[int, ...]]:
    where = () if box is True else box
    if (
        not isinstance(where, tuple)
        or len(where) > len(shape)
        or not all(isinstance(part, slice) and part.step in (None, 1) for part in where)
    ):
        raise ConfigError(f"needs gave {box!r} for {name!r} {tuple(shape)}. Give True, False or a tuple of slices.")
    starts = tuple(part.indices(size)[0] for part, size in zip(where, shape, strict=False))
    return where, starts + (0,) * (len(shape) - len(starts))
