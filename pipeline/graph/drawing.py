"""Graphs as SVG, for notebooks and `refit graph`. Names come from users, so all are escaped."""

from collections.abc import Sequence
from dataclasses import dataclass

from refit.pipeline.runtime.markup import escaped

_FILLS, _NO_FILL = ("#dbeafe", "#dcfce7", "#fef3c7", "#f3e8ff", "#ffe4e6"), "#eceff1"
_HEIGHT, _GAP, _MARGIN, _LETTER = 40, 24, 12, 7


@dataclass
class Box:
    scope: str | None  # picks the colour
    content: object  # a stage, or some text
    sources: list[str]
    x: int = 0
    y: int = 0
    width: int = 0

    @property
    def detail(self) -> str:
        content = self.content
        return content if isinstance(content, str) else getattr(content, "__name__", type(content).__name__)


def graph_svg(boxes: dict[str, Box], scopes: Sequence[str]) -> str:
    """Left to right, each box one column after the last of its sources, which must come before it in `boxes`."""
    fills: dict[str | None, str] = dict(zip(scopes, _FILLS, strict=True))
    width, height = _place(boxes)
    shapes = [_arrow(boxes[source], box) for box in boxes.values() for source in box.sources]
    for name, box in boxes.items():
        middle = box.x + box.width // 2
        shapes += [
            f'<rect x="{box.x}" y="{box.y}" width="{box.width}" height="{_HEIGHT}" rx="6" '
            f'fill="{fills.get(box.scope, _NO_FILL)}" stroke="#64748b"/>',
            f'<text x="{middle}" y="{box.y + 17}" text-anchor="middle" font-weight="bold">{escaped(name)}</text>',
            f'<text x="{middle}" y="{box.y + 32}" text-anchor="middle" font-size="11">{escaped(box.detail)}</text>',
        ]
    for place, (label, fill) in enumerate(fills.items()):
        x = _MARGIN + 130 * place
        shapes.append(f'<rect x="{x}" y="{height}" width="12" height="12" fill="{fill}" stroke="#64748b"/>')
        shapes.append(f'<text x="{x + 17}" y="{height + 10}" font-size="11">{label}</text>')
    height += _GAP
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="12" fill="#0f172a"><rect width="{width}" height="{height}" fill="white"/>'
        f"{''.join(shapes)}</svg>"
    )


def _place(boxes: dict[str, Box]) -> tuple[int, int]:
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


def _arrow(source: Box, target: Box) -> str:
    """One that skips a column runs in the lane between two rows, so that it passes behind no box."""
    (x0, y0), (x1, y1) = (source.x + source.width, source.y + _HEIGHT // 2), (target.x, target.y + _HEIGHT // 2)
    bend, path = _GAP // 2, f"M{x0} {y0}"
    if x1 - x0 > _GAP:
        lane = source.y + _HEIGHT + bend if y1 >= y0 else source.y - bend + 4
        path += f"C{x0 + bend} {y0} {x0 + 4} {lane} {x0 + _GAP} {lane}H{x1 - _GAP}"
        x0, y0 = x1 - _GAP, lane
    path += f"C{x0 + bend} {y0} {x0 + 4} {y1} {x1 - 6} {y1}"
    return f'<path d="{path}" fill="none" stroke="#64748b"/><path d="M{x1} {y1}l-6 -4v8z" fill="#64748b"/>'
