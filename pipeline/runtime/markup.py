"""Reports as HTML, for notebooks. Names come from users and from stored data, so all are escaped."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any


def report_html(fields: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> str:
    """A report's fields, and each stage's row of metrics with its time as a bar."""
    figures = [
        f"<tr><th>{escaped(key)}</th><td>{escaped(_figure(key, value, fields['total_bytes']))}</td></tr>"
        for key, value in fields.items()
        if not key.startswith("_") and value not in ((), {})
    ]
    longest = max((row["seconds"] for row in rows), default=0) or 1
    stages = [
        f"<tr><td>{escaped(row['stage'])}</td><td>{row['calls']:,}</td><td>{row['bytes']:,}</td>"
        f'<td>{row["seconds"] * 1e3:,.1f}</td><td><div style="background:#3b82f6;height:10px;'
        f'width:{round(100 * row["seconds"] / longest)}px"></div></td></tr>'
        for row in rows
    ]
    heads = "<tr><th>stage</th><th>calls</th><th>bytes</th><th>ms, over threads</th><th></th></tr>"
    return (
        f'<div style="display:flex;gap:2em;align-items:flex-start"><table>{"".join(figures)}</table>'
        f"<table>{heads}{''.join(stages)}</table></div>"
    )


def _figure(key: str, value: object, total_bytes: int) -> str:
    if isinstance(value, int | float) and key.endswith("seconds"):
        return f"{value * 1e3:,.1f} ms"
    if isinstance(value, int):
        return f"{value:,}" + (f" ({value / total_bytes:.2%})" if key != "total_bytes" and total_bytes else "")
    return ", ".join(value) if isinstance(value, tuple) else str(value)


def escaped(text: str) -> str:
    """XML has no place for control characters, even escaped."""
    return escape("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text))
