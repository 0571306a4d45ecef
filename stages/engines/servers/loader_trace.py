"""Ask an engine's own loader where each checkpoint tensor lands, by running it on stand-ins and writing nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.dtypes import DTYPES
from refit.pipeline.geometry.schema import Schema
from refit.pipeline.geometry.shard import Shard

aten = torch.ops.aten
MOST_BOXES = 4096  # that one copy may be cut into; past this a mirror is the cheaper way


class NotPlainError(WeightsError):
    """The engine does more to a tensor than copy boxes of it."""


class Copy(NamedTuple):
    """A box of the checkpoint tensor `name`, and where it lies from the first element of the model's `owner`."""

    name: str
    offset: tuple[int, ...]
    size: tuple[int, ...]
    owner: str
    start: int
    stride: tuple[int, ...]


def owners(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, under every name that they have."""
    return dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))


def trace(model: nn.Module, schema: Schema) -> list[Copy]:
    """The copies that `model.load_weights` would make. It is safe while the model serves."""
    live = owners(model)
    recorder = _Recorder(live)
    stand_ins = [(name, recorder.stand_in(schema, position)) for name, position in schema.index.items()]
    twin = _twin(model, {})
    try:
        with torch.no_grad(), recorder:
            twin.load_weights(iter(stand_ins))  # type: ignore[operator]
    except Exception as error:
        recorder.refusal = recorder.refusal or f"its loader raised {type(error).__name__}: {error}"
    recorder.refuse_kept(twin)
    if recorder.refusal:  # also if the loader swallowed it
        raise NotPlainError(recorder.refusal)
    copies = list(dict.fromkeys(recorder.copies))
    return copies + list(_tied(copies, live, schema))


def views(copies: Sequence[Copy], live: Mapping[str, torch.Tensor], schema: Schema) -> list[Shard]:
    """`copies` as views of the live tensors."""
    shards = []
    for copy in copies:
        owner = live[copy.owner]
        view = torch.empty(0, dtype=owner.dtype, device=owner.device)  # plain, whatever the owner's class and mode
        view.set_(owner.untyped_storage(), owner.storage_offset() + copy.start, copy.size, copy.stride)
        shards.append(Shard(copy.name, view, schema.shapes[schema.index[copy.name]], copy.offset))
    return shards


def _tied(copies: Sequence[Copy], live: Mapping[str, torch.Tensor], schema: Schema) -> Iterator[Copy]:
    """Loaders skip a tied head. Map it onto its partner, so that a head which differs is refused and not dropped."""
    loaded = {copy.name for copy in copies}
    for name, shape in zip(schema.names, schema.shapes, strict=True):
        if name in live and name not in loaded:
            for copy in copies:
                if live[copy.owner] is live[name] and schema.shapes[schema.index[copy.name]] == shape:
                    yield copy._replace(name=name)


def _twin(module: nn.Module, seen: dict[int, nn.Module]) -> nn.Module:
    """The same tensors in a new tree of modules, so that what a loader assigns does not reach the serving model."""
    if id(module) not in seen:
        twin = seen[id(module)] = object.__new__(type(module))
        vars(twin).update(vars(module), _parameters=dict(module._parameters), _buffers=dict(module._buffers))
        vars(twin)["_modules"] = {key: c if c is None else _twin(c, seen) for key, c in module._modules.items()}
    return seen[id(module)]


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Recorder(TorchDispatchMode):
    """Lets views through, records copies from stand-ins to live memory, and refuses any other use of either."""

    def __init__(self, live: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.copies: list[Copy] = []
        self.refusal: str | None = None
        self._sources: dict[int, tuple[str, torch.Tensor]] = {}
        self._zeros: dict[int, torch.Tensor] = {}
        self._owners: dict[int, list[tuple[str, torch.Tensor]]] = {}
        for name, tensor in live.items():
            self._owners.setdefault(_storage(tensor), []).append((name, tensor))

    def stand_in(self, schema: Schema, position: int) -> torch.Tensor:
        tensor = torch.empty(schema.shapes[position], dtype=DTYPES[schema.dtypes[position]], device="meta")
        self._sources[_storage(tensor)] = (schema.names[position], tensor)
        return tensor.detach()

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        used = [_storage(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        names = [self._sources[key][0] for key in used if key in self._sources]
        names += [self._owners[key][0][0] for key in used if key in self._owners]
        names += ["padding" for key in used if key in self._zeros]
        if not names or getattr(func, "is_view", False):
            return func(*args, **kwargs)
        if func is aten.copy_.default and used[0] in self._owners and used[1] in self._sources:
            self._record(args[0], args[1])
            return args[0]
        moves = func in (aten._to_copy.default, aten.clone.default) and used[0] in self._sources
        if moves and kwargs.get("dtype") in (None, args[0].dtype):
            return args[0].detach()
        if func is aten.zeros_like.default:
            zeros = torch.empty_like(args[0], device="meta")
            self._zeros[_storage(zeros)] = zeros
            return zeros
        fills = func in (aten.fill_.Scalar, aten.zero_.default) or (
            func is aten.copy_.default and used[1] in self._zeros
        )
        if fills and used[0] in self._owners:
            return args[0]  # padding, which the first load has filled
        raise self._refuse(f"its loader applies {func} to {names[0]!r}")

    def refuse_kept(self, twin: nn.Module) -> None:
        """A loader that holds on to a tensor, and copies nothing, would otherwise seem to skip it."""
        for leaf in tree_leaves([vars(module) for module in twin.modules()]):
            if isinstance(leaf, torch.Tensor) and leaf.is_meta and _storage(leaf) in self._sources:
                self._refuse(f"its loader keeps {self._sources[_storage(leaf)][0]!r} itself")

    def _refuse(self, reason: str) -> NotPlainError:
        self.refusal = self.refusal or reason
        return NotPlainError(reason)

    def _record(self, target: torch.Tensor, source: torch.Tensor) -> None:
        name, whole = self._sources[_storage(source)]
        if not target.dtype == source.dtype == whole.dtype:
            raise self._refuse(f"its loader casts {name!r} from {whole.dtype} to {target.dtype}")
        if not target.numel():
            return
        owner, start = self._owner(target, name)
        axes = zip(target.shape, source.expand(target.shape).stride(), target.stride(), strict=True)
        try:
            boxes = list(_boxes(tuple(whole.shape), int(source.storage_offset()), start, [a for a in axes if a[0] > 1]))
        except NotPlainError:
            raise self._refuse(f"its loader copies a part of {name!r} that is not made of boxes") from None
        self.copies += [Copy(name, offset, size, owner, first, stride) for offset, size, first, stride in boxes]

    def _owner(self, target: torch.Tensor, name: str) -> tuple[str, int]:
        for owner, tensor in self._owners[_storage(target)]:
            start = int(target.storage_offset() - tensor.storage_offset())
            if tensor.dtype == target.dtype and start >= 0 and start + _reach(target) <= _reach(tensor):
                return owner, start
        raise self._refuse(f"its loader reinterprets the memory that takes {name!r}")


def _reach(tensor: torch.Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _boxes(
    shape: tuple[int, ...], first: int, start: int, axes: list[tuple[int, int, int]]
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...], int, tuple[int, ...]]]:
    """Cut a copy into boxes of a row-major tensor: each one's offset and size there, its start and strides here.

    The copy reads from element `first` and writes from `start`. An axis is (length, source stride, target stride).
    """
    steps = [prod(shape[dim + 1 :]) for dim in range(len(shape))]
    dims = {step: dim for dim, step in enumerate(steps) if shape[dim] > 1}
    if prod(length for length, step, _ in axes if step not in dims) > MOST_BOXES:
        raise NotPlainError
    for at, (length, step, stride) in enumerate(axes):
        if step not in dims:  # it steps over groups of rows, as in qkv that is interleaved by head
            for i in range(length):
                yield from _boxes(shape, first + i * step, start + i * stride, axes[:at] + axes[at + 1 :])
            return
    offset = tuple(first // step % extent for step, extent in zip(steps, shape, strict=True))
    size, strides = [1] * len(shape), [1] * len(shape)
    for length, step, stride in axes:
        dim = dims[step]
        if size[dim] > 1 or offset[dim] + length > shape[dim]:
            raise NotPlainError
        size[dim], strides[dim] = length, stride
    yield offset, tuple(size), start, tuple(strides)
