# The public names. Type checkers read this file, and so does `__init__.py`, to import each name on first use.

from refit.pipeline.api import graph as graph
from refit.pipeline.api import publisher as publisher
from refit.pipeline.api import subscriber as subscriber
from refit.pipeline.api import tensors as tensors
from refit.pipeline.contracts.engine import Change as Change
from refit.pipeline.contracts.engine import Engine as Engine
from refit.pipeline.contracts.publishing import Encoder as Encoder
from refit.pipeline.contracts.stage import Stage as Stage
from refit.pipeline.errors import ConfigError as ConfigError
from refit.pipeline.errors import ConflictError as ConflictError
from refit.pipeline.errors import DeadlineError as DeadlineError
from refit.pipeline.errors import FormatError as FormatError
from refit.pipeline.errors import GraphError as GraphError
from refit.pipeline.errors import InstallError as InstallError
from refit.pipeline.errors import IntegrityError as IntegrityError
from refit.pipeline.errors import MissingError as MissingError
from refit.pipeline.errors import RefitError as RefitError
from refit.pipeline.errors import StoreError as StoreError
from refit.pipeline.errors import WeightsError as WeightsError
from refit.pipeline.geometry.shard import Captured as Captured
from refit.pipeline.geometry.shard import Shard as Shard
from refit.pipeline.graph.graph import Graph as Graph
from refit.pipeline.history.entry import Entry as Entry
from refit.pipeline.launch.errors import LostError as LostError
from refit.pipeline.launch.errors import NotReadyError as NotReadyError
from refit.pipeline.launch.errors import WorkerError as WorkerError
from refit.pipeline.launch.fleet import Fleet as Fleet
from refit.pipeline.launch.open_fleet import open_fleet
from refit.pipeline.launch.rank import Place as Place
from refit.pipeline.launch.replica import Supervision as Supervision
from refit.pipeline.memory.chunk import Chunk as Chunk
from refit.pipeline.memory.chunk import Delta as Delta
from refit.pipeline.memory.chunk import Op as Op
from refit.pipeline.memory.chunk import Record as Record
from refit.pipeline.memory.chunk import Sums as Sums
from refit.pipeline.memory.chunk import Whole as Whole
from refit.pipeline.publishing.publisher import Publisher as Publisher
from refit.pipeline.publishing.publisher import StagedVersion as StagedVersion
from refit.pipeline.runtime.group import ALONE as ALONE
from refit.pipeline.runtime.group import Group as Group
from refit.pipeline.runtime.report import InstallReport as InstallReport
from refit.pipeline.runtime.report import PublishReport as PublishReport
from refit.pipeline.subscribing.follower import Follower as Follower
from refit.pipeline.subscribing.subscriber import Subscriber as Subscriber
from refit.pipeline.subscribing.subscriber import Update as Update
from refit.stages.engines.mapped import MappedEngine as MappedEngine
from refit.stages.engines.mirror import MirrorEngine as MirrorEngine

fleet = open_fleet
