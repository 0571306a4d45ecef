"""Watching the live memory that a version's digests do not reach: repacked weights, frozen tensors and padding."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from refit.pipeline.errors import InstallError, WeightsError
from refit.pipeline.geometry.tensors import NAMES, TENSOR, Schema, Shard, listed
from refit.pipeline.memory.bits import integers
from refit.pipeline.memory.fused.memory import memory_for
from refit.pipeline.runtime.threads import ThreadPools

Views = Mapping[str, Sequence[torch.Tensor]]
Digests = dict[str, tuple[int, ...]]
Watched = Mapping[str, Sequence[torch.Tensor | Shard]]  # a shard stands for its own elements, which may be scattered
_KEPT_BYTES = 4096
_ROWS = 64  # compared at a time


def digests(views: Watched) -> Digests:
    """For each key, digests of its tensors, which change if any of their bits does."""
    keys, shards = [], list[Shard]()
    for key, items in views.items():
        for item in items:
            tensor, scatter = (item.tensor, item.scatter) if isinstance(item, Shard) else (item, None)
            if scatter or _has_memory(tensor):
                keys.append(key)
                shards.append(Shard(f"{len(shards):09}", _bits(tensor), scatter=scatter))
    found: Digests = dict.fromkeys(views, ())
    if shards:
        kinds = ((shard.name, NAMES[shard.tensor.dtype], tuple(shard.tensor.shape)) for shard in shards)
        names, dtypes, shapes = zip(*kinds, strict=True)
        memory, sums = memory_for(Schema(names, dtypes, shapes), shards), np.zeros(len(shards), np.uint64)
        np.add.at(sums, memory.tiles[:, TENSOR], memory.measure(ThreadPools(0, 0)))
        for key, digest in zip(keys, sums.tolist(), strict=True):
            found[key] += (digest,)
    return found


def carried(known: Digests, views: Watched) -> Digests:
    """Digests for `views`. Those taken earlier stand, as the memory may have been lost since."""
    new = digests({key: tensors for key, tensors in views.items() if key not in known})
    return new | {key: known[key] for key in views if key in known}


def differing(known: Digests, views: Watched) -> Digests:
    now = digests({key: tensors for key, tensors in views.items() if key in known})
    return {key: found for key, found in now.items() if found != known[key]}


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return integers(tensor.detach().as_subclass(torch.Tensor))


def _has_memory(tensor: torch.Tensor) -> bool:
    expanded = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.numel() > 0 and not tensor.is_meta and not expanded and tensor.data_ptr() != 0


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


class Constant(NamedTuple):
    """Live memory that must hold one value: padding, or the low halves of widened elements."""

    owner: str
    view: torch.Tensor
    value: float
    part: Any = ...  # an index into `view`, if only some of it is meant

    @property
    def bits(self) -> int:
        return int(integers(torch.full((), self.value, dtype=self.view.dtype, device="cpu")))

    def holds(self) -> bool:
        return bool((self.read() == self.bits).all())

    def read(self) -> torch.Tensor:
        return integers(self.view)[self.part]

    def write(self, bits: torch.Tensor | int) -> None:
        integers(self.view)[self.part] = bits


class Unloaded:
    """Watches the parameters that no checkpoint tensor is loaded into.

    The engine derives the large ones again at each install. The small ones, such as default scales, are kept here.
    """

    def __init__(self) -> None:
        self._digests: Digests = {}
        self._kept: dict[str, torch.Tensor] = {}
        self._spoilt: Digests = {}  # those that have drifted, as they were found

    def adopt(self, views: Views) -> None:
        self._digests = carried(self._digests, views)
        small = {key: view for key, each in views.items() for view in each if view.nbytes <= _KEPT_BYTES}
        self._kept = {key: self._kept[key] if key in self._kept else _bits(view).clone() for key, view in small.items()}

    def drifted(self, views: Views) -> Collection[str]:
        self._spoilt = differing(self._digests, views)
        return self._spoilt.keys()

    def before_refresh(self, views: Views) -> None:
        for key in self._spoilt.keys() & self._kept.keys() & views.keys():
            for view in views[key]:
                _bits(view).copy_(self._kept[key])

    def after_refresh(self, views: Views) -> list[str]:
        """Names those that are still as they were found."""
        spoilt, self._spoilt, self._digests, self._kept = self._spoilt, {}, {}, {}
        self.adopt(views)
        return [key for key, found in spoilt.items() if self._digests.get(key) == found]


class _Suspect(NamedTuple):
    module: nn.Module
    name: str
    weights: list[torch.Tensor]  # that it may have been made from
    resembles: bool  # whether its values follow one of theirs


class RuntimeCopies:
    """Finds tensors that a module seems to have made from its weights, and keeps the exact copies up to date.

    Engines make some at the first forward pass, where neither the loader nor a reload sees them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._judged: set[str] = set()
        self._copies: list[tuple[nn.Module, str, str, bool]] = []  # with the weight's name, and whether transposed
        self._suspects: dict[str, _Suspect] = {}
        self._before: Digests = {}
        self._stale: list[str] = []  # made from a weight in an unknown way, and seen not to follow it

    def look(self, known: Collection[str]) -> None:
        """Walk the model, outside the pause. `known` has the tensors that the loader itself writes."""
        self._refuse_stale(WeightsError)
        weights = {storage_of(parameter) for parameter in self._model.parameters()}
        self._suspects = {}
        for path, module in self._model.named_modules():
            for name, value in list(vars(module).items()):
                label = f"{path}.{name}" if path else name
                if not isinstance(value, torch.Tensor) or label in known or label in self._judged:
                    continue
                if value.is_floating_point() and value.numel() > 1 and storage_of(value) not in weights:
                    self._examine(label, module, name, value)

    def _examine(self, label: str, module: nn.Module, name: str, value: torch.Tensor) -> None:
        nearby = {path: weight for path, weight in module.named_parameters() if path.count(".") < 2}
        followed = []
        for path, transposed in product(nearby, (False, True)):
            if (view := _viewed_like(nearby[path], value, transposed)) is not None and _follows(value, view):
                pairs = zip(value.split(_ROWS), view.split(_ROWS), strict=True)
                if all(torch.equal(mine, theirs.to(mine)) for mine, theirs in pairs):
                    self._copies.append((module, name, path, transposed))
                    self._judged.add(label)
                    return
                followed.append(view)
        if followed and value.ndim > 1:  # a small change to a vector may well be rounded away
            self._suspects[label] = _Suspect(module, name, followed, resembles=True)
        elif like := [weight.data for weight in nearby.values() if weight.numel() == value.numel() or "weight" in name]:
            self._suspects[label] = _Suspect(module, name, like, resembles=False)

    @torch.inference_mode()  # in which a forward pass made them
    def update_exact_copies(self) -> None:
        for module, name, path, transposed in self._copies:
            value = getattr(module, name, None)
            if value is not None and (view := _viewed_like(module.get_parameter(path), value, transposed)) is not None:
                value.copy_(view)

    def before_refresh(self, changed: Iterator[torch.Tensor]) -> None:
        storages = set(map(storage_of, changed)) if self._suspects else set()
        due = [
            label for label, each in self._suspects.items() if not storages.isdisjoint(map(storage_of, each.weights))
        ]
        self._before = self._measure(due)

    def after_refresh(self) -> list[str]:
        """Names, once, the suspects that have stayed the same. Raises if one of them is surely made from a weight."""
        after = self._measure(self._before)
        judged = {label: self._suspects.pop(label) for label in after}
        self._judged |= judged.keys()
        same = [label for label, found in after.items() if found and found == self._before[label]]
        if stale := [label for label in same if judged[label].resembles]:
            self._stale = stale
            self._refuse_stale(InstallError)
        return same

    def _refuse_stale(self, error: type[Exception]) -> None:
        if self._stale:
            raise error(
                f"The engine computes with {listed(map(repr, self._stale))}, which it made from a weight at run time "
                "and does not make again when the weight changes. Serve the model with other kernels"
            )

    def _measure(self, labels: Collection[str]) -> Digests:
        values = {label: getattr(*self._suspects[label][:2], None) for label in labels}
        return digests({label: [value] if isinstance(value, torch.Tensor) else [] for label, value in values.items()})


def _viewed_like(weight: torch.Tensor, value: torch.Tensor, transposed: bool) -> torch.Tensor | None:
    if weight.numel() != value.numel() or not weight.is_contiguous() or not _has_memory(value):
        return None
    if not transposed:
        return weight.data.view(value.shape)
    return weight.data.mT if weight.ndim > 1 and weight.mT.shape == value.shape else None


def _follows(value: torch.Tensor, view: torch.Tensor) -> bool:
    """Whether the first elements of both rise and fall together. Constant tensors, and very short ones, never do."""
    while value.ndim > 1 and value[0].numel() >= _ROWS:
        value, view = value[0], view[0]
    samples = torch.stack([each[:_KEPT_BYTES].flatten().float().cpu() for each in (value, view)])
    return samples.shape[1] >= 8 and bool(samples.corrcoef()[0, 1].abs() > 0.99)
