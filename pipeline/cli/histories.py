"""The commands that show a history or a graph, and those that choose which versions are followed and kept."""

import json
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from refit.pipeline.api import set_hold, set_pin
from refit.pipeline.cli.terminal import count, say, share, size, table
from refit.pipeline.config.build import build_graph, open_reader, open_store
from refit.pipeline.config.compose import instantiate
from refit.pipeline.errors import ConfigError, MissingError, StoreError, printable, whole_number
from refit.pipeline.history.retention import Retention
from refit.pipeline.reading.reader import HistoryReader

_Row = dict[str, Any]


def inspect(config: DictConfig) -> None:
    """Show a history and its sizes, or where one version changes the model.

        refit inspect uri=s3://bucket/run1                       a line for each version
        refit inspect uri=s3://bucket/run1 tensors=true top=10   the newest version's costliest tensors
        refit inspect uri=s3://bucket/run1 version=v7 json=true  that version's tensors, for a program

    The first form reads only the log. `version=step=40` finds a version by its metadata.
    """
    if config.top is not None:
        whole_number("inspect: top", config.top)
    with open_reader(config) as reader:
        if config.tensors or config.version is not None:
            _by_tensor(reader, config)
        else:
            _by_version(reader, config)


def _by_version(reader: HistoryReader, config: DictConfig) -> None:
    rows = reader.rows()
    shown = rows[-config.top :] if config.top else rows
    if config.json:
        print(json.dumps(shown, indent=2))
        return
    headers = ["version", "kind", "published (UTC)", "changed", "stored", "of model", "snapshot"]
    lines = table(headers, map(_cells, shown), left=3).split("\n")
    notes = [_notes(row) for row in shown]
    for line, note in zip(lines, ["notes" * any(notes), *notes], strict=True):
        print(f"{line.ljust(len(lines[0]))}  {printable(note)}".rstrip())
    if held := next((row for row in rows if row["held"]), None):
        say(f"A rollback holds followers at {held['version']}.")
    versions, newest = count(len(rows), "version"), rows[-1]
    stored = size(sum(row["stored_bytes"] for row in rows))
    if not newest["fingerprint"]:
        print(f"{versions} written by another tool, stored in {stored}.")
        return
    snapshots = sum(row["snapshot_bytes"] or 0 for row in rows)
    among = f", of which snapshots are {size(snapshots)}" if snapshots else ""
    print(f"{versions} of a {size(newest['total_bytes'])} model, stored in {stored}{among}.")
    first = max(reader.history.log.floor, 1)
    if lost := newest["number"] - first + 1 - sum(row["number"] >= first for row in rows):
        print(f"{lost:,} more cannot be read. See `refit verify`.")


def _cells(row: _Row) -> list[str]:
    return [
        f"{row['version']}@{row['number']}" if row["superseded"] else row["version"],
        _kind(row),
        f"{datetime.fromtimestamp(row['time_s'], UTC):%Y-%m-%d %H:%M:%S}" if row["time_s"] else "-",
        "-" if row["parent"] is None else share(row["changed_bytes"], row["total_bytes"]),
        size(row["wire_bytes"]),
        share(row["wire_bytes"], row["total_bytes"]),
        "" if row["snapshot_bytes"] is None else size(row["snapshot_bytes"]),
    ]


def _notes(row: _Row) -> str:
    marks = [mark for mark in ("held", "pinned", "milestone", "superseded") if row[mark]]
    metadata = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in row["metadata"].items()]
    return " ".join([*marks, *metadata])


def _kind(row: _Row) -> str:
    return f"delta on {row['parent']}" if row["parent"] is not None else "whole" if row["number"] else "seed"


def _by_tensor(reader: HistoryReader, config: DictConfig) -> None:
    entry = reader.find(config.version)
    tensors = reader.tensors(entry).sort_by([("stored_bytes", "descending")]).to_pylist()
    if config.json:
        fields = ("dtype", "shape", "total_bytes", "changed_bytes", "stored_bytes")
        shown = [
            {"name": row["tensor"], "changed": row["changed"] != 0} | {field: row[field] for field in fields}
            for row in tensors[: config.top]
        ]
        print(json.dumps(shown, indent=2))
        return
    changed = [row for row in tensors if row["changed"] != 0]
    stored = sum(row["stored_bytes"] for row in tensors)
    cells = [
        [
            row["tensor"],
            f"{row['dtype']} {row['shape']}",
            size(row["total_bytes"]),
            "unknown" if row["changed"] is None else share(row["changed"], row["elements"]),
            size(row["stored_bytes"]),
            share(row["stored_bytes"], stored),
        ]
        for row in changed[: config.top]
    ]
    if cells:
        print(table(["tensor", "type", "size", "changed", "stored", "of version"], cells, left=2))
    (version,) = reader.rows([entry])
    summary = f"{len(changed):,} of {count(len(tensors), 'tensor')} changed, stored in {size(stored)}"
    say(f"{entry.version} ({_kind(version)}): {summary}.")
    if notes := _notes(version):
        say(notes)


def report(config: DictConfig) -> None:
    """Write one HTML page about a run: change by layer and step, bytes, metadata, runs, holds and snapshots.

        refit report uri=s3://bucket/run1 out=run1.html

    The page needs no server and no network. Its heat maps read `columns` versions at most, however long the run is.
    """
    out = Path(str(config.out or "")).expanduser()
    if "://" in str(config.out) or out.is_dir():
        raise ConfigError(f"report: out is {config.out!r}; it must be a local file, such as run1.html.")
    with open_reader(config) as reader:
        page = reader.report(config.columns).html.encode()
    _write(out, page)
    say(f"Wrote {out} ({size(len(page))}).")


def graph(config: DictConfig) -> None:
    """Draw the graph and check that its stages fit. Moves no bytes.

        refit graph
        refit graph graph=xor_delta checksum=xxh3
        refit graph --config-dir my_conf encode=mine out=graph.svg

    Each line is a node: its stage, how often it runs, and where each of its ports is wired from.
    """
    built = build_graph(config)
    if config.uri is not None:
        open_store(config).close()  # a store checks its settings when it is built, and connects only when it is used
    print(built)
    if config.out is not None:
        path = Path(str(config.out)).expanduser()
        if path.suffix != ".svg":
            raise ConfigError(f"out={config.out} must end in .svg.")
        _write(path, built._repr_svg_().encode())


def _write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        raise StoreError(f"Cannot write {path}: {error.strerror}.") from None


def rollback(config: DictConfig) -> None:
    """Hold every generator that follows the newest version at an older one, or end that hold.

        refit rollback uri=s3://bucket/run1 version=v7
        refit rollback uri=s3://bucket/run1 release=true

    Generators go back in place, and stay there while the trainer goes on publishing. One that asks for a version by
    name is not held. Clean-up keeps the held version. `refit status` shows which generators have gone back.
    """
    entry = set_hold(config, config.version, config.release)
    if entry is None:
        print("Nothing was held.")
    elif config.release:
        say(f"Released the hold at {entry.version}: followers go to the newest version.")
    else:
        say(f"Followers are held at {entry.version}. To end that, put release=true in place of version=.")


def pin(config: DictConfig) -> None:
    """Keep a version from being deleted, so that generators can still be rolled back to it.

        refit pin uri=s3://bucket/run1 version=v7               and every later version
        refit pin uri=s3://bucket/run1 version=v7 only=true     as a milestone, without the later ones
        refit pin uri=s3://bucket/run1 version=v7 remove=true

    `refit inspect` shows the pins.
    """
    entry = set_pin(config, config.version, config.remove, config.only)
    if config.remove:
        say(f"{entry.version} is no longer pinned.")
    elif config.only:
        say(f"{entry.version} is a milestone: clean-up keeps it, with what it is rebuilt from.")
    else:
        say(f"{entry.version} is pinned: clean-up keeps it, and all later versions.")


def gc(config: DictConfig) -> None:
    """Delete old versions, and the objects that failed or killed publishers left behind.

        refit gc uri=s3://bucket/run1 retention.keep=10 dry_run=true   say what would be deleted
        refit gc uri=s3://bucket/run1 retention.keep=10

    The newest `retention.keep` versions stay, and so do milestones, which `retention.keep_every=N` adds. All that they
    are rebuilt from stays too. Orphaned objects are deleted once they are `retention.grace_s` old (a day). Without
    `retention.keep` nothing is deleted. Only Refit's own objects are touched.
    """
    retention = Retention(**config.retention)
    dry_run = config.dry_run or retention.keep is None
    with open_reader(config) as reader, closing(instantiate(config.announce).bind(reader.context)) as announcer:
        history, store = reader.logged, reader.context.store
        checksums = reader.context.checksums if instantiate(config.upload).uses_store else None
        cleaned = retention.clean(history, store, announcer.leased(), dry_run, checksums=checksums)
        newest = history.newest()
        if newest is None and not cleaned.objects and not cleaned.debris:
            raise MissingError(
                f"Nothing is published in {history.uri} by Refit, and gc leaves all else. Check the uri."
            )
        if not dry_run:
            announcer.release(cleaned.floor)
        print(
            f"{'Would remove' if dry_run else 'Removed'} {count(cleaned.versions, 'version')}: "
            f"{count(cleaned.objects, 'object')} ({cleaned.debris:,} of them orphaned), {size(cleaned.nbytes)}."
        )
        kept = [entry for entry in history.entries(newest) if entry.number >= cleaned.floor]
    if kept:
        oldest, newest_name = printable(kept[-1].version), printable(kept[0].version)
        older = f", and {count(cleaned.milestones, 'older milestone')}" if cleaned.milestones else ""
        print(f"Keeping {count(len(kept), 'version')}, from {oldest} to {newest_name}{older}.")
        if retention.keep is not None and len(kept) > retention.keep:
            print(f"That is more than {retention.keep}: {oldest} is pinned, held, being read, or the base of others.")
    if retention.keep is None:
        print("Nothing was deleted, as retention.keep is not set.")
