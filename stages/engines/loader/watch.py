"""Watching the live memory that a version's digests do not reach: repacked weights, frozen tensors and padding."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import nn

from refit.pipeline.geometry.tensors import NAMES, Schema, Shard
from refit.pipeline.memory.bits import integers
from refit.pipeline.memory.device import DeviceMemory
from refit.pipeline.memory.host import HostMemory
from refit.pipeline.runtime.threads import ThreadPools

Views = Mapping[str, Sequence[torch.Tensor]]
Digests = dict[str, tuple[int, ...]]
_KEPT_BYTES = 4096


def digests(views: Views) -> Digests:
    """For each key, digests of its tensors, which change if any of their bits does."""
    items = [(key, _bits(view)) for key, tensors in views.items() for view in tensors if _has_memory(view)]
    found: Digests = dict.fromkeys(views, ())
    if items:
        shards = [Shard(f"{number:09}", view) for number, (_, view) in enumerate(items)]
        kinds = ((shard.name, NAMES[shard.tensor.dtype], tuple(shard.tensor.shape)) for shard in shards)
        names, dtypes, shapes = zip(*kinds, strict=True)
        backend = HostMemory if all(shard.tensor.is_cpu for shard in shards) else DeviceMemory
        memory = backend(Schema(names, dtypes, shapes), shards)
        for number, digest in zip(memory.tiles[:, 0].tolist(), memory.measure(ThreadPools(0, 0)).tolist(), strict=True):
            found[items[number][0]] += (digest,)
    return found


def carried(known: Digests, views: Views) -> Digests:
    """Digests for `views`. Those taken earlier stand, as the memory may have been lost since."""
    new = digests({key: tensors for key, tensors in views.items() if key not in known})
    return new | {key: known[key] for key in views if key in known}


def differing(known: Digests, views: Views) -> Digests:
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

    def holds(self) -> bool:
        wanted = integers(torch.full((), self.value, dtype=self.view.dtype, device="cpu")).item()
        return bool((integers(self.view) == wanted).all())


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


class StaleCopies:
    """Finds tensors that a module seems to have made from its weights, and that an install left as they were.

    Engines make some at the first forward pass, where neither the loader nor a reload sees them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._judged: set[str] = set()
        self._suspects: dict[str, tuple[nn.Module, str, set[int]]] = {}  # with the storages that it may be a copy of
        self._before: Digests = {}

    def look(self, known: Collection[str]) -> None:
        """Walk the model, outside the pause. `known` has the tensors that the loader itself writes."""
        weights = {storage_of(parameter) for parameter in self._model.parameters()}
        self._suspects = {}
        for path, module in self._model.named_modules():
            for name, value in list(vars(module).items()):
                label = f"{path}.{name}" if path else name
                if not isinstance(value, torch.Tensor) or label in known or label in self._judged:
                    continue
                if value.is_floating_point() and value.numel() > 1 and storage_of(value) not in weights:
                    nearby = chain.from_iterable(each.parameters(False) for each in (module, *module.children()))
                    if like := {storage_of(p) for p in nearby if p.numel() == value.numel() or "weight" in name}:
                        self._suspects[label] = module, name, like

    def before_refresh(self, changed: Iterator[torch.Tensor]) -> None:
        storages = set(map(storage_of, changed)) if self._suspects else set()
        self._before = self._measure([label for label, (_, _, like) in self._suspects.items() if like & storages])

    def after_refresh(self) -> list[str]:
        """Each is named only once."""
        after = self._measure(self._before)
        self._judged |= after.keys()
        self._suspects = {label: suspect for label, suspect in self._suspects.items() if label not in after}
        return [label for label, found in after.items() if found and found == self._before[label]]

    def _measure(self, labels: Collection[str]) -> Digests:
        values = {label: getattr(*self._suspects[label][:2], None) for label in labels}
        return digests({label: [value] if isinstance(value, torch.Tensor) else [] for label, value in values.items()})
