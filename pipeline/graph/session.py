"""A graph bound to its context: what a publisher and a subscriber both stand on."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from refit.pipeline.contracts.announcer import Announcer
from refit.pipeline.contracts.context import Context
from refit.pipeline.errors import ConfigError
from refit.pipeline.graph.graph import Graph
from refit.pipeline.history.history import History
from refit.pipeline.runtime.group import ALONE
from refit.pipeline.runtime.report import Report

_SUBSCRIBING = ("announce", "transfer", "install")


class Session:
    """Adds each bound stage to `resources`."""

    def __init__(self, graph: Graph, context: Context, resources: ExitStack) -> None:
        self.context, self._resources, self.closed = context, resources, False
        self.history = History(context.catalog, context.workers)
        self.trace: Callable[[Report], None] = lambda report: None
        self.stages: dict[str, Any] = {}
        for name in graph.stages if context.role == "publisher" else _SUBSCRIBING:
            # A capture may exchange values with the other ranks while an iterator is being read.
            own = replace(context, group=context.group.channel("capture")) if name == "capture" else context
            self.stages[name] = self._bind(graph[name], own)
        self.announcer: Announcer = self.stages["announce"]
        self.capture_seed = (
            self._bind(graph["capture"], replace(context, group=ALONE)) if context.seed else graph["capture"]
        )

    def _bind(self, stage: Any, context: Context) -> Any:
        bound = stage.bind(context) if hasattr(stage, "bind") else stage
        if hasattr(bound, "close"):
            self._resources.callback(bound.close)
        return bound

    def own(self, resources: ExitStack) -> None:
        """Once start-up has succeeded, `close` closes these."""
        self._resources = resources

    def check_open(self) -> None:
        if self.closed:
            raise ConfigError(f"This {self.context.role} is closed.")

    def close(self) -> None:
        self.closed = True
        self._resources.close()
