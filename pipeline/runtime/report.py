"""What a publish or an install tells its caller, with each stage's times, as data, as HTML and as a timeline.

Byte counts are for all ranks together, and times are this rank's. Names in HTML are escaped, since they come from users
and from stored data.
"""

import fcntl
import json
import os
import socket
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any, BinaryIO

from refit.pipeline.errors import ConfigError, log, printable

if TYPE_CHECKING:
    import pyarrow as pa

_START, _END = b'[{"ph":"M","name":"refit"}', b"\n]\n"  # of a timeline's file
_LOCK_S = 10.0


class Metrics:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, int, int, float, int]] = []  # as the rows of `Report.events`, by thread id
        self._epoch_ns = time.time_ns() - time.perf_counter_ns()

    def add(self, stage: str, start_ns: int, nbytes: int = 0) -> None:
        """Record a call that began at `time.perf_counter_ns()` = `start_ns` and has just ended."""
        seconds = (time.perf_counter_ns() - start_ns) / 1e9
        self.calls.append((stage, threading.get_ident(), start_ns + self._epoch_ns, seconds, nbytes))

    @contextmanager
    def timing(self, stage: str, nbytes: int = 0) -> Iterator[None]:
        start_ns = time.perf_counter_ns()
        try:
            yield
        finally:
            self.add(stage, start_ns, nbytes)


def _figure(key: str, value: object, total_bytes: int) -> str:
    if isinstance(value, int | float) and key.endswith("seconds"):
        return f"{value * 1e3:,.1f} ms"
    if isinstance(value, int):
        return f"{value:,}" + (f" ({value / total_bytes:.2%})" if key != "total_bytes" and total_bytes else "")
    return ", ".join(value) if isinstance(value, tuple) else str(value)


def escaped(text: str) -> str:
    """XML has no place for control characters, even escaped."""
    return escape(printable(text))


@dataclass(frozen=True, kw_only=True)
class Report:
    version: str
    total_bytes: int  # of the model
    changed_bytes: int  # of the elements that differ; all of them where nothing was compared
    wire_bytes: int  # written or read, manifests included
    seconds: float  # in our calls, from the first to the last
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)  # what the trainer published with it
    _metrics: Metrics = field(default_factory=Metrics, repr=False, compare=False)

    @property
    def metrics(self) -> "pa.Table":
        """A row for each stage: `stage`, `calls`, `seconds` (added over threads), `bytes`."""
        sums = [("seconds", "count"), ("seconds", "sum"), ("bytes", "sum")]
        table = self.events.group_by("stage", use_threads=False).aggregate(sums)
        table = table.select(["stage", "seconds_count", "seconds_sum", "bytes_sum"])
        return table.rename_columns(["stage", "calls", "seconds", "bytes"])

    @property
    def events(self) -> "pa.Table":
        """A row for each call of a stage: `stage`, `thread`, `start_ns` (since the epoch), `seconds`, `bytes`."""
        import pyarrow as pa

        kinds = {"stage": "string", "thread": "int32", "start_ns": "int64", "seconds": "double", "bytes": "int64"}
        rows, numbers = [dict(zip(kinds, call, strict=True)) for call in self._metrics.calls], dict[object, int]()
        for row in rows:  # threads are numbered from 0, as they appear
            row["thread"] = numbers.setdefault(row["thread"], len(numbers))
        return pa.Table.from_pylist(rows, pa.schema(kinds))

    def _repr_html_(self) -> str:
        """The fields, and each stage's row of metrics with its time as a bar."""
        figures = [
            f"<tr><th>{key}</th><td>{escaped(_figure(key, value, self.total_bytes))}</td></tr>"
            for key, value in vars(self).items()
            if not key.startswith("_") and value not in ((), {})
        ]
        rows = self.metrics.to_pylist()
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


@dataclass(frozen=True, kw_only=True)
class PublishReport(Report):
    label: str  # that engines put on its tokens: the version's name, or name@number if the name was used before
    base: str | None  # None for a full version
    stage_seconds: float  # how long the trainer was blocked
    snapshot_bytes: int = 0  # of a snapshot that was finished since the report before; not in `wire_bytes`


@dataclass(frozen=True, kw_only=True)
class InstallReport(Report):
    pause_seconds: float
    wire_seconds: float  # spent fetching
    repaired: tuple[str, ...] = ()  # tensors that had drifted from the version held before


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """How live weights compare with a version. It is the same on all ranks."""

    version: str
    matches: bool  # no checked tensor differs, and those checked are more than half of the model's bytes
    differing: tuple[str, ...]
    stale: dict[str, str]  # for a differing tensor that holds an earlier version's bits, that version
    unchecked: tuple[str, ...]  # transformed or left out by the engine, or not in the version
    checked: int  # how many tensors were compared


class Timeline:
    """A file that any number of processes add to. It is valid JSON after each report, so a killed run leaves one."""

    def __init__(self, path: str | os.PathLike[str], who: str) -> None:
        """`who` labels this side's tracks."""
        self._path = os.path.abspath(os.path.expanduser(path))
        self._process = zlib.crc32(f"{socket.gethostname()} {os.getpid()} {who}".encode()) >> 1
        try:
            self._append([{"ph": "M", "name": "process_name", "pid": self._process, "args": {"name": who}}])
        except OSError as error:
            raise ConfigError(f"config: cannot add to trace={path}: {error.strerror}. Give another file.") from None

    def add(self, report: Report) -> None:
        """Never raises: the version has been published or installed, whatever becomes of its trace."""
        if not (calls := report.events.to_pylist()):
            return
        # The version's entire span is on the first track, and each thread's calls are on one of its own.
        start = min(call["start_ns"] for call in calls)
        seconds = max((call["start_ns"] - start) / 1e9 + call["seconds"] for call in calls)
        figures = {key: value for key, value in vars(report).items() if not key.startswith("_")}
        events = [self._slice(report.version, 0, start, seconds, figures)]
        for call in calls:
            figures = {"version": report.version, "bytes": call["bytes"]}
            events.append(self._slice(call["stage"], 1 + call["thread"], call["start_ns"], call["seconds"], figures))
        try:
            self._append(events)
        except OSError as error:
            log.warning("%s is not in %s: %s.", report.version, self._path, error.strerror)

    def _slice(self, name: str, track: int, start_ns: int, seconds: float, figures: dict[str, Any]) -> dict[str, Any]:
        start = start_ns // 1000  # both ends round down, so calls that follow one another never overlap
        times = {"ts": start, "dur": (start_ns + round(seconds * 1e9)) // 1000 - start}
        return {"ph": "X", "name": name, "pid": self._process, "tid": track + 1, **times, "args": figures}

    def _append(self, events: list[dict[str, Any]]) -> None:
        lines = "".join(f",\n{json.dumps(event, separators=(',', ':'))}" for event in events).encode()
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            _lock(file)
            head = file.read(len(_START))
            if head and head != _START:
                raise OSError(0, "it exists and is not a trace")
            file.seek(-len(_END), os.SEEK_END) if head else file.write(_START)
            file.write(lines + _END)


def _lock(file: BinaryIO) -> None:
    """Until the file is closed. `flock` has no deadline of its own."""
    deadline = time.monotonic() + _LOCK_S
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    raise OSError(0, "another process keeps it locked")
