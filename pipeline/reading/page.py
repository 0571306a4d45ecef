"""One self-contained HTML page about a run. This gathers its data, and the script in page.html draws them.

Names and metadata come from stored data, so they reach the page only as JSON, and its script only sets them as text.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from html import escape
from importlib.resources import files
from itertools import pairwise
from typing import Any

import numpy as np

from refit.pipeline.errors import IntegrityError, MissingError, hide_in_urls, log, whole_number
from refit.pipeline.geometry.tensors import Schema
from refit.pipeline.history.format import Entry
from refit.pipeline.reading.changes import ChangeCounter

_MAX_LAYERS, _MAX_KINDS = 128, 32  # rows of each heat map; beyond that, neighbours share a row
_MAX_KEYS, _MAX_TEXT = 12, 160  # metadata keys that are shown, and the characters of a name or a value
_TOP_TENSORS = 10
_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")  # a part of a dotted name that numbers a layer or an expert


@dataclass(frozen=True)
class Page:
    """`html` is the whole file. In a notebook the page shows itself."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        style = "width:100%;height:900px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.html)}"></iframe>'


def draw(
    uri: str,
    entries: Sequence[Entry],
    rows: Sequence[dict[str, Any]],
    counter: ChangeCounter,
    columns: int,
    tracked: Callable[[Sequence[Any], str], Iterable[Any]],
) -> Page:
    """`rows` are the entries' rows in the table of versions."""
    sampled = _sample(entries, whole_number("report: columns", columns))
    heat: _Heat | None = None  # if the history has had several models, this is of the latest
    failures = []
    for start, stop, position in tracked(sampled, "Counting changes"):
        try:
            changes = counter.count(entries[position])
            if heat is None or heat.schema != changes.schema:
                heat = _Heat(changes.schema)
            heat.add((start, stop, position), changes.changed)
        except (MissingError, IntegrityError) as error:
            log.warning("The heat maps leave out %s: %s", entries[position].version, error)
            failures.append(entries[position].version)
    data = {
        "uri": hide_in_urls(uri),
        "versions": {name: [row[name] for row in rows] for name in rows[0] if name not in ("metadata", "fingerprint")},
        "metadata": _metadata([entry.metadata for entry in entries]),
        "unreadable": failures,
        **(heat.described() if heat else {"columns": []}),
    }
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Page(files(__package__).joinpath("page.html").read_text("utf-8").replace("__DATA__", text))


def _sample(entries: Sequence[Entry], columns: int) -> list[tuple[int, int, int]]:
    """Even stretches of the versions, each with the position of the one that changed most, so that no spike is lost."""
    first = int(entries[0].parent is None)  # it has nothing to be compared with
    cuts = np.unique(np.linspace(first, len(entries), min(columns, len(entries)) + 1).round().astype(int)).tolist()

    def change(position: int) -> int:
        return 0 if entries[position].parent is None else entries[position].changed_bytes

    return [(start, stop, max(range(start, stop), key=change)) for start, stop in pairwise(cuts)]


def _metadata(notes: Sequence[dict[str, Any]]) -> list[tuple[str, list[Any]]]:
    def shown(value: Any) -> Any:
        if value is None or (isinstance(value, int | float) and abs(value) < 1e300):
            return value
        return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_MAX_TEXT]

    commonest = Counter(key for note in notes for key in note).most_common(_MAX_KEYS)
    return [(key[:_MAX_TEXT], [shown(note.get(key)) for note in notes]) for key, _ in commonest]


class _Heat:
    """The share of one model's elements that changed: by layer, by kind of tensor, and for single tensors."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self._elements = schema, schema.nbytes // schema.widths
        self._columns: list[tuple[int, int, int]] = []
        self._totals = np.zeros((2, len(schema)))  # changed elements, and those for which that is known
        layers = [name[: found.end()] if (found := _INDEX.search(name)) else name for name in schema.names]
        kinds = [_INDEX.sub("*", name) for name in schema.names]
        self._maps: dict[str, tuple[list[str], np.ndarray, list[list[float | None]]]] = {
            "layers": (*_rows(layers, _MAX_LAYERS), []),
            "kinds": (*_rows(kinds, _MAX_KINDS), []),
        }

    def add(self, column: tuple[int, int, int], changed: np.ndarray) -> None:
        known = np.where(np.isnan(changed), 0, self._elements)
        changed = np.nan_to_num(changed)
        self._columns.append(column)
        self._totals += (changed, known)
        for labels, row_of, cells in self._maps.values():
            counts, sizes = (np.bincount(row_of, weights, len(labels)).tolist() for weights in (changed, known))
            cells.append([float(f"{a / b:.3g}") if b else None for a, b in zip(counts, sizes, strict=True)])

    def described(self) -> dict[str, Any]:
        schema, (changed, known) = self.schema, self._totals
        shares = changed / np.maximum(known, 1)
        top = [
            (schema.names[tensor][:_MAX_TEXT], schema.describe(tensor), shares[tensor])
            for tensor in np.argsort(-shares, kind="stable")[:_TOP_TENSORS]
            if shares[tensor]
        ]
        maps = {name: {"rows": labels, "cells": cells} for name, (labels, _, cells) in self._maps.items()}
        still = int(np.count_nonzero((changed == 0) & (known > 0)))
        return {"columns": self._columns, "tensors": len(schema), "still": still, "top": top, **maps}


def _rows(groups: Sequence[str], most: int) -> tuple[list[str], np.ndarray]:
    """The rows' labels, with numbers in numerical order, and the row of each tensor."""
    ordered = sorted(set(groups), key=lambda group: (re.sub("[0-9]+", lambda found: found[0].zfill(12), group), group))
    each = max(-(-len(ordered) // most), 1)
    row_of = {group: position // each for position, group in enumerate(ordered)}
    others = [min(each, len(ordered) - start) - 1 for start in range(0, len(ordered), each)]
    labels = [
        group[:_MAX_TEXT] + f" and {more:,} more" * bool(more)
        for group, more in zip(ordered[::each], others, strict=True)
    ]
    return labels, np.array([row_of[group] for group in groups], np.int64)
