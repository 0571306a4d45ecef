"""The graph: nine slots and any branches, with typed ports. One that could not run cannot be built."""

import graphlib
import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from types import MappingProxyType
from typing import Any

from refit.pipeline.errors import GraphError
from refit.pipeline.geometry.tensors import Captured
from refit.pipeline.history.format import Draft, Entry, Receipt
from refit.pipeline.memory import chunk
from refit.pipeline.memory.chunk import Chunk, Delta, Record, Sums, Whole
from refit.pipeline.runtime.report import InstallReport, escaped
from refit.pipeline.stage import Leg, Patch, Request, Route, slot_of

# The colours and sizes of a drawing.
_FILLS, _NO_FILL = ("#dbeafe", "#dcfce7", "#fef3c7", "#f3e8ff", "#ffe4e6"), "#eceff1"
_HEIGHT, _GAP, _MARGIN, _LETTER = 40, 24, 12, 7


@dataclass(frozen=True)
class Port:
    name: str
    kinds: tuple[type, ...]  # any of these; none means anything
    many: bool = False  # a list: of all this rank's chunks, or of all ranks
    optional: bool = False  # may stay unwired
    nullable: bool = False  # takes None

    def accepts(self, kinds: Sequence[type]) -> bool:
        return not self.kinds or all(issubclass(kind, self.kinds) for kind in kinds)


def input_ports(stage: Any) -> list[Port]:
    hints = _hints(stage)
    ports = []
    for name, parameter in inspect.signature(stage).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            hint = hints.get(name)
            nullable = type(None) in typing.get_args(hint)
            if nullable and len(options := set(typing.get_args(hint)) - {type(None)}) == 1:
                hint = options.pop()
            many = typing.get_origin(hint) in (list, Sequence)
            kinds = _classes(typing.get_args(hint)[0] if many else hint)
            ports.append(Port(name, kinds, many, parameter.default is not parameter.empty, nullable))
    return ports


def output_types(stage: Any) -> tuple[type, ...]:
    """The classes that the stage may return; none if it does not say."""
    hint = _hints(stage).get("return")
    return (type(None),) if hint is type(None) else _classes(hint)


def type_names(kinds: Sequence[type]) -> str:
    return " | ".join(kind.__name__ for kind in kinds) or "anything"


def _hints(stage: Any) -> dict[str, Any]:
    function = stage if inspect.isroutine(stage) else type(stage).__call__
    # A stage may import its ports' types only for type checking, so that importing it does not import torch.
    names = vars(chunk) | getattr(inspect.unwrap(function), "__globals__", {})
    hints: dict[str, Any] = {}
    for name, hint in getattr(function, "__annotations__", {}).items():
        holder = types.SimpleNamespace(__annotations__={name: hint})
        with suppress(NameError, AttributeError):  # a name that only a type checker can see: the port takes anything
            hints |= typing.get_type_hints(holder, names)
    return hints


def _classes(hint: Any) -> tuple[type, ...]:
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    found = [typing.get_origin(option) or option for option in options if option is not type(None)]
    return tuple(found) if all(isinstance(kind, type) and kind is not Any for kind in found) else ()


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


# For each slot: the base class that its stage needs, if any, what it must return, and its scope.
_SLOTS: dict[str, tuple[str | None, type, Scope | None]] = {
    "capture": (None, Captured, None),
    "diff": (None, Delta, Scope.CHUNK),
    "encode": ("Encoder", Record, Scope.CHUNK),
    "checksum": ("Checksummer", Sums, Scope.CHUNK),
    "upload": ("Uploader", Receipt, Scope.RANK),
    "index": ("Indexer", Entry, Scope.VERSION),
    "announce": ("Announcer", object, Scope.VERSION),
    "transfer": ("Transferer", object, Scope.STAGE),
    "install": ("Installer", object, Scope.STAGE),
}
SLOTS = tuple(_SLOTS)
# The runner cuts what `capture` gives into chunks, and supplies the base's chunks and the draft.
_GIVEN: dict[str, type] = {"capture": Chunk, "base": Chunk, "draft": Draft}
_BY_NAME = {"chunk": "capture", "base": "base", "draft": "draft", "delta": "diff", "record": "encode"}
_BY_NAME |= {"records": "encode", "sums": "checksum", "receipt": "upload", "receipts": "upload", "entry": "index"}
# What a generator's nodes can read, by its name in `wiring`: its type, from when on it exists, and its usual port.
_ON_GENERATOR: dict[str, tuple[type, Scope, str]] = {
    "index.request": (Request, Scope.STAGE, "request"),
    "transfer": (Route, Scope.STAGE, "route"),
    "install": (Patch, Scope.STAGE, "patch"),
    "install.report": (InstallReport, Scope.INSTALL, "report"),
}
_BY_NAME_ON_GENERATOR = {port: source for source, (_, _, port) in _ON_GENERATOR.items()}
# The install transaction cannot be rewired, so these two stages have the ports of their contracts.
_REQUEST_WIRE = Port("request", (Request,)), "index.request"
_LEGS_WIRE = Port("legs", (Leg,), many=True), "transfer"
_FIXED_WIRES = {"transfer": (_REQUEST_WIRE,), "install": (_LEGS_WIRE, _REQUEST_WIRE)}


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    stage: Any
    inputs: tuple[tuple[Port, str], ...]  # each port and its source
    scope: Scope

    def reads(self, source: str) -> bool:
        return any(wired == source for _, wired in self.inputs)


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
        self._outputs |= {name: output_types(stages[name]) for name in stages if name not in _GIVEN}
        self._outputs |= {name: (kind,) for name, (kind, _, _) in _ON_GENERATOR.items()}
        wires = {name: self._wire(name) for name in stages if name != "capture"}
        try:
            sorter = graphlib.TopologicalSorter({n: [self.giver(source) for _, source in wires[n]] for n in wires})
            order = [name for name in sorter.static_order() if name in wires]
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
            base_class, result, _ = _SLOTS.get(name, (None, object, None))
            if name in ("base", "draft", "index.request", "install.report"):
                raise GraphError(f"graph: the name {name!r} is taken; call that node something else.")
            if isinstance(stage, type) or not callable(stage):
                raise GraphError(f"graph: {name} is {stage!r}; it must be an instance of a class with __call__.")
            label = f"{name} is a {type(stage).__name__}"
            if base_class and slot_of(stage) != name:
                raise GraphError(f"graph: {label}, but that slot needs a subclass of refit.{base_class}.")
            if name in ("encode", "checksum") and not isinstance(getattr(stage, "name", None), str):
                raise GraphError(f"graph: {label}, which needs a `name` for manifests to call it by.")
            if not all(issubclass(kind, result) for kind in output_types(stage)):
                gives = type_names(output_types(stage))
                raise GraphError(f"graph: {label}, which returns {gives}; that slot must return {result.__name__}.")
        if unknown := [node for node in self.wiring if node not in self.stages or node in ("capture", *_FIXED_WIRES)]:
            raise GraphError(f"graph: the wiring names {unknown[0]!r}, which is not a node whose ports can be wired.")

    def _wire(self, name: str) -> tuple[tuple[Port, str], ...]:
        if name in _FIXED_WIRES:
            return _FIXED_WIRES[name]
        stage, told = self.stages[name], self.wiring.get(name, {})
        ports = input_ports(stage)
        if unknown := told.keys() - {port.name for port in ports}:
            raise GraphError(f"graph: {name} has no port {min(unknown)!r}; it has {[port.name for port in ports]}.")
        wires = []
        for port in ports:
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
                    f"graph: {where} takes {type_names(port.kinds)}, but {giver} gives {type_names(gives)}. "
                    "Choose stages that fit each other."
                )
            if source == "base" and name in _SLOTS and name != "diff" and not port.nullable:
                raise GraphError(f"graph: {where} must take `Chunk | None`: a full version has no base.")
            if name == "index" and source not in ("draft", "upload", "checksum") and port.kinds and not port.nullable:
                raise GraphError(f"graph: {where} must take None too: {source} does not run for a seed or a snapshot.")
            if source == "diff" and not port.accepts([Whole]):
                raise GraphError(f"graph: {where} must take Whole too: that is the delta of a version with no base.")
            wires.append((port, source))
        if all(source == "draft" for _, source in wires):
            raise GraphError(f"graph: {name} ({type(stage).__name__}) has no port for any node's output.")
        return tuple(wires)

    def _guess(self, name: str, port: Port) -> str | None:
        if port.name in _BY_NAME or port.name in self._outputs:
            return _BY_NAME.get(port.name, port.name)
        offers = {slot: _GIVEN.get(slot) or _SLOTS[slot][1] for slot in (*SLOTS[:6], "draft") if slot != name}
        offers |= {source: kind for source, (kind, _, _) in _ON_GENERATOR.items()}
        fitting = [source for source, kind in offers.items() if any(issubclass(taken, kind) for taken in port.kinds)]
        if len(fitting) == 1:
            return fitting[0]
        return None if port.optional else _BY_NAME_ON_GENERATOR.get(port.name)

    def _generator_scope(self, name: str, wires: tuple[tuple[Port, str], ...]) -> Scope | None:
        """None for a node of the publisher."""
        scopes = {source: scope for source, (_, scope, _) in _ON_GENERATOR.items()}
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

    def _scope(self, name: str, wires: tuple[tuple[Port, str], ...]) -> Scope:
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
        cells = [("capture", type(self["capture"]).__name__, "stage", "<- weights")]
        for node in self.in_order():
            wires = ", ".join(f"{port.name}={source}" for port, source in node.inputs)
            cells.append((node.name, type(node.stage).__name__, node.scope.label, f"<- {wires}"))
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def _repr_svg_(self) -> str:
        """The draft is left out: it describes the version, and carries no weights."""
        boxes = {"capture": _Box(self["capture"], _FILLS[Scope.CHUNK])}
        if any(node.reads("base") for node in self.nodes.values()):
            boxes["base"] = _Box("last version", _NO_FILL)
        for node in self.in_order():
            sources = dict.fromkeys(self.giver(source) for _, source in node.inputs if source != "draft")
            boxes[node.name] = _Box(node.stage, _FILLS[node.scope], [boxes[source] for source in sources])
        return _svg(boxes)


# Drawing a graph.


class _Box:
    """It shows a stage or some text, and lies one column to the right of the last of its sources."""

    def __init__(self, content: object, fill: str, sources: Sequence["_Box"] = ()) -> None:
        self.detail = content if isinstance(content, str) else getattr(content, "__name__", type(content).__name__)
        self.fill, self.sources = fill, sources
        self.column: int = 1 + max((source.column for source in sources), default=-1)
        self.x = self.y = self.width = 0


def _svg(boxes: dict[str, _Box]) -> str:
    width, height = _place(boxes)
    shapes = [_arrow(source, box) for box in boxes.values() for source in box.sources]
    for name, box in boxes.items():
        middle = box.x + box.width // 2
        shapes += [
            f'<rect x="{box.x}" y="{box.y}" width="{box.width}" height="{_HEIGHT}" rx="6" '
            f'fill="{box.fill}" stroke="#64748b"/>',
            f'<text x="{middle}" y="{box.y + 17}" text-anchor="middle" font-weight="bold">{escaped(name)}</text>',
            f'<text x="{middle}" y="{box.y + 32}" text-anchor="middle" font-size="11">{escaped(box.detail)}</text>',
        ]
    for scope, fill in zip(Scope, _FILLS, strict=True):
        x = _MARGIN + 130 * scope
        shapes.append(f'<rect x="{x}" y="{height}" width="12" height="12" fill="{fill}" stroke="#64748b"/>')
        shapes.append(f'<text x="{x + 17}" y="{height + 10}" font-size="11">{scope.label}</text>')
    height += _GAP
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="12" fill="#0f172a"><rect width="{width}" height="{height}" fill="white"/>'
        f"{''.join(shapes)}</svg>"
    )


def _place(boxes: dict[str, _Box]) -> tuple[int, int]:
    x = _MARGIN
    for column in sorted({box.column for box in boxes.values()}):
        names = [name for name, box in boxes.items() if box.column == column]
        width = _LETTER * max(len(text) for name in names for text in (name, boxes[name].detail)) + _MARGIN
        for row, name in enumerate(sorted(names, key=lambda name: name == "checksum")):
            boxes[name].x, boxes[name].y, boxes[name].width = x, _GAP + row * (_HEIGHT + _GAP), width
        x += width + _GAP
    return x - _GAP + _MARGIN, max(box.y for box in boxes.values()) + _HEIGHT + _GAP


def _arrow(source: _Box, target: _Box) -> str:
    """One that skips a column runs in the lane between two rows, so that it passes behind no box."""
    (x0, y0), (x1, y1) = (source.x + source.width, source.y + _HEIGHT // 2), (target.x, target.y + _HEIGHT // 2)
    bend, path = _GAP // 2, f"M{x0} {y0}"
    if x1 - x0 > _GAP:
        lane = source.y + _HEIGHT + bend if y1 >= y0 else source.y - bend + 4
        path += f"C{x0 + bend} {y0} {x0 + 4} {lane} {x0 + _GAP} {lane}H{x1 - _GAP}"
        x0, y0 = x1 - _GAP, lane
    path += f"C{x0 + bend} {y0} {x0 + 4} {y1} {x1 - 6} {y1}"
    return f'<path d="{path}" fill="none" stroke="#64748b"/><path d="M{x1} {y1}l-6 -4v8z" fill="#64748b"/>'
