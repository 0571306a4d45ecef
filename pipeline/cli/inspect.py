"""Show a history and its sizes, or where one version changes the model.

    refit inspect uri=s3://bucket/run1                       a line for each version
    refit inspect uri=s3://bucket/run1 tensors=true top=10   the newest version's costliest tensors
    refit inspect uri=s3://bucket/run1 version=v7 json=true  that version's tensors, for a program

No model is rebuilt: the first form reads only the log, and the others one version's records.
"""

import json
from dataclasses import asdict
from datetime import UTC, datetime

from omegaconf import DictConfig

from refit.pipeline.cli.histories import chosen, followed
from refit.pipeline.cli.tensor_costs import tensor_costs
from refit.pipeline.cli.terminal import count, plain, share, size, table
from refit.pipeline.config.build import open_history
from refit.pipeline.errors import ConfigError
from refit.pipeline.graph.runner import Session
from refit.pipeline.history.format import Entry
from refit.pipeline.history.history import History
from refit.pipeline.history.log import Marked


def run(config: DictConfig) -> None:
    if config.top is not None and (type(config.top) is not int or config.top < 1):
        raise ConfigError(f"inspect: top is {config.top!r}; it must be a whole number from 1 up, or null.")
    with open_history(config) as session:
        history = followed(session)
        entry = chosen(history, config)
        if config.tensors or config.version is not None:
            _by_tensor(session, history, entry, config)
        else:
            _by_version(history, entry, config)


def _by_version(history: History, newest: Entry, config: DictConfig) -> None:
    entries = list(history.entries(newest))[::-1]
    snapshots = {number: history.snapshot(number).wire_bytes for number in history.snapshots()}
    marked = history.marks.read()
    shown = entries[-config.top :] if config.top else entries
    if config.json:
        fields = ("number", "version", "parent", "total_bytes", "changed_bytes", "wire_bytes", "time_s", "fingerprint")
        rows = [
            {key: getattr(entry, key) for key in (*fields, "metadata")}
            | {
                "snapshot_bytes": snapshots.get(entry.number),
                "held": entry == marked.hold,
                "pinned": entry in marked.pins,
            }
            for entry in shown
        ]
        print(json.dumps(rows, indent=2))
        return
    headers = ["version", "kind", "published (UTC)", "changed", "stored", "of model", "snapshot"]
    lines = table(headers, [_row(entry, snapshots.get(entry.number)) for entry in shown], left=3).split("\n")
    notes = [_notes(entry, marked) for entry in shown]
    for line, note in zip(lines, ["notes" * any(notes), *notes], strict=True):
        print(f"{line.ljust(len(lines[0]))}  {plain(note)}".rstrip())
    if marked.hold:
        print(plain(f"A rollback holds followers at {marked.hold.version}."))
    stored = sum(entry.wire_bytes for entry in entries) + sum(snapshots.values())
    if not newest.fingerprint:
        print(f"{count(len(entries), 'version')} written by another tool, stored in {size(stored)}.")
        return
    print(f"{count(len(entries), 'version')} of a {size(newest.total_bytes)} model, stored in {size(stored)}.")
    if lost := newest.number - min(entries[0].number, max(history.log.floor, 1)) + 1 - len(entries):
        print(f"{lost:,} more cannot be read. See `refit verify`.")


def _row(entry: Entry, snapshot_bytes: int | None) -> list[str]:
    try:
        published = f"{datetime.fromtimestamp(entry.time_s, UTC):%Y-%m-%d %H:%M:%S}" if entry.time_s else "-"
    except (ValueError, OverflowError, OSError):
        published = "-"
    return [
        entry.version,
        _kind(entry),
        published,
        "-" if entry.parent is None else share(entry.changed_bytes, entry.total_bytes),
        size(entry.wire_bytes),
        share(entry.wire_bytes, entry.total_bytes),
        "" if snapshot_bytes is None else size(snapshot_bytes),
    ]


def _notes(entry: Entry, marked: Marked) -> str:
    marks = ["held"] * (entry == marked.hold) + ["pinned"] * (entry in marked.pins)
    return " ".join(
        [*marks, *(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in entry.metadata.items())]
    )


def _kind(entry: Entry) -> str:
    return f"delta on {entry.parent}" if entry.parent is not None else "whole" if entry.number else "seed"


def _by_tensor(session: Session, history: History, entry: Entry, config: DictConfig) -> None:
    costs = sorted(tensor_costs(session.context, history, entry), key=lambda cost: -cost.stored_bytes)
    if config.json:
        print(json.dumps([asdict(cost) for cost in costs[: config.top]], indent=2))
        return
    changed = [cost for cost in costs if cost.changed]
    stored = sum(cost.stored_bytes for cost in costs)
    rows = [
        [
            cost.name,
            f"{cost.dtype} {list(cost.shape)}",
            size(cost.total_bytes),
            "yes" if cost.changed_bytes is None else share(cost.changed_bytes, cost.total_bytes),
            size(cost.stored_bytes),
            share(cost.stored_bytes, stored),
        ]
        for cost in changed[: config.top]
    ]
    if rows:
        print(table(["tensor", "type", "size", "changed", "stored", "of version"], rows, left=2))
    summary = f"{len(changed):,} of {count(len(costs), 'tensor')} changed, stored in {size(stored)}"
    print(plain(f"{entry.version} ({_kind(entry)}): {summary}."))
    if notes := _notes(entry, history.marks.read()):
        print(plain(notes))
