"""Tensors that are written in place, as an engine: as they were published, or fused, sliced, packed or transposed."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, is_
from typing import Any, TypeAlias

import torch
from torch import nn

from refit.pipeline.errors import ConfigError, WeightsError
from refit.pipeline.geometry.tensors import Schema, Shard, listed
from refit.pipeline.memory.bits import view_key
from refit.pipeline.stage import Change, Engine
from refit.stages.backends.weights.boxes import Boxes, boxes, is_dtensor, resolved, shards_of
from refit.stages.backends.weights.copies import Kind, Tracer
from refit.stages.backends.weights.modules import EXTRA_STATE, Quantised, Walk, bare_name, is_pretrained, is_unmerged
from refit.stages.backends.weights.pretrained import loaded_shards, made_of
from refit.stages.backends.weights.sources import Patterns, checked_name

Layout: TypeAlias = Callable[[Mapping[str, Any]], Mapping[str, Any] | Iterable[tuple[str, Any]]]


class _MemoryWatch:
    """Tells whether some views of dicts still show the same objects, and some tensors the same memory.

    It is asked inside the pause, so no Python code runs for each tensor.
    """

    def __init__(self, views: Sequence[Iterable[object]], tensors: Iterable[object]) -> None:
        self._views = views
        self._values = list(chain.from_iterable(self._views))
        every = list(tensors)
        self._plain: list[Any] = [tensor for tensor in every if not is_dtensor(tensor)]
        self._distributed = [tensor for tensor in every if is_dtensor(tensor)]
        self._addresses = self._now()

    def _now(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, chain(self._plain, map(attrgetter("_local_tensor"), self._distributed))))

    def holds(self) -> bool:
        values = list(chain.from_iterable(self._views))
        return (
            len(values) == len(self._values) and all(map(is_, values, self._values)) and self._now() == self._addresses
        )


class TensorEngine(Engine):
    """A module's parameters and persistent buffers, the tensors of a mapping, or a list of shards.

    A transformers model takes what `from_pretrained` would read. The shards are found again only when the schema or
    the memory has changed. They keep their memory alive, so a tensor that has moved cannot be back at its old address.
    """

    def __init__(self, target: Any) -> None:
        self.target = target
        self._lock = threading.Lock()
        self._schema: Schema | None = None
        self._watch: _MemoryWatch | None = None
        self._shards: Sequence[Shard] = ()
        self._ignored: set[str] = set()
        self._sharded: list[Any] = []
        self._tuners: list[Any] = []

    def shards(self, schema: Schema) -> Sequence[Shard]:
        with self._lock:
            same_schema = schema is self._schema or schema == self._schema
            if not (self._watch and same_schema and self._watch.holds()) or any(map(is_unmerged, self._tuners)):
                self._watch = None
                found, watch = self._find(schema)
                if list(map(_identity, found)) != list(map(_identity, self._shards)):
                    self._shards = found
                self._watch = watch
            self._schema = schema
            return self._shards

    def ignores(self, name: str) -> bool:
        return name in self._ignored

    def model_config(self) -> Mapping[str, Any]:
        return config_of(self.target) if isinstance(self.target, nn.Module) else {}

    def refresh(self, change: Change) -> None:
        for module in self._sharded:  # FSDP keeps a gathered copy after a forward pass
            module.reshard()

    def close(self) -> None:
        self._watch, self._shards = None, ()

    def _find(self, schema: Schema) -> tuple[list[Shard], _MemoryWatch]:
        target = self.target
        if isinstance(target, nn.Module):
            walk = Walk(target)
            _check_writable(target, walk)
            self._sharded, self._tuners = walk.sharded, walk.tuners
            found = self._shards_in(walk.tensors, walk.root, schema)
            behind = chain(target.parameters(), target.buffers()) if walk.custom else ()  # of a hook's views
            return found, _MemoryWatch(
                [holder.values() for holder in walk.holders], chain(walk.tensors.values(), behind)
            )
        if isinstance(target, Mapping):
            tensors = {name: value for name, value in target.items() if not checked_name(name).endswith(EXTRA_STATE)}
            return self._shards_in(tensors, None, schema), _MemoryWatch([target, target.values()], tensors.values())
        return [shard for given in target for shard in resolved(given)], _MemoryWatch([], (s.tensor for s in target))

    def _shards_in(self, tensors: Mapping[str, Any], model: nn.Module | None, schema: Schema) -> list[Shard]:
        if model is not None and is_pretrained(model):
            found, self._ignored = loaded_shards(model, tensors, schema)
            return found
        return [shard for name, value in tensors.items() for shard in shards_of(_as_published(name, schema), value)]


def _identity(shard: Shard) -> tuple[object, ...]:
    return shard.name, shard[2:], view_key(shard.tensor)


def as_engine(target: object) -> Engine:
    """The engine that writes into `target`."""
    if isinstance(target, Engine):
        return target
    if isinstance(target, nn.Module | Mapping):
        return TensorEngine(target)
    if isinstance(target, Sequence) and not isinstance(target, str) and all(isinstance(s, Shard) for s in target):
        return TensorEngine(list(target))
    raise ConfigError(
        f"Cannot install into a {type(target).__name__}. Give a module, a mapping of names to tensors, "
        "a list of refit.Shard, or a refit.Engine."
    )


def config_of(model: nn.Module) -> Mapping[str, Any]:
    """The transformers config that a model keeps, perhaps inside wrappers. The models of vLLM and SGLang do so too."""
    configs = (vars(module).get("config") for module in model.modules())
    return next((config.to_dict() for config in configs if hasattr(config, "to_diff_dict")), {})  # type: ignore[union-attr]


def _check_writable(module: nn.Module, walk: Walk) -> None:
    """Refuse a module that would not compute with what is written into the walk's tensors."""
    if walk.adapted:
        raise WeightsError(
            f"The model has active PEFT adapters, at {next(iter(walk.adapted)).rstrip('.')!r} first, which would "
            "act on top of the published weights. Give model.unload(), or model.state_dict() on both sides."
        )
    if any(isinstance(value, Boxes) for value in walk.tensors.values()):
        raise WeightsError(
            "FullyShardedDataParallel and ZeRO-3 can go on serving a gathered copy after their shards are written. "
            "Shard a generator with fully_shard instead."
        )
    if packed := [name for name, value in walk.tensors.items() if isinstance(value, Quantised)]:
        raise WeightsError(f"bitsandbytes has quantised {packed[0]!r}. Load the generator without quantisation.")
    if not walk.custom:
        return
    storages = {s for value in chain(module.parameters(), module.buffers()) for s in _storages("", value)}
    if copies := [name for name in walk.custom if not storages.issuperset(_storages(name, walk.tensors[name]))]:
        raise WeightsError(
            f"The module's state dict has copies, not its memory, for {listed(map(repr, copies))}. Writing them "
            "would change nothing. Use a MirrorEngine whose loader calls load_state_dict."
        )


def _as_published(name: str, schema: Schema) -> str:
    """A wrapper's marks in a name are dropped, unless the version has them too."""
    if name in schema.index:
        return name
    spelled = bare = bare_name(name)
    while spelled not in schema.index and spelled.startswith("module."):
        spelled = spelled.removeprefix("module.")
    return spelled if spelled in schema.index else bare


def _storages(name: str, value: object) -> list[int]:
    return [view.untyped_storage().data_ptr() for _, view in boxes(name, value).held]


class MappedEngine(TensorEngine):
    """Patches go straight into `target`, a module or a mapping of tensors, wherever `layout` says that they belong.

    `layout` is given the checkpoint's tensors by name, and returns or yields this rank's, made of them:

        def layout(w):
            yield "qkv.weight", torch.cat([w[f"{x}.weight"].chunk(ranks)[rank] for x in "qkv"])
            yield "out.weight", w["o.weight"].chunk(ranks, dim=1)[rank]

    It runs once, on stand-ins with no memory, so it may only move elements: cat, stack, chunk, split, slices,
    transposes, reshape and pad (padding is never written). A tensor that it leaves out is a copy of the published one
    of the same name. `ignore` has patterns of published names that no rank needs; any other such name is an error.
    """

    def __init__(
        self, target: nn.Module | Mapping[str, torch.Tensor], layout: Layout, ignore: str | Iterable[str] = ()
    ) -> None:
        super().__init__(target)
        if not isinstance(target, nn.Module | Mapping):
            raise ConfigError(f"Cannot map into a {type(target).__name__}. Give a module or a mapping of tensors.")
        self.layout = layout
        self.ignore = Patterns("ignore", ignore)

    def ignores(self, name: str) -> bool:
        return self.ignore[name]

    def _shards_in(self, tensors: Mapping[str, Any], model: nn.Module | None, schema: Schema) -> list[Shard]:
        with torch.inference_mode(False), Tracer() as tracer:
            made = self._run(_Published(schema, tracer))
        if unknown := [name for name in made if name not in tensors]:
            raise WeightsError(f"The layout makes tensors that the engine does not have: {listed(map(repr, unknown))}.")
        # A tied name needs no rule of its own.
        filled = {id(tensors[name]) for name in made}
        found: list[Shard] = []
        for name, value in tensors.items():
            if name in made:
                found += made_of(name, value, made[name], tracer)
            elif id(value) not in filled:
                found += shards_of(name, value)
        return found

    def _run(self, published: "_Published") -> dict[str, torch.Tensor]:
        made: dict[str, torch.Tensor] = {}
        try:
            result = self.layout(published)
            for name, value in result.items() if isinstance(result, Mapping) else result:
                if name in made:
                    raise WeightsError(f"The layout makes {name!r} twice. Join its parts with torch.cat.")
                if not isinstance(value, torch.Tensor) or not published.tracer.origin(value):
                    raise WeightsError(f"The layout gives a {type(value).__name__} for {name!r}, not published data.")
                made[name] = value
        except KeyError as error:
            raise WeightsError(f"The layout needs {error}, which the version does not have.") from error
        except (AttributeError, TypeError, ValueError, IndexError, ZeroDivisionError, RuntimeError) as error:
            where = f" after making {next(reversed(made))!r}" if made else ""
            raise WeightsError(
                f"The layout failed{where}: {error}. It may only move elements; for an engine that computes new "
                "values from the weights, use a MirrorEngine."
            ) from error
        return made


@dataclass(frozen=True, eq=False)
class _Published(Mapping[str, torch.Tensor]):
    """Tied names can be looked up, but are not listed: a checkpoint would not have them."""

    schema: Schema
    tracer: Tracer

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.tracer.stand_in(name, Kind.of(name, self.schema))

    def __iter__(self) -> Iterator[str]:
        return iter(self.schema.names)

    def __len__(self) -> int:
        return len(self.schema)
