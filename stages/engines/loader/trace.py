"""Ask an engine's own loader where each checkpoint tensor lands, by running it on stand-ins and writing nothing."""

import re
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress, pairwise, product
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Dims, Scatter, Schema, Shard, listed
from refit.stages.backends.weights.copies import Box, Copy, Joined, Kind, NotBoxesError, Source, Tracer, aten, cut
from refit.stages.backends.weights.modules import tower_of
from refit.stages.engines.loader.host import Host, twin_of

MOST_BOXES = 4096  # that one copy may be cut into; past this a mirror is the cheaper way
_ZEROS = {aten.zeros_like, aten.new_zeros, aten.zeros}
_SHAPE_ONLY = _ZEROS | {aten.empty_like, aten.ones_like, aten.full_like, aten.new_empty, aten.new_ones, aten.new_full}
_CALIBRATED = re.compile(r"\.(q|k|v|kv|prob|input|input_global|output)_(scale|zero_point)$")
_SCALE = re.compile(r"(.+?)(\.weight_scale|\.weight_scale_inv|_scale_inv|\.scales|_scales)")


def tensors_of(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers and tensors that are plain attributes, under every name that they have."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, value in chain(module._parameters.items(), module._buffers.items(), list(vars(module).items())):
            if isinstance(value, torch.Tensor):
                yield f"{path}.{name}" if path else name, value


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


# Where the loader would put the tensors of one version, and whether they fit the engine's checkpoint at all.


@dataclass
class VersionTrace(Trace):
    """The trace of a version's tensors, and of those in the engine's checkpoint that it leaves out.

    Shapes and boxes are the loader's. They differ from the version's only for the tensors in `transposed`.
    """

    published: set[str] = field(default_factory=set)  # the names that the version has
    transposed: set[str] = field(default_factory=set)
    tied: dict[str, str] = field(default_factory=dict)  # a name that the loader skips -> the one with its memory
    lacking: list[str] = field(default_factory=list)  # the model's tensors that a complete version would have too

    @cached_property
    def boxes(self) -> dict[str, list[Box]]:
        """The parts of each tensor that this rank's loader reads."""
        if self.failure:
            return {name: [Box.around(kind.shape)] for name, kind in self.kinds.items()}
        found = {name: {copy.box for copy in copies} for name, copies in self.copies_of.items()}
        for name, box in {read for _, computed in self.computed for read in computed.reads}:
            found[name] = {box} if found.get(name, {box}) == {box} else {Box.around(self.kinds[name].shape)}
        return {name: sorted(boxes) for name, boxes in found.items()}

    def shard(self, name: str, box: Box, memory: torch.Tensor, scatter: Scatter | None = None) -> Shard:
        """Says that `memory` holds this box of the loader's, in the version's terms."""
        if name not in self.transposed:
            return Shard(name, memory, self.kinds[name].shape, box.offset, scatter=scatter)
        scatter = scatter and Scatter(scatter.cols, scatter.rows)
        return Shard(name, memory.mT, _swapped(self.kinds[name].shape), _swapped(box.offset), scatter=scatter)

    def completed(self, shards: list[Shard]) -> list[Shard]:
        """Adds the shards of tied names, and an empty one for each tensor that the version lacks."""
        more = [shard._replace(name=head) for head, name in self.tied.items() for shard in shards if shard.name == name]
        for name in self.lacking:
            dtype, shape = self.kinds[name]
            more.append(Shard(name, torch.zeros((0,) * len(shape), dtype=dtype), shape, (0,) * len(shape)))
        return shards + more


def trace_version(host: Host, schema: Schema, saved: Trace, live: Mapping[str, torch.Tensor]) -> VersionTrace:
    """`saved` is the trace of the engine's checkpoint. Only names that it lacks are traced anew."""
    version = {name: Kind.of(name, schema) for name in schema.index}
    _check_quantisation(host, version, saved.kinds)
    transposed = _transposed(version, saved.kinds)
    version |= {name: version[name]._replace(shape=saved.kinds[name].shape) for name in transposed}
    _check_shapes(version, saved.kinds)
    new = {name: kind for name, kind in version.items() if not _loads_alike(kind, saved.kinds.get(name))}
    extra = saved if saved.failure else _trace_new(host, new, saved.kinds)
    if extra.failure and not saved.kinds:
        raise WeightsError(
            f"The engine's checkpoint is not on its machine, and {extra.failure}, so nothing says which tensors "
            "it takes. Nothing was written. Start it from a local checkpoint."
        )
    if extra.failure:
        version = {name: kind for name, kind in version.items() if name in saved.kinds}
        found = VersionTrace(saved.kinds | version, failure=extra.failure)
    else:
        extra = extra.only(new)
        stale = _superseded(saved, extra, version)
        kept = saved.only(saved.kinds.keys() - new.keys() - stale)
        found = VersionTrace(
            {name: kind for name, kind in saved.kinds.items() if name not in stale} | version,
            kept.copies + extra.copies,
            list(dict.fromkeys(kept.computed + extra.computed)),
            kept.fills | extra.fills,
            kept.filled_with | extra.filled_with,
            kept.owners | extra.owners,
        )
    found.published, found.transposed = set(version), transposed
    found.tied, found.lacking = _tied(found, live), _lacking(found, live)
    return found


def _loads_alike(kind: Kind, saved: Kind | None) -> bool:
    return saved is not None and (kind.dtype == saved.dtype or widens(kind.dtype, saved.dtype))


def _trace_new(host: Host, new: Mapping[str, Kind], saved: Mapping[str, Kind]) -> Trace:
    if not new:
        return Trace({})
    found = trace(host, new)
    mixed = any(len(computed.reads) > 1 for _, computed in found.computed)
    if saved and (found.failure or mixed):  # some loaders insist on a whole checkpoint
        found = trace(host, {**saved, **new})
    if found.culprit in new:
        raise WeightsError(
            f"The engine cannot load the published tensors: {found.failure}. Nothing was written. Check that trainer "
            "and engine load the same model, or leave that tensor out (capture.exclude=)."
        )
    return found


def _swapped(dims: Dims) -> Dims:
    return *dims[:-2], dims[-1], dims[-2]


def _transposed(version: Mapping[str, Kind], saved: Mapping[str, Kind]) -> set[str]:
    """Packed experts whose matrices are published transposed from the checkpoint's, as transformers keeps Qwen3-VL's.

    A square one cannot show it, so it goes with the others of its module.
    """
    packed = [n for n, kind in version.items() if len(kind.shape) == 3 and n in saved and ".experts." in f".{n}"]
    fitting = [name for name in packed if _swapped(version[name].shape) == saved[name].shape]
    modules = {name.rpartition(".")[0] for name in fitting if version[name].shape != saved[name].shape}
    return {name for name in fitting if name.rpartition(".")[0] in modules}


def _check_quantisation(host: Host, version: Mapping[str, Kind], saved: Mapping[str, Kind]) -> None:
    """A version must hold a quantised matrix as the engine's checkpoint does. Its scales show its format."""
    for name, kind in saved.items():
        if not (scale := _SCALE.fullmatch(name)):
            continue
        weight = scale[1] if scale[1] in version else f"{scale[1]}.weight"  # packed experts have no `.weight`
        is_dense = [weight in kinds and kinds[weight].dtype.itemsize > 1 for kinds in (version, saved)]
        if is_dense == [True, False] or prod(version.get(name, kind).shape) != prod(kind.shape):
            advice = f"Publish with capture=quantized capture.like={host.checkpoint}"
            if scale[2].endswith("scale_inv"):
                advice = "Publish with capture=fp8"
            elif scale[2].endswith(".scales"):  # GPTQ's or AWQ's layout
                advice = "No capture makes its format. Start it from a pulled version of capture=quantized"
            raise WeightsError(
                f"The engine's {scale[1]!r} is quantised, and the version does not hold it in that format. "
                f"Nothing was written. {advice}."
            )


def _check_shapes(version: Mapping[str, Kind], saved: Mapping[str, Kind]) -> None:
    """A loader takes its rank's slice of whatever it is given, so the engine's checkpoint must say what fits."""
    unfit = [
        f"{name!r} is {kind.shape}, not {saved[name].shape}"
        for name, kind in version.items()
        if name in saved and kind.shape != saved[name].shape
    ]
    if unfit:
        raise WeightsError(
            f"The published tensors do not fit the engine's checkpoint: {listed(unfit)}. Nothing was written. "
            "Check that both load the same model."
        )


def _superseded(saved: Trace, extra: Trace, version: Collection[str]) -> set[str]:
    """The checkpoint's tensors that are published under other names. Given both, vLLM's reload keeps the first."""
    renamed = {copy.owner for copy in extra.copies if copy.name not in saved.kinds}
    old = [copy for copy in saved.copies if copy.owner in renamed and copy.name not in version]
    if short := _filled(old) - _filled(extra.copies):
        raise WeightsError(
            f"The version fills only a part of the engine's {listed(map(repr, short))}, under other names than its "
            "checkpoint's. Nothing was written. Publish under the checkpoint's names, as publish(model) does."
        )
    return {copy.name for copy in old}


def _filled(copies: Iterable[Copy]) -> Counter[str]:
    """How many elements of each owner are written."""
    counts = Counter[str]()
    for owner, _, size in {(copy.owner, copy.start, copy.box.size) for copy in copies}:
        counts[owner] += prod(size)
    return counts


def _tied(found: VersionTrace, live: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Loaders skip a tied head. Map it onto its partner, so that a head which differs is refused and not dropped."""
    return {
        head: copy.name
        for head in (found.published & live.keys()) - found.boxes.keys()
        for owner, copies in found.copies_into.items()
        if live.get(owner) is live[head]
        for copy in copies
        if copy.name in found.published and found.kinds[copy.name] == found.kinds[head]
    }


def _lacking(found: VersionTrace, live: Mapping[str, torch.Tensor]) -> list[str]:
    """What the loader takes and the version leaves out, less what a trainer may never hold.

    That is a tower of which nothing is published, a scale that was calibrated for inference, and a tied head.
    """
    towers = set(map(tower_of, found.published))
    filled = {id(live[name]) for name in found.published & live.keys()}
    return [
        name
        for name in sorted(found.boxes.keys() - found.published)
        if tower_of(name) in (None, *towers) and not _CALIBRATED.search(name) and id(live.get(name)) not in filled
    ]
