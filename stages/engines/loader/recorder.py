"""Follows a loader's tensor operations, and notes what reaches each tensor of the model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from refit.pipeline.geometry.tiles import Dims
from refit.stages.engines.loader.copies import Box, Copy, Kind, NotBoxesError, cut

aten = torch.ops.aten
_ZEROS = {aten.zeros_like, aten.new_zeros, aten.zeros}
_SHAPE_ONLY = _ZEROS | {aten.empty_like, aten.ones_like, aten.full_like, aten.new_empty, aten.new_ones, aten.new_full}


class Computed(NamedTuple):
    """Values that come from these boxes of checkpoint tensors and these owners, by more than a copy."""

    reason: str
    reads: frozenset[tuple[str, Box]] = frozenset()
    owners: frozenset[str] = frozenset()


@dataclass
class Trace:
    copies: list[Copy] = field(default_factory=list)
    computed: list[tuple[str, Computed]] = field(default_factory=list)  # each with the owner that takes the result
    fills: dict[str, float | None] = field(default_factory=dict)  # owner -> the constant in its padding, if known
    filled_with: set[tuple[str, str]] = field(default_factory=set)  # a name, and an owner whose padding its load fills
    layouts: dict[str, torch.Tensor] = field(default_factory=dict)  # each owner as the loader sees it, with no memory
    failure: str | None = None  # why nothing is known, if so
    culprit: str | None = None  # the name that was being loaded then


class _Source(NamedTuple):
    name: str
    whole: torch.Tensor


class _Joined(NamedTuple):
    """A new tensor that only gathers others along `dim`: the result of cat, clone or a harmless cast."""

    whole: torch.Tensor
    dim: int
    parts: Sequence[torch.Tensor]


class _Constant(NamedTuple):
    value: float | None


class _Owner(NamedTuple):
    name: str
    is_table: bool  # real memory, which the loader may read freely


_Origin = _Source | _Joined | _Constant | _Owner | Computed


class Recorder(TorchDispatchMode):
    """Knows where the contents of each storage come from. It never lets an operation write to the model's memory."""

    def __init__(self, twin: Iterable[tuple[str, torch.Tensor]], live: Iterable[tuple[str, torch.Tensor]]) -> None:
        super().__init__()
        self.current: str | None = None
        self._trace = Trace()
        self._origins: dict[StorageWeakRef, _Origin] = {}
        self._inspected: list[Computed] = []  # what the loader has turned into Python numbers, for the current name
        self._unplaced: set[str] = set()  # names that it has inspected, and that have not reached an owner
        for name, tensor in twin:
            if self._origin(tensor) is None:
                self._note(tensor, _Owner(name, not tensor.is_meta))
                self._trace.layouts[name] = _meta(tensor)
        for name, tensor in live:  # a loader can still reach these through objects that the twin shares
            if self._origin(tensor) is None:
                self._note(tensor, _Owner(name, False))

    def stand_in(self, name: str, kind: Kind) -> torch.Tensor:
        tensor = torch.empty(kind.shape, dtype=kind.dtype, device="meta")
        return self._note(tensor, _Source(name, tensor)).detach()

    def begin(self, name: str | None) -> None:
        self.current, self._inspected = name, []

    def kept(self, owner: str, tensor: torch.Tensor) -> None:
        """Note a tensor that the model holds after loading. The loader may have assigned it rather than copied."""
        if isinstance(self._origin(tensor), _Source | _Joined | Computed):
            self._trace.computed.append((owner, self._combined("keeps", [tensor])))

    def finished(self) -> Trace:
        found = self._trace
        placed = {copy.name for copy in found.copies} | {name for _, c in found.computed for name, _ in c.reads}
        if lost := self._unplaced - placed:
            return Trace(failure=f"what its loader does with {min(lost)!r} depends on the values")
        found.copies = list(dict.fromkeys(found.copies))
        return found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        if func is aten.copy_.default and args[0].is_meta and isinstance(owner := self._origin(args[0]), _Owner):
            self._copy_into(owner.name, args[0], args[1])
            return args[0]
        if func.overloadpacket in _SHAPE_ONLY:
            made = func(*args, **kwargs)
            return self._note(made, _Constant(0)) if func.overloadpacket in _ZEROS and made.is_meta else made
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        changed = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        written = [leaf for leaf in tree_leaves(changed) if isinstance(leaf, torch.Tensor)]
        if all(map(self._is_real, inputs)) and not any(isinstance(self._origin(t), _Owner) for t in written):
            return func(*args, **kwargs)
        if func in (aten._local_scalar_dense.default, aten.equal.default):
            self._inspected.append(inspected := self._combined("inspects", inputs))
            self._unplaced.update(name for name, _ in inspected.reads)
            return func is aten.equal.default or (False if args[0].dtype == torch.bool else 1)
        if func in (aten.fill_.Scalar, aten.zero_.default) and self._fill(args[0], args[1] if args[1:] else 0):
            return args[0]
        if func in (aten.clone.default, aten._to_copy.default, aten.cat.default):
            return self._join(func, args, kwargs)
        overwrites = func.overloadpacket in (aten.copy_, aten.fill_) and isinstance(self._origin(args[0]), _Owner)
        computed = self._combined(f"applies {func} to", inputs[1:] if overwrites else inputs)
        for tensor in written:
            if isinstance(owner := self._origin(tensor), _Owner):
                self._trace.computed.append((owner.name, computed))
            else:
                self._note(tensor, computed)
        if written and func._schema.returns:
            return written[0] if len(func._schema.returns) == 1 else tuple(written)
        if written:
            return None
        args, kwargs = tree_map_only(torch.Tensor, _meta, (args, kwargs))
        return tree_map_only(torch.Tensor, lambda made: self._note(_meta(made), computed), func(*args, **kwargs))

    def _origin(self, tensor: torch.Tensor) -> _Origin | None:
        return self._origins.get(StorageWeakRef(tensor.untyped_storage())) if tensor.layout == torch.strided else None

    def _note(self, tensor: torch.Tensor, origin: _Origin) -> torch.Tensor:
        if tensor.layout == torch.strided:
            self._origins[StorageWeakRef(tensor.untyped_storage())] = origin
        return tensor

    def _is_real(self, tensor: torch.Tensor) -> bool:
        origin = self._origin(tensor)
        return not tensor.is_meta and (origin is None or (isinstance(origin, _Owner) and origin.is_table))

    def _combined(self, verb: str, tensors: Iterable[torch.Tensor]) -> Computed:
        """All that the values of `tensors` depend on."""
        parts = [*self._inspected]
        for tensor in tensors:
            match origin := self._origin(tensor):
                case _Source(name, whole):
                    read = frozenset([(name, _box_in(whole, tensor))])
                    parts.append(Computed(f"its loader {verb} {name!r}", reads=read))
                case _Joined(_, _, joined):
                    parts.append(self._combined(verb, joined))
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
        if isinstance(owner := self._origin(tensor), _Owner):
            self._pad(owner.name, tensor.numel(), value)
        elif tensor.nbytes == tensor.untyped_storage().nbytes():  # gpt-oss zeroes a bias on all ranks but the first
            self._note(tensor, _Constant(value))
        else:
            return False
        return True

    def _pad(self, owner: str, elements: int, value: float | None) -> None:
        if elements:
            self._trace.fills[owner] = value if self._trace.fills.get(owner, value) == value else None
            if self.current is not None:
                self._trace.filled_with.add((self.current, owner))

    def _join(self, func: Any, args: Any, kwargs: Any) -> torch.Tensor:
        parts = [part for part in args[0] if part.numel()] if func is aten.cat.default else [args[0]]
        like = func(tree_map_only(torch.Tensor, _meta, args[0]), *args[1:]) if func is aten.cat.default else args[0]
        made = torch.empty(like.shape, dtype=kwargs.get("dtype") or like.dtype, device="meta")
        if any(made.dtype not in (part.dtype, torch.float32) for part in parts):
            return self._note(made, self._combined(f"casts to {made.dtype}", parts))
        dim = args[1] % made.ndim if args[1:] else 0
        self._note(made, _Joined(torch.atleast_1d(made.detach()), dim, list(map(torch.atleast_1d, parts))))
        return made

    def _copy_into(self, owner: str, target: torch.Tensor, source: torch.Tensor) -> None:
        if not target.numel():
            return
        source = source.expand(target.shape)
        count = len(self._trace.copies)
        try:
            if target.dtype != self._trace.layouts[owner].dtype:
                raise NotBoxesError
            self._copy(source, owner, int(target.storage_offset()), target.stride())
        except NotBoxesError:
            del self._trace.copies[count:]
            self._trace.computed.append((owner, self._combined("rearranges", [source])))

    def _copy(self, source: torch.Tensor, owner: str, start: int, strides: Dims) -> None:
        origin = self._origin(source)
        if not isinstance(origin, _Source | _Joined):
            computed = self._combined("copies", [source])
            if computed.reads or computed.owners:
                self._trace.computed.append((owner, computed))
            else:
                self._pad(owner, source.numel(), origin.value if isinstance(origin, _Constant) else None)
            return
        if source.dtype != origin.whole.dtype:
            raise NotBoxesError
        axes = list(zip(source.shape, source.stride(), strides, strict=True))
        for box, first, stride in cut(tuple(origin.whole.shape), int(source.storage_offset()), start, axes):
            if isinstance(origin, _Source):
                self._trace.copies.append(Copy(origin.name, box, owner, first, stride))
                continue
            dim, (offset, size) = origin.dim, map(list, box)
            for part, end in zip(origin.parts, accumulate(part.shape[dim] for part in origin.parts), strict=True):
                begin = end - part.shape[dim]
                low, high = max(begin, box.offset[dim]), min(end, box.offset[dim] + box.size[dim])
                if low < high:
                    offset[dim], size[dim] = low - begin, high - low
                    within = Box(tuple(offset), tuple(size)).of(part)
                    self._copy(within, owner, first + (low - box.offset[dim]) * stride[dim], stride)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _box_in(whole: torch.Tensor, view: torch.Tensor) -> Box:
    """The one box that `view` is of `whole`, or failing that all of it."""
    shape, axes = tuple(whole.shape), [(n, step, 0) for n, step in zip(view.shape, view.stride(), strict=True)]
    try:
        boxes = list(cut(shape, int(view.storage_offset()), 0, axes)) if view.dtype == whole.dtype else []
    except (NotBoxesError, ZeroDivisionError):
        boxes = []
    return boxes[0][0] if len(boxes) == 1 else Box.around(shape)
