"""Mirrors: host copies of what a rank loads, which take the patches and are then read by the engine's own loader.

`MirrorEngine` is for a loader that the user gives. `served` mirrors single tensors of vLLM and SGLang.
"""

import contextlib
import mmap
import os
import re
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from math import inf, prod
from pathlib import Path
from typing import TypeAlias

import numpy as np
import psutil
import torch

from refit.pipeline.errors import ConfigError, InstallError, WeightsError
from refit.pipeline.geometry.tensors import Schema, Shard, listed
from refit.pipeline.memory.bits import runs
from refit.pipeline.stage import Change, Engine
from refit.stages.backends.weights.checkpoints import open_checkpoint
from refit.stages.backends.weights.copies import Box, Kind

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
        self._mirror: dict[str, torch.Tensor] = {}  # by each name that this rank needs; tied names share a tensor
        self._blank: set[str] = set()  # names whose mirror began as zeros, not as what the engine held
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
        return name not in self._mirror

    def mark_weights_lost(self) -> None:
        """Make the next install give `load` everything, even if it is of the version already held."""
        self._lost_names = set(self._mirror)

    def drifted_outside_shards(self) -> Sequence[str]:
        return sorted(self._lost_names)

    def refresh(self, change: Change) -> None:
        assert self._schema is not None
        changed = set(change.names)
        changed |= {alias for alias, name in self._schema.ties.items() if name in changed}
        self._pending |= (changed | self._lost_names) & self._mirror.keys()
        if change.version is None and (lost := self._given & self._blank):
            raise InstallError(
                f"The engine's first weights cannot be put back ({listed(sorted(lost), 3)}), as the mirror never "
                "had them. Install again; to make a first install undoable, give MirrorEngine initial=."
            )
        due = self._given if change.version is None else self._pending
        groups = [group for group in self._groups if not due.isdisjoint(group)]
        sizes = np.array([sum(self._mirror[name].nbytes for name in group) for group in groups])
        for run in runs(sizes, self.bucket_bytes or inf):
            bucket = [name for group in groups[run] for name in group]
            self._given.update(bucket)
            self._pending.update(bucket)
            self.load([(name, lent(self._mirror[name])) for name in bucket])
        self._pending.difference_update(*groups)
        self._lost_names &= self._pending

    def close(self) -> None:
        self._schema, self._mirror, self._shards = None, {}, []

    def _allocate(self, schema: Schema) -> None:
        """Each box lies in a whole tensor, so that `load` is given it with no copy."""
        boxes, groups = dict[str, Box](), dict[Hashable, list[str]]()
        for name, at in sorted(schema.index.items()):
            needed = self.needs(name, schema.shapes[at]) if self.needs else True
            if needed is not False and needed is not None:
                boxes[name] = _box(name, needed, schema.shapes[at])
                groups.setdefault(self.companions(name), []).append(name)
        check_scales(schema, boxes)
        kinds = {schema.index[name]: Kind.of(name, schema) for name in boxes}
        parts = (Kind(kinds[schema.index[name]].dtype, box.size) for name, box in boxes.items())
        check_room(parts, 1, "its engine is a MirrorEngine")
        tensors = dict(zip(kinds, untouched_zeros(list(kinds.values())), strict=True))
        mirror = {name: tensors[schema.index[name]] for name in boxes}
        initial = open_checkpoint(self.initial)[0] if isinstance(self.initial, str | os.PathLike) else self.initial
        start = {schema.index[name]: tensor for name, tensor in (initial or {}).items() if name in schema.index}
        start = {at: tensor for at, tensor in start.items() if (tensor.dtype, tensor.shape) == kinds.get(at)}
        self._blank = {name for name in boxes if schema.index[name] not in start}
        for name in boxes.keys() - self._blank:
            boxes[name].of(mirror[name]).copy_(boxes[name].of(start[schema.index[name]].detach()))
        self._shards = [Shard(n, box.of(mirror[n]), tuple(mirror[n].shape), box.offset) for n, box in boxes.items()]
        self._mirror, self._groups = mirror, list(groups.values())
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


def lent(tensor: torch.Tensor) -> torch.Tensor:
    """Some loaders write to the norms and biases that they get, so small tensors are copied."""
    return tensor.clone() if tensor.nbytes <= _COPIED_BYTES else tensor.detach()


def untouched_zeros(kinds: Sequence[Kind]) -> list[torch.Tensor]:
    """A tensor for each dtype and shape, in one anonymous map whose pages take memory only once they are written."""
    sizes = [-(-dtype.itemsize * prod(shape) // 64) * 64 for dtype, shape in kinds]
    pages = mmap.mmap(-1, sum(sizes) + 64, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return [
        torch.frombuffer(pages, dtype=dtype, count=prod(shape), offset=end - size).view(shape)
        if size
        else torch.empty(shape, dtype=dtype, device="cpu")
        for (dtype, shape), size, end in zip(kinds, sizes, accumulate(sizes), strict=True)
    ]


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


def free_bytes() -> int:
    """The host memory that this process can still take, within its container's limit."""
    found = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError, IndexError, ValueError):  # the limit may be "max"
        group = Path("/sys/fs/cgroup")
        used = int(re.findall(r"^anon (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)[0])
        found.append(int((group / "memory.max").read_text()) - used)
    return min(found)


def check_room(parts: Iterable[Kind], ranks: int, reason: str | None) -> None:
    """Running out of memory would end the engine, so refuse first."""
    size = sum(dtype.itemsize * prod(shape) for dtype, shape in parts)
    if size and size * ranks > (free := free_bytes()):
        raise WeightsError(
            f"This rank needs a mirror of {size / 1e9:.3g} GB in host memory, because {reason}. With {ranks} rank(s) "
            f"on this machine that is more than the {free / 1e9:.3g} GB that are free. Nothing was written. Give the "
            "engine more memory, or choose a back end of it that keeps these weights as they are loaded."
        )
