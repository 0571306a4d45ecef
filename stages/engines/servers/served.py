"""One rank of an inference server as an engine. Each tensor is written in place where that is proven right."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import nn

from refit.pipeline.contracts.engine import Change, Engine
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.shard import Shard
from refit.stages.engines.loader.host import Host
from refit.stages.engines.loader.mapping import ModelMapping
from refit.stages.engines.loader.model import ServedModel
from refit.stages.engines.loader.reader import LiveReader

__all__ = ["Host", "ServedEngine"]
log = logging.getLogger(__name__)
MOST_NAMES = 64  # in a status, which is asked for every few seconds


class ServedEngine(Engine):
    """The rank's model and its draft models, which change in one transaction. The caller pauses the server."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.whole = True  # false from the first write of an install until it is finished or undone
        self.mirrored: str | None = None  # why some tensors go through a mirror and the loader, if any do
        self.untraced: str | None = None  # why all do, as whole tensors
        self.paths: dict[str, Any] = {"in_place_bytes": 0, "loader_bytes": 0, "loader_names": [], "notes": []}
        mappings = [ModelMapping(host), *(ModelMapping(draft, host) for draft in host.drafts())]
        self._models = [ServedModel(mapping, self._note) for mapping in mappings]
        self._reader = LiveReader(mappings)
        self._schema: Schema | None = None
        self._shards: Sequence[Shard] = ()
        self._parts: list[Sequence[Shard]] = []  # each model's shards, as they were joined
        self._skipped: set[str] = set()

    def shards(self, schema: Schema) -> Sequence[Shard]:
        known, self._schema = self._schema, None
        for model in self._models:
            if (schema is not known and schema != known) or model.plan.moved():
                model.prepare(schema)
        self._schema = schema
        if list(map(id, self._parts)) != [id(model.shards) for model in self._models]:
            self._parts = [model.shards for model in self._models]
            self._shards = [shard for part in self._parts for shard in part]
            self._describe()
        return self._shards

    def ignores(self, name: str) -> bool:
        """The engine may skip what it skipped in its own checkpoint, such as MTP layers when it has no draft model."""
        if known := name in self._models[0].mapping.saved_kinds():
            self._skipped.add(name)
        return known

    def drifted_outside_shards(self) -> Sequence[str]:
        return [name for model in self._models for name in model.drifted()]

    def engine_to_check(self) -> Engine:
        return self._reader

    def pause(self) -> None:
        self.whole = False
        if self._skipped:
            skipped, self._skipped = listed(map(repr, sorted(self._skipped))), set()
            self._note(f"The engine's loader skips {skipped}, so changes to them do not reach it.")

    def refresh(self, change: Change) -> None:
        for model in self._models:  # the target is first, as a draft may derive from it
            model.refresh(change)

    def resume(self) -> None:
        for model in self._models:
            model.settle()
        self.whole = True

    def rehearse(self) -> None:
        """After a stage, make each call into the engine that an install will make, in a way that changes nothing."""
        self.host.rehearse_reload(_EmptyModel())
        for model in self._models:
            model.rehearse()

    def mirror_whole_tensors(self, reason: str | None) -> None:
        """From the next stage on, use no trace; or with None, use it again."""
        self._models[0].mapping.untraced, self._schema = reason, None

    def _note(self, note: str) -> None:
        if note not in self.paths["notes"]:
            log.warning("%s", note)
            self.paths = self.paths | {"notes": [*self.paths["notes"], note]}

    def _describe(self) -> None:
        plans = [model.plan for model in self._models]
        groups = [(group, plan.landing.published) for plan in plans for group in plan.mirrored]
        names = sorted({name for group, published in groups for name in group.names & published})
        mirrors = [pieces for model in self._models for pieces in model.mirror.pieces.values()]
        reason = groups[0][0].reason if groups else None
        if reason and reason != self.mirrored:
            log.warning("Refit installs %s through a host mirror and the loader, because %s.", listed(names, 3), reason)
        self.mirrored, self.untraced = reason, plans[0].landing.trace.failure
        self.paths = self.paths | {
            "in_place_bytes": sum({v.data_ptr(): v.nbytes for plan in plans for _, _, v in plan.pieces}.values()),
            "loader_bytes": sum(piece.nbytes for pieces in mirrors for piece in pieces.values()),
            "loader_names": names[:MOST_NAMES],
        }
        for model in self._models[1:]:
            if failure := model.mapping.failure():
                self._note(f"The draft model's own weights are not updated, because {failure}.")


class _EmptyModel(nn.Module):
    def load_weights(self, weights: Any) -> set[str]:
        return set()
