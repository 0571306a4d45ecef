"""The graph: nine slots and any branches, with typed ports. One that could not run cannot be built."""

import graphlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from types import MappingProxyType
from typing import Any

from refit.pipeline.contracts.announcer import Announcer
from refit.pipeline.contracts.feed import Patch, Request, Route
from refit.pipeline.contracts.publishing import Checksummer, Encoder, Uploader
from refit.pipeline.contracts.subscribing import Installer, Transferer
from refit.pipeline.errors import GraphError
from refit.pipeline.geometry.shard import Captured
from refit.pipeline.graph import ports
from refit.pipeline.graph.drawing import Box, graph_svg
from refit.pipeline.history.draft import Draft, Receipt
from refit.pipeline.history.entry import Entry
from refit.pipeline.memory.chunk import Chunk, Delta, Record, Sums, Whole
from refit.pipeline.runtime.report import InstallReport


class Scope(IntEnum):
    """When a node runs. On the publisher, a port that takes a list moves its node one scope on from its source's."""

    CHUNK = 0  # in `stage`, on worker threads
    RANK = 1  # in `publish`, on every rank
    VERSION = 2  # in `publish`, on the leader, once every rank has reported
    STAGE = 3  # on every rank of a generator, while it serves
    INSTALL = 4  # on every rank of a generator, once it serves the new version

    @property
    def label(self) -> str:
        return f"each {self.name.lower()}" if self <= Scope.VERSION else f"generator's {self.name.lower()}"


# For each slot: the class that its stage must derive from, what it must return, and its scope.
_SLOTS: dict[str, tuple[type, type, Scope | None]] = {
    "capture": (object, Captured, None),
    "diff": (object, Delta, Scope.CHUNK),
    "encode": (Encoder, Record, Scope.CHUNK),
    "checksum": (Checksummer, Sums, Scope.CHUNK),
    "upload": (Uploader, Receipt, Scope.RANK),
    "index": (object, Entry, Scope.VERSION),
    "announce": (Announcer, object, Scope.VERSION),
    "transfer": (Transferer, object, Scope.STAGE),
    "install": (Installer, object, Scope.STAGE),
}
SLOTS = tuple(_SLOTS)
# The runner cuts what `capture` gives into chunks, and supplies the base's chunks and the draft.
_GIVEN: dict[str, type] = {"capture": Chunk, "base": Chunk, "draft": Draft}
_BY_NAME = {"chunk": "capture", "base": "base", "draft": "draft", "delta": "diff", "record": "encode"}
_BY_NAME |= {"records": "encode", "sums": "checksum", "receipt": "upload", "receipts": "upload", "entry": "index"}
# The sources on a generator. It makes the request from the index's entry; the report is the install's second output.
_ON_GENERATOR: dict[str, tuple[type, Scope]] = {
    "index.request": (Request, Scope.STAGE),
    "transfer": (Route, Scope.STAGE),
    "install": (Patch, Scope.STAGE),
    "install.report": (InstallReport, Scope.INSTALL),
}
_BY_NAME_ON_GENERATOR = {
    "request": "index.request",
    "route": "transfer",
    "patch": "install",
    "report": "install.report",
}
# The install transaction cannot be rewired, so these two stages have the ports of their contracts.
_FIXED_WIRES = {"transfer": (Transferer, ["index.request"]), "install": (Installer, ["transfer", "index.request"])}


@dataclass(frozen=True)
class Node:
    name: str
    stage: Any
    inputs: tuple[tuple[ports.Port, str], ...]  # each port and its source
    scope: Scope

    def reads(self, source: str) -> bool:
        return any(own == source for _, own in self.inputs)


class Graph:
    """`Graph(capture=..., diff=..., ...)`: a stage for each of the nine slots; any other keyword is a branch.

    A port is wired by `wiring={node: {port: source}}`, else by its name (`chunk`, `base`, `draft`, `delta`, `record`,
    `records`, `sums`, `receipt`, `receipts`, `entry`, or a node's), else to the one slot whose output has its type.
    A branch runs on generators if it reads a `request`, `route`, `patch` or `report`.
    """

    def __init__(self, *, wiring: Mapping[str, Mapping[str, str]] | None = None, **stages: Any) -> None:
        self.stages: Mapping[str, Any] = MappingProxyType(stages)
        self.wiring = {node: dict(wires) for node, wires in (wiring or {}).items()}
        self._check_stages()
        self._outputs: dict[str, tuple[type, ...]] = {name: (kind,) for name, kind in _GIVEN.items()}
        self._outputs |= {name: ports.output(stages[name]) for name in stages if name not in _GIVEN}
        self._outputs |= {name: (kind,) for name, (kind, _) in _ON_GENERATOR.items()}
        wires = {name: self._wire(name) for name in stages if name != "capture"}
        try:
            sorter = graphlib.TopologicalSorter({n: [self.giver(source) for _, source in wires[n]] for n in wires})
            order = [name for name in sorter.static_order() if name in wires]
            # The diff goes first: its two reads from memory overlap, and the digest then finds the chunk in the cache.
            if all(source in _GIVEN for _, source in wires["diff"]):
                order.sort(key=lambda name: name != "diff")
        except graphlib.CycleError as error:
            raise GraphError(f"graph: there is a cycle, {' -> '.join(error.args[1])}.") from None
        self.nodes: dict[str, Node] = {}  # the publishing nodes after capture, sources first
        self.generator_nodes: dict[str, Node] = {}  # transfer, install and their branches, sources first
        for name in order:
            if scope := self._generator_scope(name, wires[name]):
                self.generator_nodes[name] = Node(name, stages[name], wires[name], scope)
            else:
                self.nodes[name] = Node(name, stages[name], wires[name], self._scope(name, wires[name]))

    def giver(self, source: str) -> str:
        """The node that a source is an output of."""
        return source.partition(".")[0] if source in _ON_GENERATOR else source

    def in_order(self) -> list[Node]:
        """Every node after capture, in the order in which one step runs them."""
        return sorted([*self.nodes.values(), *self.generator_nodes.values()], key=lambda node: node.scope)

    def __getitem__(self, name: str) -> Any:
        if name not in self.stages:
            raise GraphError(f"graph: there is no node {name!r}; the nodes are {', '.join(self.stages)}.")
        return self.stages[name]

    def replace(self, **stages: Any) -> "Graph":
        """A graph with other stages in some nodes."""
        for name in stages:
            self[name]
        wiring = {node: wires for node, wires in self.wiring.items() if node not in stages}
        return Graph(wiring=wiring, **{**self.stages, **stages})

    def add(self, name: str, stage: Any, /, **wires: str) -> "Graph":
        """A graph with one more branch; `wires` gives the source of any port that needs telling."""
        if name in self.stages:
            raise GraphError(f"graph: there is already a node {name!r}; use replace() to change its stage.")
        return Graph(wiring={**self.wiring, name: wires}, **{**self.stages, name: stage})

    def bound(self, stages: Mapping[str, Any]) -> dict[str, Node]:
        return {name: replace(node, stage=stages[name]) for name, node in self.nodes.items()}

    def _check_stages(self) -> None:
        if missing := [slot for slot in SLOTS if slot not in self.stages]:
            raise GraphError(f"graph: no stage for {', '.join(missing)}. To change a few, use refit.graph().replace().")
        for name, stage in self.stages.items():
            role, result, _ = _SLOTS.get(name, (object, object, None))
            if name in ("base", "draft", "index.request", "install.report"):
                raise GraphError(f"graph: the name {name!r} is taken; call that node something else.")
            if isinstance(stage, type) or not callable(stage):
                raise GraphError(f"graph: {name} is {stage!r}; it must be an instance of a class with __call__.")
            label = f"{name} is a {type(stage).__name__}"
            if not isinstance(stage, role):
                needed = f"{role.__name__}, from {role.__module__}"
                raise GraphError(f"graph: {label}, but that slot needs a subclass of {needed}.")
            if role in (Encoder, Checksummer) and not isinstance(getattr(stage, "name", None), str):
                raise GraphError(f"graph: {label}, which needs a `name` for manifests to call it by.")
            if not all(issubclass(kind, result) for kind in ports.output(stage)):
                gives = ports.spelled(ports.output(stage))
                raise GraphError(f"graph: {label}, which returns {gives}; that slot must return {result.__name__}.")
        if unknown := [node for node in self.wiring if node not in self.stages or node in ("capture", *_FIXED_WIRES)]:
            raise GraphError(f"graph: the wiring names {unknown[0]!r}, which is not a node whose ports can be wired.")

    def _wire(self, name: str) -> tuple[tuple[ports.Port, str], ...]:
        if name in _FIXED_WIRES:
            contract, sources = _FIXED_WIRES[name]
            return tuple(zip(ports.inputs(contract()), sources, strict=True))
        stage, told = self.stages[name], self.wiring.get(name, {})
        own = ports.inputs(stage)
        if unknown := told.keys() - {port.name for port in own}:
            raise GraphError(f"graph: {name} has no port {min(unknown)!r}; it has {[port.name for port in own]}.")
        wires = []
        for port in own:
            where = f"{name}.{port.name} ({type(stage).__name__})"
            source = told.get(port.name) or self._guess(name, port)
            if source is None and port.optional:
                continue
            if source is None:
                raise GraphError(f"graph: the port {where} is open. Wire it: +wiring.{name}.{port.name}=NODE.")
            if source not in self._outputs:
                raise GraphError(f"graph: {where} is wired to {source!r}; the sources are {', '.join(self._outputs)}.")
            gives = self._outputs[source] or ((_SLOTS[source][1],) if source in _SLOTS and port.many else ())
            if not port.accepts(gives):
                stages = self.stages.keys() - _GIVEN
                giver = f"{source} ({type(self.stages[source]).__name__})" if source in stages else source
                raise GraphError(
                    f"graph: {where} takes {ports.spelled(port.kinds)}, but {giver} gives {ports.spelled(gives)}. "
                    "Choose stages that fit each other."
                )
            if source == "base" and name in _SLOTS and name != "diff" and not port.nullable:
                raise GraphError(f"graph: {where} must take `Chunk | None`: a whole version has no base.")
            if source == "diff" and not port.accepts([Whole]):
                raise GraphError(f"graph: {where} must take Whole too: that is the delta of a version with no base.")
            wires.append((port, source))
        if all(source == "draft" for _, source in wires):
            raise GraphError(f"graph: {name} ({type(stage).__name__}) has no port for any node's output.")
        return tuple(wires)

    def _guess(self, name: str, port: ports.Port) -> str | None:
        if port.name in _BY_NAME or port.name in self._outputs:
            return _BY_NAME.get(port.name, port.name)
        offers = {slot: _GIVEN.get(slot) or _SLOTS[slot][1] for slot in (*SLOTS[:6], "draft") if slot != name}
        offers |= {source: kind for source, (kind, _) in _ON_GENERATOR.items()}
        fitting = [source for source, kind in offers.items() if any(issubclass(taken, kind) for taken in port.kinds)]
        if len(fitting) == 1:
            return fitting[0]
        return None if port.optional else _BY_NAME_ON_GENERATOR.get(port.name)

    def _generator_scope(self, name: str, wires: tuple[tuple[ports.Port, str], ...]) -> Scope | None:
        """None for a node of the publisher."""
        scopes = {source: scope for source, (_, scope) in _ON_GENERATOR.items()}
        scopes |= {node.name: node.scope for node in self.generator_nodes.values()}
        if not any(source in scopes for _, source in wires):
            return None
        if name in _SLOTS and name not in _FIXED_WIRES:
            raise GraphError(f"graph: {name} runs on the publisher, so it cannot read what a generator makes.")
        for port, source in wires:
            if source not in scopes and source != "index":
                raise GraphError(f"graph: {name} runs on a generator, where the output of {source} does not exist.")
            if port.many and name not in _FIXED_WIRES:
                raise GraphError(f"graph: {name}.{port.name} takes a list, but a generator's ranks collect nothing.")
        return max(scopes.get(source, Scope.STAGE) for _, source in wires)

    def _scope(self, name: str, wires: tuple[tuple[ports.Port, str], ...]) -> Scope:
        sources = [(port, source) for port, source in wires if source != "draft"]
        levels = [(self.nodes[source].scope if source in self.nodes else 0) + port.many for port, source in sources]
        for (port, source), level in zip(sources, levels, strict=True):
            kinds = self._outputs[source] or port.kinds
            if level > Scope.VERSION or (port.many and any(issubclass(kind, Chunk | Delta) for kind in kinds)):
                raise GraphError(
                    f"graph: {name}.{port.name} takes a list, but outputs of {source} cannot be collected."
                )
            if level < max(levels) and (port.many or not (kinds and hasattr(kinds[0], "merge"))):
                raise GraphError(f"graph: {name} runs less often than {source}, whose outputs have no merge().")
        expected = _SLOTS.get(name, (None, None, None))[2]
        if expected is not None and max(levels) != expected:
            raise GraphError(
                f"graph: {name} must run once for each {expected.name.lower()}, but its ports say otherwise."
            )
        return Scope(max(levels))

    def __repr__(self) -> str:
        rows = [("capture", self["capture"], "weights", "stage")]
        for node in self.in_order():
            wires = ", ".join(f"{port.name}={source}" for port, source in node.inputs)
            rows.append((node.name, node.stage, wires, node.scope.label))
        cells = [(name, type(stage).__name__, when, f"<- {wires}") for name, stage, wires, when in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def _repr_svg_(self) -> str:
        """The draft is left out: it describes the version, and carries no weights."""
        boxes = {"capture": Box(Scope.CHUNK.label, self["capture"], [])}
        if any(node.reads("base") for node in self.nodes.values()):
            boxes["base"] = Box(None, "last version", [])
        for node in self.in_order():
            sources = dict.fromkeys(self.giver(source) for _, source in node.inputs if source != "draft")
            boxes[node.name] = Box(node.scope.label, node.stage, list(sources))
        return graph_svg(boxes, [scope.label for scope in Scope])
