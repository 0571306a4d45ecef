"""One rank of an inference server as an engine: written in place where that is proven right, else through a mirror."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

from refit.pipeline.contracts.engine import Change, Engine
from refit.pipeline.errors import RefitError, WeightsError
from refit.pipeline.geometry.dtypes import DTYPES, INTEGERS, NAMES
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.shard import Shard
from refit.stages.engines.mirror import MirrorEngine
from refit.stages.engines.servers.loader_trace import Copy, NotPlainError, owners, trace, views
from refit.stages.weights.checkpoints import open_checkpoint

log = logging.getLogger(__name__)
SLAB_ELEMENTS = 1 << 24  # compared at a time, which bounds the device memory that a proof takes


class Host(Protocol):
    """What differs between servers."""

    model: nn.Module  # has load_weights(iterable of (name, tensor))
    checkpoint: Path | None  # what the server started from, if that is on this machine
    transforms: str | None  # a reason, known beforehand, why in-place writes cannot be right

    def reload(self, weights: Iterator[tuple[str, torch.Tensor]]) -> None:
        """The server's own reload of a whole checkpoint."""

    def rederive(self) -> None:
        """Recompute what the server derives from plainly copied weights."""


class ServedEngine(Engine):
    """A traced mapping is used only once the live weights, read through it, equal what the server itself loaded.

    That is its checkpoint, or failing that our mirror after a reload. The caller pauses the server.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self.mirrored: str | None = None  # why, while a mirror is in use
        self.whole = True  # false from the first write of an install until it is finished or undone
        self._moved_on = False  # from the checkpoint, which an undo must then never bring back
        self._untraced: str | None = None
        self._schema: Schema | None = None
        self._copies: Sequence[Copy] = ()
        self._shards: Sequence[Shard] = ()
        self._kinds: dict[str, object] = {}
        self._places: list[tuple[nn.Module, str]] = []
        self._addresses: list[int] = []
        self._known: set[str] = set()
        self._mirror: MirrorEngine | None = None
        self._loaded: Mapping[str, torch.Tensor] = {}  # what the last reload was given

    def shards(self, schema: Schema) -> Sequence[Shard]:
        if schema is not self._schema and schema != self._schema:
            self._map(schema)
        elif self._mirror is None:
            if self._addresses != self._locate():
                self._remap(schema)
        elif self._copies and self._loaded and self.whole:
            self._leave_mirror(schema)
        shards = self._mirror.shards(schema) if self._mirror else self._shards
        self._schema = schema
        return shards

    def ignores(self, name: str) -> bool:
        return name in self._known  # the server skipped it in its own checkpoint too

    def pause(self) -> None:
        self.whole = False

    def refresh(self, change: Change) -> None:
        if self._mirror:
            self._mirror.refresh(change)
        else:
            self.host.rederive()
        self._moved_on |= change.version is not None

    def resume(self) -> None:
        self.whole = True

    def mirror_whole_tensors(self, reason: str | None) -> None:
        """From the next stage on, use no trace; or with None, use it again."""
        self._untraced, self._schema = reason, None

    def _map(self, schema: Schema) -> None:
        self._schema, self._copies, self._loaded = None, (), {}
        saved = self._saved()
        self._known = set(saved)
        if reason := self._untraced or self.host.transforms or self._trace(schema) or self._prove(schema, saved):
            self._mirror, self.mirrored = self._mirror_of(schema, saved), reason
            log.warning("Refit installs through a host mirror and the engine's own reload, because %s.", reason)

    def _trace(self, schema: Schema) -> str | None:
        """Find the loader's copies, or say why it does more than copy."""
        try:
            self._copies = trace(self.host.model, schema)
        except NotPlainError as error:
            return str(error)
        if not self._copies:
            raise WeightsError(
                f"The engine's loader takes none of the published tensors ({listed(schema.names, 3)}). "
                "Check that trainer and engine load the same model."
            )
        return None

    def _remap(self, schema: Schema) -> None:
        """The server has moved a tensor. If all are laid out as before, the proof stands."""
        live = owners(self.host.model)
        if self._kinds == _kinds(self._copies, live):
            self._adopt(views(self._copies, live, schema))
        else:
            self._map(schema)

    def _leave_mirror(self, schema: Schema) -> None:
        if self._kinds != _kinds(self._copies, owners(self.host.model)) or self._prove(schema, self._loaded):
            self._copies = ()  # so the server does rearrange them: do not ask again

    def _prove(self, schema: Schema, loaded: Mapping[str, torch.Tensor]) -> str | None:
        """Go over to writing in place, or say why not."""
        live = owners(self.host.model)
        self._kinds = _kinds(self._copies, live)
        shards = views(self._copies, live, schema)
        for shard in shards:
            source = _source(shard.name, loaded, schema)
            if source is None and not _shared(shard, shards, loaded):
                return f"its checkpoint on this machine has no {shard.name!r} to check the mapping against"
            if source is not None and (source.shape != shard.shape or not _equal(shard.tensor, _box(source, shard))):
                return f"its {shard.name!r} differs from what its checkpoint holds"
        self._adopt(shards)
        self.mirrored, self._mirror, self._loaded = None, None, {}
        return None

    def _adopt(self, shards: Sequence[Shard]) -> None:
        paths = (owner.rpartition(".") for owner in self._kinds)
        self._places = [(self.host.model.get_submodule(module), name) for module, _, name in paths]
        self._shards, self._addresses = shards, self._locate()

    def _locate(self) -> list[int]:
        return [getattr(module, name).data_ptr() for module, name in self._places]

    def _saved(self) -> dict[str, torch.Tensor]:
        try:
            return open_checkpoint(self.host.checkpoint)[0] if self.host.checkpoint else {}
        except RefitError:  # a folder with only a config, or a format of the server's own
            return {}

    def _mirror_of(self, schema: Schema, saved: Mapping[str, torch.Tensor]) -> MirrorEngine:
        """Servers redo their post-processing for the whole model, so every reload gets a whole checkpoint."""
        needed: Mapping[str, bool | tuple[slice, ...]]
        if self._copies:
            needed = _bounds(self._copies)
        else:
            _check_fit(schema, saved)
            needed = dict.fromkeys(saved, True)
        if not saved:
            _check_cover(self.host.model, self._copies)
        rest = {name: tensor for name, tensor in saved.items() if name not in schema.index}
        renamed = {copy.owner for copy in self._copies if _source(copy.name, saved, schema) is None}
        stale = _superseded(self.host.model, rest, self._copies, renamed) if rest and renamed else set()
        unpublished = {name: tensor.clone() for name, tensor in rest.items() if name not in stale}

        def load(weights: list[tuple[str, torch.Tensor]]) -> None:
            self._loaded, every = {}, unpublished | dict(weights)
            self.host.reload(iter(every.items()))
            self._loaded = every

        traced = bool(self._copies)

        def needs(name: str, shape: tuple[int, ...]) -> bool | tuple[slice, ...]:
            """A loader that copies none of a tensor must still see it: it may then zero this rank's padding."""
            none = (slice(0, 0),) if traced and shape else False
            return needed.get(name) or needed.get(schema.ties.get(name, name), none)

        return MirrorEngine(load, needs=needs, companions=lambda _: "all", initial=None if self._moved_on else saved)


def _superseded(
    model: nn.Module, rest: Mapping[str, torch.Tensor], copies: Sequence[Copy], renamed: set[str]
) -> set[str]:
    """The checkpoint's tensors that are published under other names. Given both, vLLM's reload keeps the first."""
    names = tuple(sorted(rest))
    dtypes, shapes = tuple(NAMES[rest[name].dtype] for name in names), tuple(tuple(rest[name].shape) for name in names)
    advice = "Nothing was written. Publish under the checkpoint's names, as publish(model) does."
    try:
        old = [copy for copy in trace(model, Schema(names, dtypes, shapes, {})) if copy.owner in renamed]
    except NotPlainError as error:
        raise WeightsError(f"The engine's checkpoint has other names than the version, and {error}. {advice}") from None
    if short := _filled(old) - _filled(copies):
        raise WeightsError(
            f"The version fills only a part of the engine's {listed(map(repr, short))}, under other names than its "
            f"checkpoint's. {advice}"
        )
    return {copy.name for copy in old}


def _filled(copies: Sequence[Copy]) -> Counter[str]:
    """How many elements of each owner are written."""
    counts = Counter[str]()
    for owner, _, size in {(copy.owner, copy.start, copy.size) for copy in copies}:
        counts[owner] += prod(size)
    return counts


def _bounds(copies: Sequence[Copy]) -> dict[str, bool | tuple[slice, ...]]:
    """For each tensor, the smallest box around all that this rank copies."""
    grouped: dict[str, list[list[tuple[int, int]]]] = {}
    for copy in copies:
        grouped.setdefault(copy.name, []).append([(a, a + n) for a, n in zip(copy.offset, copy.size, strict=True)])
    return {
        name: tuple(slice(min(a for a, _ in dim), max(b for _, b in dim)) for dim in zip(*boxes, strict=True)) or True
        for name, boxes in grouped.items()
    }


def _kinds(copies: Sequence[Copy], live: Mapping[str, torch.Tensor]) -> dict[str, object]:
    found = {copy.owner: live.get(copy.owner) for copy in copies}
    return {owner: t if t is None else (t.dtype, t.shape, t.stride()) for owner, t in found.items()}


def _source(name: str, loaded: Mapping[str, torch.Tensor], schema: Schema) -> torch.Tensor | None:
    names = [name, *(alias for alias, stored in schema.ties.items() if stored == name)]
    return next((loaded[each] for each in names if each in loaded), None)


def _shared(shard: Shard, shards: Sequence[Shard], loaded: Mapping[str, torch.Tensor]) -> bool:
    """Whether a loaded tensor has the same memory, as the embedding has a tied head's."""
    return any(other.name in loaded and other.tensor.is_set_to(shard.tensor) for other in shards)


def _box(whole: torch.Tensor, shard: Shard) -> torch.Tensor:
    return whole[tuple(slice(at, at + size) for at, size in zip(shard.offset or (), shard.tensor.shape, strict=True))]


def _equal(live: torch.Tensor, loaded: torch.Tensor) -> bool:
    live, loaded, bits = torch.atleast_1d(live), torch.atleast_1d(loaded), INTEGERS[live.element_size()]
    rows = max(1, SLAB_ELEMENTS // live[0].numel())
    pairs = zip(live.split(rows), loaded.split(rows), strict=True)
    return all(torch.equal(mine.cpu().view(bits), theirs.to(live.dtype).view(bits)) for mine, theirs in pairs)


def _check_fit(schema: Schema, saved: Mapping[str, torch.Tensor]) -> None:
    """Loaders cast or skip what they do not expect, so without a trace the server's checkpoint says what fits."""
    if not saved:
        raise WeightsError(
            "The engine transforms its weights, and its checkpoint is not on its machine, so nothing says which "
            "tensors it takes. Nothing was written. Start it from a local checkpoint."
        )
    found = {name: (saved[name].dtype, tuple(saved[name].shape)) for name in schema.index if name in saved}
    wanted = {name: (DTYPES[schema.dtypes[at]], schema.shapes[at]) for name, at in schema.index.items()}
    unfit = [f"{name!r} is {wanted[name]}, not {kind}" for name, kind in found.items() if kind != wanted[name]]
    if unfit:
        raise WeightsError(
            f"The published tensors do not fit the engine's checkpoint: {listed(unfit)}. Nothing was written. "
            "Check that both load the same model, and publish in the engine's dtype (capture.dtype=)."
        )


def _check_cover(model: nn.Module, copies: Sequence[Copy]) -> None:
    live = owners(model)
    loaded = {id(live[copy.owner]) for copy in copies}
    if missing := [repr(name) for name, parameter in model.named_parameters() if id(parameter) not in loaded]:
        raise WeightsError(
            f"Neither the published version nor a local checkpoint fills the engine's {listed(missing)}. "
            "Nothing was written. Publish every tensor, or start the engine from a local checkpoint."
        )
