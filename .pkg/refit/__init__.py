"""Move policy weights from a trainer into inference engines, bit for bit.

These names are the public API. Each loads on first use, so that `import refit` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from refit.pipeline.api import graph, publisher, subscriber, tensors
    from refit.pipeline.contracts.engine import Change, Engine
    from refit.pipeline.contracts.publishing import Encoder
    from refit.pipeline.contracts.stage import Stage
    from refit.pipeline.errors import (
        ConfigError,
        ConflictError,
        DeadlineError,
        FormatError,
        GraphError,
        InstallError,
        IntegrityError,
        MissingError,
        RefitError,
        StoreError,
        WeightsError,
    )
    from refit.pipeline.geometry.shard import Captured, Shard
    from refit.pipeline.graph.graph import Graph
    from refit.pipeline.history.entry import Entry
    from refit.pipeline.launch.errors import LostError, NotReadyError, WorkerError
    from refit.pipeline.launch.fleet import Fleet
    from refit.pipeline.launch.open_fleet import open_fleet as fleet
    from refit.pipeline.launch.rank import Place
    from refit.pipeline.launch.replica import Supervision
    from refit.pipeline.memory.chunk import Chunk, Delta, Op, Record, Sums, Whole
    from refit.pipeline.publishing.publisher import Publisher, StagedVersion
    from refit.pipeline.runtime.group import ALONE, Group
    from refit.pipeline.runtime.report import InstallReport, PublishReport
    from refit.pipeline.subscribing.follower import Follower
    from refit.pipeline.subscribing.subscriber import Subscriber, Update
    from refit.stages.engines.mapped import MappedEngine
    from refit.stages.engines.mirror import MirrorEngine

_HOMES = {
    "pipeline.api": "graph publisher subscriber tensors",
    "pipeline.memory.chunk": "Chunk Delta Op Record Sums Whole",
    "pipeline.contracts.engine": "Change Engine",
    "pipeline.history.entry": "Entry",
    "pipeline.errors": "ConfigError ConflictError DeadlineError FormatError GraphError InstallError IntegrityError "
    "MissingError RefitError StoreError WeightsError",
    "pipeline.graph.graph": "Graph",
    "pipeline.runtime.group": "ALONE Group",
    "pipeline.launch.errors": "LostError NotReadyError WorkerError",
    "pipeline.launch.fleet": "Fleet",
    "pipeline.launch.open_fleet": "fleet=open_fleet",
    "pipeline.launch.rank": "Place",
    "pipeline.launch.replica": "Supervision",
    "pipeline.publishing.publisher": "Publisher StagedVersion",
    "pipeline.runtime.report": "InstallReport PublishReport",
    "pipeline.contracts.publishing": "Encoder",
    "pipeline.geometry.shard": "Captured Shard",
    "pipeline.contracts.stage": "Stage",
    "pipeline.subscribing.follower": "Follower",
    "pipeline.subscribing.subscriber": "Subscriber Update",
    "stages.engines.mapped": "MappedEngine",
    "stages.engines.mirror": "MirrorEngine",
}
_EXPORTS = {
    name.partition("=")[0]: (home, name.rpartition("=")[2]) for home, names in _HOMES.items() for name in names.split()
}
__all__ = [
    "ALONE",
    "Captured",
    "Change",
    "Chunk",
    "ConfigError",
    "ConflictError",
    "DeadlineError",
    "Delta",
    "Encoder",
    "Engine",
    "Entry",
    "Fleet",
    "Follower",
    "FormatError",
    "Graph",
    "GraphError",
    "Group",
    "InstallError",
    "InstallReport",
    "IntegrityError",
    "LostError",
    "MappedEngine",
    "MirrorEngine",
    "MissingError",
    "NotReadyError",
    "Op",
    "Place",
    "PublishReport",
    "Publisher",
    "Record",
    "RefitError",
    "Shard",
    "Stage",
    "StagedVersion",
    "StoreError",
    "Subscriber",
    "Sums",
    "Supervision",
    "Update",
    "WeightsError",
    "Whole",
    "WorkerError",
    "fleet",
    "graph",
    "publisher",
    "subscriber",
    "tensors",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _EXPORTS:
            raise AttributeError(f"module 'refit' has no attribute {name!r}")
        home, own = _EXPORTS[name]
        globals()[name] = value = getattr(import_module(f"refit.{home}"), own)
        return value

    def __dir__() -> list[str]:
        return __all__
