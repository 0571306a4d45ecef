"""Ask an engine's own loader where each checkpoint tensor lands, by running it on stand-ins and writing nothing."""

import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, compress, pairwise, product
from math import prod
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from refit.pipeline.geometry.tensors import Dims
from refit.stages.backends.weights.copies import Box, Copy, Joined, Kind, NotBoxesError, Source, Tracer, aten, cut
from refit.stages.engines.loader.host import Host

MOST_BOXES = 4096  # that one copy may be cut into; past this a mirror is the cheaper way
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


_ZEROS = {aten.zeros_like, aten.new_zeros, aten.zeros}
_SHAPE_ONLY = _ZEROS | {aten.empty_like, aten.ones_like, aten.full_like, aten.new_empty, aten.new_ones, aten.new_full}


class Computed(NamedTuple):
    """Values that come from these boxes of checkpoint tensors and these owners, by more than a copy."""

    reason: str
    reads: frozenset[tuple[str, Box]] = frozenset()
    owners: frozenset[str] = frozenset()


@dataclass
class Trace:
    kinds: dict[str, Kind]  # all that the loader was given
    copies: list[Copy] = field(default_factory=list)
    computed: list[tuple[str, Computed]] = field(default_factory=list)  # each with the owner that takes the result
    fills: dict[str, float | None] = field(default_factory=dict)  # owner -> the constant in its padding, if known
    filled_with: set[tuple[str, str]] = field(default_factory=set)  # a name, and an owner whose padding its load fills
    owners: dict[str, torch.Tensor] = field(default_factory=dict)  # each as the loader sees it, with no memory
    failure: str | None = None  # why nothing is known, if so
    culprit: str | None = None  # the name that was being loaded then

    @cached_property
    def copies_of(self) -> dict[str, list[Copy]]:
        return self._copies_by(lambda copy: copy.name)

    @cached_property
    def copies_into(self) -> dict[str, list[Copy]]:
        return self._copies_by(lambda copy: copy.owner)

    def _copies_by(self, key: Callable[[Copy], str]) -> dict[str, list[Copy]]:
        groups: dict[str, list[Copy]] = {}
        for copy in self.copies:
            groups.setdefault(key(copy), []).append(copy)
        return groups

    def only(self, names: Collection[str], foreign: Collection[str] = ()) -> Self:
        """The part that concerns `names`, less what reaches the owners in `foreign`."""
        return replace(
            self,
            copies=[copy for copy in self.copies if copy.name in names and copy.owner not in foreign],
            computed=[(o, c) for o, c in self.computed if o not in foreign and all(n in names for n, _ in c.reads)],
            fills={owner: value for owner, value in self.fills.items() if owner not in foreign},
            filled_with={(name, owner) for name, owner in self.filled_with if name in names and owner not in foreign},
        )


class _Constant(NamedTuple):
    value: float | None


class _Owner(NamedTuple):
    name: str
    is_table: bool  # real memory, which the loader may read freely


class Recorder(Tracer):
    """Follows a loader through any operation, but never lets one write to the model's memory."""

    most_boxes = MOST_BOXES

    def __init__(self, kinds: Mapping[str, Kind], twin: nn.Module, model: nn.Module) -> None:
        super().__init__()
        self.current: str | None = None
        self._trace = Trace(dict(kinds))
        self._inspected: list[Computed] = []  # what the loader has turned into Python numbers, for the current name
        self._unplaced: set[str] = set()  # names that it has inspected, and that have not reached an owner
        for name, tensor in tensors_of(twin):
            if self.origin(tensor) is None:
                self._note(tensor, _Owner(name, not tensor.is_meta))
                self._trace.owners[name] = _meta(tensor)
        for name, tensor in tensors_of(model):  # a loader can still reach these through objects that the twin shares
            if self.origin(tensor) is None:
                self._note(tensor, _Owner(name, False))
        self._stand_ins = {name: self.stand_in(name, kind) for name, kind in kinds.items()}

    def stand_ins(self) -> Iterator[tuple[str, torch.Tensor]]:
        """For the loader to read. `current` is the one that it has taken last."""
        for name, tensor in self._stand_ins.items():
            self.current, self._inspected = name, []
            yield name, tensor
        self.current, self._inspected = None, []

    def finished(self, twin: nn.Module) -> Trace:
        found = self._trace
        for path, module in twin.named_modules():  # the loader may have assigned a tensor, rather than copied it
            held = {**vars(module), **module._parameters, **module._buffers}
            for name in held.keys() - {"_parameters", "_buffers", "_modules"}:
                for leaf in tree_leaves(held[name]) if isinstance(held[name], dict | list | tuple) else [held[name]]:
                    if isinstance(leaf, torch.Tensor) and isinstance(self.origin(leaf), Source | Joined | Computed):
                        found.computed.append((f"{path}.{name}" if path else name, self._combined("keeps", [leaf])))
        placed = {copy.name for copy in found.copies} | {name for _, c in found.computed for name, _ in c.reads}
        if lost := self._unplaced - placed:
            return Trace(found.kinds, failure=f"what its loader does with {min(lost)!r} depends on the values")
        found.copies = list(dict.fromkeys(found.copies))
        return found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        if func is aten.copy_.default and args[0].is_meta and isinstance(owner := self.origin(args[0]), _Owner):
            self._copy_into(owner.name, args[0], args[1])
            return args[0]
        if func.overloadpacket in _SHAPE_ONLY:
            made = func(*args, **kwargs)
            return self._note(made, _Constant(0)) if func.overloadpacket in _ZEROS and made.is_meta else made
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        changed = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        written = [leaf for leaf in tree_leaves(changed) if isinstance(leaf, torch.Tensor)]
        if all(map(self._is_real, inputs)) and not any(isinstance(self.origin(t), _Owner) for t in written):
            return func(*args, **kwargs)
        if func in (aten._local_scalar_dense.default, aten.equal.default):
            self._inspected.append(inspected := self._combined("inspects", inputs))
            self._unplaced.update(name for name, _ in inspected.reads)
            return func is aten.equal.default or (False if args[0].dtype == torch.bool else 1)
        if func in (aten.fill_.Scalar, aten.zero_.default) and self._fill(args[0], args[1] if args[1:] else 0):
            return args[0]
        if func in (aten.clone.default, aten._to_copy.default):
            return self._unless_cast(self._copy_of(args[0], kwargs.get("dtype") or args[0].dtype))
        if func is aten.cat.default:
            return self._unless_cast(self._cat(*args))
        overwrites = func.overloadpacket in (aten.copy_, aten.fill_) and isinstance(self.origin(args[0]), _Owner)
        computed = self._combined(f"applies {func} to", inputs[1:] if overwrites else inputs)
        for tensor in written:
            if isinstance(owner := self.origin(tensor), _Owner):
                self._trace.computed.append((owner.name, computed))
            else:
                self._note(tensor, computed)
        if written and func._schema.returns:
            return written[0] if len(func._schema.returns) == 1 else tuple(written)
        if written:
            return None
        args, kwargs = tree_map_only(torch.Tensor, _meta, (args, kwargs))
        return tree_map_only(torch.Tensor, lambda made: self._note(_meta(made), computed), func(*args, **kwargs))

    def _is_real(self, tensor: torch.Tensor) -> bool:
        origin = self.origin(tensor)
        return not tensor.is_meta and (origin is None or (isinstance(origin, _Owner) and origin.is_table))

    def _combined(self, verb: str, tensors: Iterable[torch.Tensor]) -> Computed:
        """All that the values of `tensors` depend on."""
        parts = [*self._inspected]
        for tensor in tensors:
            match origin := self.origin(tensor):
                case Source(name, kind):
                    read = frozenset([(name, _box_in(kind, tensor))])
                    parts.append(Computed(f"its loader {verb} {name!r}", reads=read))
                case Joined(_, joined):
                    parts.append(self._combined(verb, (part for _, part in joined if part.numel())))
                case _Owner(name, False):
                    parts.append(Computed(f"its loader {verb} {name!r}", owners=frozenset([name])))
                case Computed():
                    parts.append(origin)
        reason = next((part.reason for part in parts if part.reads or part.owners), f"its loader {verb} a constant")
        reads, owners = (frozenset().union(*(part[at] for part in parts)) for at in (1, 2))  # type: ignore[arg-type]
        return Computed(reason, reads, owners)  # type: ignore[arg-type]

    def _fill(self, tensor: torch.Tensor, value: float) -> bool:
        """Note that `tensor` is set to one value. False if that leaves more than a constant."""
        if self._inspected:
            return False
        if isinstance(owner := self.origin(tensor), _Owner):
            self._note_padding(owner.name, tensor.numel(), value)
        elif tensor.nbytes == tensor.untyped_storage().nbytes():  # gpt-oss zeroes a bias on all ranks but the first
            self._note(tensor, _Constant(value))
        else:
            return False
        return True

    def _note_padding(self, owner: str, elements: int, value: float | None) -> None:
        if elements:
            self._trace.fills[owner] = value if self._trace.fills.get(owner, value) == value else None
            if self.current is not None:
                self._trace.filled_with.add((self.current, owner))

    def _unless_cast(self, joined: torch.Tensor) -> torch.Tensor:
        """A cast to float32 loses nothing. Any other makes the values of a joined tensor computed ones."""
        if any(joined.dtype not in (part.dtype, torch.float32) for _, part in self.origin(joined).parts):
            self._note(joined, self._combined(f"casts to {joined.dtype}", [joined]))
        return joined

    def _copy_into(self, owner: str, target: torch.Tensor, source: torch.Tensor) -> None:
        if not target.numel():
            return
        source = source.expand(target.shape)
        with suppress(NotBoxesError):
            if target.dtype == self._trace.owners[owner].dtype:
                self._trace.copies += list(self.copies(source, owner, int(target.storage_offset()), target.stride()))
                return
        self._trace.computed.append((owner, self._combined("rearranges", [source])))

    def copies(self, source: torch.Tensor, owner: str, start: int, strides: Dims) -> Iterator[Copy]:
        """The parts that are no copies of the checkpoint are noted as computed values, or as padding."""
        if isinstance(origin := self.origin(source), Source | Joined):
            yield from super().copies(source, owner, start, strides)
        elif (computed := self._combined("copies", [source])).reads or computed.owners:
            self._trace.computed.append((owner, computed))
        else:
            self._note_padding(owner, source.numel(), origin.value if isinstance(origin, _Constant) else None)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _box_in(kind: Kind, view: torch.Tensor) -> Box:
    """The one box that `view` is of a tensor of this kind, or failing that all of it."""
    with suppress(NotBoxesError):
        boxes = _boxes_of(kind.shape, int(view.storage_offset()), view.shape, view.stride())
        if view.dtype == kind.dtype and len(boxes) == 1:
            return boxes[0]
    return Box.around(kind.shape)


def _boxes_of(shape: Dims, first: int, size: Dims, stride: Dims) -> list[Box]:
    """The boxes of a row-major tensor that a view of it covers."""
    return [box for box, _, _ in cut(shape, first, 0, zip(size, stride, stride, strict=True), MOST_BOXES)]


def padding(shape: Dims, copies: Sequence[Copy]) -> list[Box]:
    """The boxes of a row-major owner that none of `copies` writes; none, if they are too many to list."""
    places = {(copy.start, copy.box.size, copy.stride) for copy in copies}
    if sum(prod(size) for _, size, _ in places) >= prod(shape):
        return []
    try:
        written = [box for place in places for box in _boxes_of(shape, *place)]
    except NotBoxesError:
        return []
    # The sides of the written boxes divide the owner into cells, each of which is written wholly or not at all.
    spans = [[(at, at + size) for at, size in zip(*box, strict=True)] for box in written]
    edges = [sorted({0, size}.union(*(box[dim] for box in spans))) for dim, size in enumerate(shape)]
    is_free = np.ones([len(each) - 1 for each in edges], bool)
    for box in spans:
        is_free[tuple(slice(*map(each.index, span)) for each, span in zip(edges, box, strict=True))] = False
    cells = product(*map(pairwise, edges)) if is_free.sum() <= MOST_BOXES else ()
    return [Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) for cell in compress(cells, is_free.flat)]


def widens(source: torch.dtype, target: torch.dtype) -> bool:
    """A bfloat16 is the high half of the float32 with the same value, so this cast moves bits and computes nothing."""
    return (source, target) == (torch.bfloat16, torch.float32)


def trace(host: Host, kinds: Mapping[str, Kind], twin: nn.Module | None = None) -> Trace:
    """What `load_weights` would do with tensors of these kinds. It is safe while the model serves."""
    twin = twin_of(host.model, host.unprocessed) if twin is None else twin
    recorder = Recorder(kinds, twin, host.model)
    try:
        with torch.no_grad(), NoAddresses(), recorder:
            twin.load_weights(recorder.stand_ins())  # type: ignore[operator]
    except Exception as error:
        at = f" at {recorder.current!r}" if recorder.current else ""
        why = f"{error!s:.300}" or traceback.extract_tb(error.__traceback__)[-1].line  # a bare assert has no text
        failure = f"its loader raised {type(error).__name__}{at}: {why}"
        return Trace(dict(kinds), failure=failure, culprit=recorder.current)
    return recorder.finished(twin)


class NoAddresses(TorchFunctionMode):
    """A Triton kernel takes its tensors by address, past the recorder, and would follow a stand-in's null pointer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and args[0].is_meta:
            raise NotImplementedError("it uses a tensor's address")
        return func(*args, **(kwargs or {}))
