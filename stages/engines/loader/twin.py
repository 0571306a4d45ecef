"""A copy of a model with no weights in it, on which a loader can run without touching the model that serves."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)
_DEPTH = 2  # how far from a module its helper objects, such as a quantisation method, are copied too


def tensors_of(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers and tensors that are plain attributes, under every name that they have."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, value in chain(module._parameters.items(), module._buffers.items(), list(vars(module).items())):
            if isinstance(value, torch.Tensor):
                yield f"{path}.{name}" if path else name, value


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
        is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and not hasattr(kind, "__slots__")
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
