"""A graph bound to its context: what a publisher and a subscriber both stand on."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from refit.pipeline.contracts.announcer import Announcer
from refit.pipeline.contracts.context import Context
from refit.pipeline.contracts.publishing import Checksummer, Encoder, Uploader
from refit.pipeline.contracts.subscribing import Installer, Transferer
from refit.pipeline.errors import ConfigError
from refit.pipeline.geometry.shard import Captured
from refit.pipeline.graph.graph import SLOTS, Graph, Scope
from refit.pipeline.history.history import History
from refit.pipeline.runtime.group import ALONE
from refit.pipeline.runtime.metrics import Metrics
from refit.pipeline.runtime.report import Report


class Session:
    """Binds the stages that its role runs, and adds each to `resources`, which closes them."""

    def __init__(self, graph: Graph, context: Context, resources: ExitStack) -> None:
        self.context, self._resources, self._closed = context, resources, False
        self._pid = os.getpid()
        self.history = History(context.catalog, context.workers)
        self.trace: Callable[[Report], None] = lambda report: None
        self.stages: dict[str, Any] = {}
        branches = [node for name, node in graph.generator_nodes.items() if name not in SLOTS]
        if context.role == "publisher":  # it also rebuilds its base with the transfer and install stages
            names, branches = [name for name in graph.stages if name in SLOTS or name in graph.nodes], []
        else:
            names = ["announce", *graph.generator_nodes]
        self.branches = {scope: [node for node in branches if node.scope is scope] for scope in Scope}
        for name in names:
            # A capture may exchange values with the other ranks while an iterator is being read.
            own = replace(context, group=context.group.channel("capture")) if name == "capture" else context
            self.stages[name] = self._bind(graph[name], own)
        self.announcer: Announcer = self.stages["announce"]
        self.transferer: Transferer = self.stages["transfer"]
        self.installer: Installer = self.stages["install"]
        if context.role == "publisher":  # diff and index are called only as nodes, by `runner.Run`
            self.capture: Callable[[Any], Captured] = self.stages["capture"]
            self.checksummer: Checksummer = self.stages["checksum"]
            self.encoder: Encoder = self.stages["encode"]
            self.uploader: Uploader = self.stages["upload"]
        self.capture_seed = (
            self._bind(graph["capture"], replace(context, group=ALONE)) if context.seed else graph["capture"]
        )

    def _bind(self, stage: Any, context: Context) -> Any:
        bound = stage.bind(context) if hasattr(stage, "bind") else stage
        if hasattr(bound, "close"):
            self._resources.callback(bound.close)
        return bound

    def run_branches(self, scope: Scope, outputs: dict[str, Any], metrics: Metrics) -> None:
        """Run a generator's branches of one scope, and add what each returns to `outputs`."""
        for node in self.branches[scope]:
            with metrics.timing(node.name):
                outputs[node.name] = self.stages[node.name](**{port.name: outputs[s] for port, s in node.inputs})

    def own(self, resources: ExitStack) -> None:
        """Once start-up has succeeded, `close` closes these."""
        self._resources = resources

    @property
    def forked(self) -> bool:
        """Whether this is a forked child's copy, which has none of the threads and shares all the connections."""
        return os.getpid() != self._pid

    @property
    def closed(self) -> bool:
        """A forked child's copy counts as closed, so that closing it leaves the parent's resources alone."""
        return self._closed or self.forked

    def check_open(self) -> None:
        if self.forked:
            raise ConfigError(
                f"This {self.context.role} was opened in process {self._pid}, and cannot be used in a forked child. "
                "Open another one here."
            )
        if self.closed:
            raise ConfigError(f"This {self.context.role} is closed.")

    def refuse_calls(self) -> None:
        self._closed = True

    def close(self) -> None:
        self.refuse_calls()
        self._resources.close()
