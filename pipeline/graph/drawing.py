"""Graphs as SVG, for notebooks and `refit graph`. Names come from users, so all are escaped."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from refit.pipeline.runtime.markup import escaped

if TYPE_CHECKING:
    from refit.pipeline.graph.graph import Graph

_FILLS = {"given": "#eceff1", "chunk": "#dbeafe", "rank": "#dcfce7", "version": "#fef3c7", "subscriber": "#f3e8ff"}
_LEGEND = {"chunk": "each chunk", "rank": "each rank", "version": "each version", "subscriber": "on a generator"}
_HEIGHT, _GAP, _MARGIN, _LETTER = 40, 24, 12, 7


@dataclass
class _Box:
    kind: str
    detail: str
    sources: list[str]
    x: int = 0
    y: int = 0
    width: int = 0


def graph_svg(graph: "Graph") -> str:
    """Left to right, each node one column after the last of its sources."""
    boxes = _boxes(graph)
    width, height = _place(boxes)
    shapes = [_arrow(boxes[source], box) for box in boxes.values() for source in box.sources]
    for name, box in boxes.items():
        middle = box.x + box.width // 2
        shapes += [
            f'<rect x="{box.x}" y="{box.y}" width="{box.width}" height="{_HEIGHT}" rx="6" fill="{_FILLS[box.kind]}" '
            'stroke="#64748b"/>',
            f'<text x="{middle}" y="{box.y + 17}" text-anchor="middle" font-weight="bold">{escaped(name)}</text>',
            f'<text x="{middle}" y="{box.y + 32}" text-anchor="middle" font-size="11">{escaped(box.detail)}</text>',
        ]
    for place, (kind, label) in enumerate(_LEGEND.items()):
        x = _MARGIN + 120 * place
        shapes.append(f'<rect x="{x}" y="{height}" width="12" height="12" fill="{_FILLS[kind]}" stroke="#64748b"/>')
        shapes.append(f'<text x="{x + 17}" y="{height + 10}" font-size="11">{label}</text>')
    height += _GAP
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="12" fill="#0f172a"><rect width="{width}" height="{height}" fill="white"/>'
        f"{''.join(shapes)}</svg>"
    )


def _boxes(graph: "Graph") -> dict[str, _Box]:
    """Sources first. The draft is left out: it describes the version, and carries no weights."""
    boxes = {"capture": _Box("chunk", _called(graph["capture"]), [])}
    if any(node.reads("base") for node in graph.nodes.values()):
        boxes["base"] = _Box("given", "last version", [])
    for name in sorted(graph.nodes, key=lambda name: graph.nodes[name].scope):
        node = graph.nodes[name]
        sources = list(dict.fromkeys(source for _, source in node.inputs if source != "draft"))
        boxes[name] = _Box(node.scope.name.lower(), _called(node.stage), sources)
    for name, source in (("transfer", "announce"), ("install", "transfer")):
        boxes[name] = _Box("subscriber", _called(graph[name]), [source])
    return boxes


def _place(boxes: dict[str, _Box]) -> tuple[int, int]:
    depths: dict[str, int] = {}
    for name, box in boxes.items():
        depths[name] = 1 + max((depths[source] for source in box.sources), default=-1)
    x = _MARGIN
    for depth in range(max(depths.values()) + 1):
        names = [name for name in boxes if depths[name] == depth]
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


def _called(stage: object) -> str:
    return getattr(stage, "__name__", type(stage).__name__)
