"""What Refit needs from the inference engine around one rank's model, and a twin of that model with no memory."""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from refit.stages.backends.weights.copies import Kind

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)
_DEPTH = 2  # how far from a module its helper objects, such as a quantisation method, are copied too


class Host(ABC):
    """An engine loads a model in two steps: its loader copies tensors in, and then it post-processes some modules."""

    name: str  # of the engine
    model: nn.Module  # has load_weights(iterable of (name, tensor))
    checkpoint: Path | None  # what the engine loaded at start-up, if that is on this machine
    local_ranks = 1  # how many ranks share this machine's memory

    def drafts(self) -> Sequence["Host"]:
        """The draft models for speculative decoding. One with the target's checkpoint follows the same versions."""
        return ()

    def unprocessed(self, module: nn.Module) -> Mapping[str, torch.Tensor]:
        """The module's own parameters as the loader expects to find them, if post-processing may have replaced them."""
        return {}

    @abstractmethod
    def processes(self, module: nn.Module) -> bool:
        """Whether the engine post-processes this module."""

    def transforms(self, module: nn.Module) -> str | None:
        """A reason, known beforehand, why this module's weights must not be written in place."""
        return None

    def post_process(self, spare: nn.Module) -> None:
        """Do to a spare copy of a module what the engine does after loading. It is called while the model serves."""
        raise NotImplementedError

    def cannot_reload(self, kinds: Mapping[str, Kind], modules: Sequence[nn.Module], failure: str | None) -> str | None:
        """Why `reload` would fail for these tensors and modules, and what to do. `failure` is that of the trace."""
        return None

    def lacks_memory(self, modules: Sequence[nn.Module], paused: bool) -> str | None:
        """Why `reload` would run out of device memory, and what to do. Unless `paused`, it may count on a pause."""
        return None

    @abstractmethod
    def reload(self, weights: Iterator[tuple[str, torch.Tensor]], modules: Sequence[nn.Module]) -> None:
        """Pass `weights` to the loader, and post-process `modules` and their children, whose weights are all there."""

    @abstractmethod
    def rederive(self, plain: Collection[nn.Module]) -> None:
        """Recompute what the engine derives from the weights. Only `plain` may be post-processed a second time."""

    def rehearse_reload(self, empty: nn.Module) -> None:  # noqa: B027
        """Make the calls of `reload` on a model with no weights, so that an interface which has changed shows early."""


def free_device_bytes(device: torch.device, capped: bool = True) -> float:
    """What torch can still allocate on `device`, with its cache, and if `capped` within the process's limit."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    limit = torch.cuda.get_per_process_memory_fraction(device) * total if capped else total
    return min(free + torch.cuda.memory_reserved(device), limit) - torch.cuda.memory_allocated(device)


def twin_of(model: nn.Module, unprocessed: Callable[[nn.Module], Mapping[str, torch.Tensor]]) -> nn.Module:
    """The twin's weights are on the meta device, and its methods and closures refer to the twin."""
    copier = _Copier(model, unprocessed)
    for module in model.modules():  # one by one, as modules may refer to each other in long chains
        copier.fill(module)
    return copier.copy(model, _DEPTH)


class _Copier:
    def __init__(self, model: nn.Module, unprocessed: Callable[[nn.Module], Mapping[str, torch.Tensor]]) -> None:
        self._unprocessed = {id(module): unprocessed(module) for module in model.modules()}
        self._replaced = {
            id(module._parameters[name]): tensor
            for module in model.modules()
            for name, tensor in self._unprocessed[id(module)].items()
            if module._parameters.get(name) is not None
        }
        # Each original is kept beside its copy, so that its id stays its own.
        self._made: dict[int, tuple[Any, Any]] = {id(m): (m, object.__new__(type(m))) for m in model.modules()}

    def copy(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, int | float | str | type):
            return value
        if id(value) in self._made:
            return self._made[id(value)][1]
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, nn.Module):  # of another model
            return value
        if kind in _CONTAINERS:
            return self._container(value, depth)
        if kind is tuple:
            return tuple(self.copy(item, depth) for item in value)
        if kind is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__, depth))
        if kind is partial:
            return partial(*self.copy((value.func, *value.args), depth), **self.copy(value.keywords, depth))
        if kind is FunctionType and value.__closure__:
            return self._closure(value, depth)
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)  # those of an abstract class are empty
        is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and not has_slots
        if depth and is_plain and getattr(value, "__dict__", None):
            return self._with_attributes(value, object.__new__(kind), value, depth - 1)
        return value

    def _with_attributes(self, original: Any, made: Any, source: Any, depth: int) -> Any:
        self._made[id(original)] = original, made
        vars(made).update({key: self.copy(value, depth) for key, value in list(vars(source).items())})
        return made

    def _container(self, value: Any, depth: int) -> Any:
        made = value.copy()
        self._made[id(value)] = value, made
        if isinstance(made, dict):
            made.update({key: self.copy(item, depth) for key, item in made.items()})
        elif isinstance(made, list):
            made[:] = [self.copy(item, depth) for item in made]
        return made

    def fill(self, module: nn.Module) -> None:
        made = self._with_attributes(module, self._made[id(module)][1], module, _DEPTH)
        for name, tensor in self._unprocessed[id(module)].items():
            if module._parameters.get(name) is None:  # post-processing has removed it
                vars(made).pop(name, None)
                made._buffers.pop(name, None)
                made._parameters[name] = self._tensor(tensor)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        source = self._replaced.get(id(tensor), tensor)
        if source.layout != torch.strided:
            return tensor
        if isinstance(source, nn.Parameter) or source.is_floating_point():
            made = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="meta")
        else:  # a loader may look things up in it, as in the map from experts to ranks
            made = source.detach().as_subclass(torch.Tensor)
        made.__class__ = type(source)
        return self._with_attributes(tensor, made, source, _DEPTH)

    def _closure(self, function: Any, depth: int) -> Any:
        cells = tuple(CellType() for _ in function.__closure__)
        made = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
        made.__kwdefaults__ = function.__kwdefaults__
        self._with_attributes(function, made, function, depth)
        for cell, original in zip(cells, function.__closure__, strict=True):
            if original != CellType():  # an empty cell equals only another
                cell.cell_contents = self.copy(original.cell_contents, depth)
        return made
