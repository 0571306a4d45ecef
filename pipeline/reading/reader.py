"""What `refit.history` gives. Listing the versions loads neither torch nor pyarrow, so both are imported late."""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import cached_property
from importlib.util import find_spec
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import msgspec

from refit.pipeline.errors import ConfigError, MissingError
from refit.pipeline.history import keys
from refit.pipeline.history.format import Entry
from refit.pipeline.history.history import History
from refit.pipeline.history.log import PINS
from refit.pipeline.history.retention import milestones_below_floor
from refit.pipeline.stage import Context

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from refit.pipeline.graph.runner import Session
    from refit.pipeline.reading.changes import ChangeCounter
    from refit.pipeline.reading.page import Page
    from refit.pipeline.subscribing.subscriber import Subscriber

T = TypeVar("T")
Which: TypeAlias = str | Mapping[str, Any] | Entry  # a name, or some metadata, as in {"step": 40} or "step=40"
MAX_METADATA_COLUMNS = 256
_LONG_LOG = 1000  # entries, from which reading them shows a progress bar
_NUMBER = re.compile("[0-9]+")


class HistoryReader(AbstractContextManager["HistoryReader"]):
    """Made by `refit.history`. It writes nothing to the store, and no control plane takes it for a generator.

    The commands open a history through it too. Whatever asks for `session` or subscribes loads torch and numba.
    """

    def __init__(
        self,
        context: Context,
        resources: ExitStack,
        open_session: Callable[[], "closing[Session]"],
        subscribe: Callable[[Any], "Subscriber"],
    ) -> None:
        self.context, self._resources, self._closed = context, resources, False
        self.logged = History(context.catalog, context.workers)  # only what Refit itself has published
        self._open_session, self._subscribe = open_session, subscribe
        self._followed: History | None = None

    @property
    def history(self) -> History:
        """The one that a subscriber would follow, which is another tool's if there is no log of ours."""
        if self._closed:
            raise ConfigError("This history is closed.")
        if self._followed is None:
            ours = self.logged.newest()
            self._followed = self.logged if ours else self.session.transferer.history(self.session.history)
        return self._followed

    @cached_property
    def session(self) -> "Session":
        return self._resources.enter_context(self._open_session())

    def versions(self) -> "pa.Table":
        """A row for each version, oldest first. Only the log is read."""
        import pyarrow as pa

        rows = self.rows()
        types = {"version": pa.string(), "parent": pa.string(), "trainer": pa.string()}
        types |= {"snapshot_bytes": pa.int64(), "run": pa.int64()}
        metadata = _as_struct([row.pop("metadata") for row in rows])
        columns = {name: pa.array([row[name] for row in rows], types.get(name)) for name in rows[0]}
        return pa.table(columns | {"metadata": metadata})

    def tensors(self, version: Which | None = None) -> "pa.Table":
        """A row for each tensor of `version`, or of every version. `changed` counts the elements that differ."""
        import numpy as np
        import pyarrow as pa

        entries = self.entries() if version is None else [self.find(version)]
        tables, schema = [], None
        with closing(self.counter()) as counter:
            for entry in tracked(entries, "Counting changes"):
                changes = counter.count(entry)
                if changes.schema is not schema:  # the tables of one model share these columns
                    schema = changes.schema
                    names, dtypes = pa.array(schema.names, pa.string()), pa.array(schema.dtypes, pa.string())
                    shapes, elements = pa.array(schema.shapes, pa.list_(pa.int64())), schema.nbytes // schema.widths
                unknown, changed = np.isnan(changes.changed), np.nan_to_num(changes.changed).astype(np.int64)
                columns = {
                    "number": np.full(len(schema), entry.number),
                    "version": pa.repeat(entry.version, len(schema)),
                    "tensor": names,
                    "dtype": dtypes,
                    "shape": shapes,
                    "elements": elements,
                    "changed": pa.array(changed, mask=unknown),
                    "total_bytes": schema.nbytes,
                    "changed_bytes": pa.array(changed * schema.widths, mask=unknown),
                    "stored_bytes": changes.stored_bytes,
                }
                tables.append(pa.table(columns))
        return pa.concat_tables(tables)

    def find(self, version: Which | None = None) -> Entry:
        """The entry of the latest version with that name or that metadata; by default the newest. It never waits."""
        history = self.history
        if (newest := history.newest()) is None:
            raise MissingError(f"Nothing is published in {history.uri}. Check the uri.")
        if version is None:
            return newest
        if isinstance(version, Entry):
            return version
        found, wanted = None, _as_metadata(version)
        if not isinstance(version, Mapping):
            try:
                found = history.find(keys.version_name(version, history.uri), newest)
            except ConfigError:
                if not wanted:  # "train/step=40" can be no name, but may be metadata
                    raise
        if found is None and wanted:
            found = next((entry for entry in self.entries()[::-1] if wanted.items() <= entry.metadata.items()), None)
        if found is None:
            advice = (isinstance(version, str) and history.superseded_note(version)) or "See `refit inspect`."
            raise MissingError(f"{history.uri} has no version {version!r}; its newest is {newest.version}. {advice}")
        return found

    def load(self, version: Which | None = None) -> dict[str, "torch.Tensor"]:
        """The verified tensors of `version`, by default the newest, in new host memory. Tied names share one."""
        from refit.pipeline.reading.changes import Scratch

        entry, scratch = self.find(version), Scratch(self.session.context.spool())
        with self._subscribe(scratch) as subscriber:
            subscriber.sync(entry.unique_name)
        ties = scratch.schema.ties if scratch.schema else {}
        return scratch.tensors | {alias: scratch.tensors[name] for alias, name in ties.items()}

    def bisect(
        self, target: Any, is_bad: Callable[[], object], good: Which | None = None, bad: Which | None = None
    ) -> str | None:
        """The name of the first version at which `is_bad()` is true, or None if not even the newest is bad.

        Each version that is tried is written into `target`, a module, a mapping of tensors or an engine, which is
        left at the answer. `good` and `bad` narrow the search, and are tried only if the answer rests on them.
        """
        if not callable(is_bad):
            raise ConfigError(f"bisect: is_bad must be a function of no arguments; found {is_bad!r:.60}.")
        first, last = None if good is None else self.find(good), self.find(bad)
        if first and first.number >= last.number:
            raise ConfigError(f"bisect: the good version, {first.version}, must come before {last.version}.")
        entries = [entry for entry in self.entries() if (first.number if first else 0) <= entry.number <= last.number]
        abandoned = _superseded(entries) - {first and first.number}
        entries = [entry for entry in entries if entry.number not in abandoned]
        with self._subscribe(target) as subscriber:
            if subscriber.check(last.unique_name).matches:  # as after training; it can then go back by deltas
                subscriber.sync(last.unique_name)
            low, high = 0, len(entries)  # all before `low` are good, and all from `high` on are bad
            for _ in tracked(range(len(entries).bit_length()), "Bisecting"):
                if low < high:
                    subscriber.sync(entries[middle := (low + high) // 2].unique_name)
                    low, high = (low, middle) if is_bad() else (middle + 1, high)
            if first and high == 0:
                raise ConfigError(f"bisect: is_bad() is true at {first.version}, which was given as good.")
            if high == len(entries):
                if bad is not None:
                    raise ConfigError(f"bisect: is_bad() is false at {last.version}, which was given as bad.")
                return None
            subscriber.sync(entries[high].unique_name)
        return self.name(entries[high])

    def report(self, columns: int = 200) -> "Page":
        """A page about the run. Its heat maps read `columns` versions at most."""
        from refit.pipeline.reading.page import draw

        entries = self.entries()
        with closing(self.counter()) as counter:
            return draw(self.history.uri, entries, self.rows(entries), counter, columns, tracked)

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    def __exit__(self, *error: object) -> None:
        self.close()

    # What the methods above share with the commands.

    def entries(self) -> list[Entry]:
        """Those that can be read, oldest first: milestones, and then the log from its floor on."""
        newest, history = self.find(), self.history
        total = newest.number - history.log.floor
        logged = list(tracked(history.entries(newest), "Reading the log", total if total > _LONG_LOG else 0))
        return [*history.log.readable(keys.LOG, list(milestones_below_floor(history))).values(), *reversed(logged)]

    def rows(self, entries: Sequence[Entry] | None = None) -> list[dict[str, Any]]:
        """`versions()` as plain dicts."""
        entries, history = entries or self.entries(), self.history
        chains = milestones_below_floor(history)
        snapshots = history.log.readable(keys.SNAPSHOTS, history.snapshots())
        hold, pins = history.marks.read().hold, {(pin.entry, pin.only) for pin in history.marks.pins()}
        records = Counter[int]()  # the bytes of pins, and of the marks of runs that ended
        for listed in chain(history.catalog.list(PINS), history.catalog.list(keys.ENDED)):
            if found := _NUMBER.search(listed.key):
                records[int(found[0])] += listed.size
        superseded, rows = _superseded(entries), []
        fields = ("number", "version", "parent", "time_s", "fingerprint", "total_bytes", "changed_bytes", "wire_bytes")
        for entry in entries:
            numbers = chains.get(entry.number, [entry.number])  # a milestone is charged for what it is rebuilt from
            bases = history.log.readable(keys.LOG, numbers[:-1]).values()
            copies = [snapshots[number] for number in numbers if number in snapshots]
            row = {name: getattr(entry, name) for name in fields} | {
                "snapshot_bytes": sum(copy.wire_bytes for copy in copies) or None,
                "stored_bytes": sum(map(_stored_bytes, [entry, *bases, *copies])) + records[entry.number],
                "run": entry.run and entry.run.first,
                "trainer": entry.run and entry.run.trainer,
                "superseded": entry.number in superseded,
                "held": entry == hold,
                "pinned": (entry, False) in pins,
                "milestone": (entry, True) in pins,
                "metadata": entry.metadata,
            }
            rows.append(row)
        return rows

    def name(self, entry: Entry) -> str:
        """The shortest spelling that means this entry."""
        return entry.version if entry.foreign or self.history.find(entry.version) == entry else entry.unique_name

    def by_metadata(self, version: str) -> str:
        """The name of the version that "step=40" means. Any other text, and one that matches nothing, is a name."""
        if isinstance(version, str) and "=" in version:
            with suppress(MissingError):
                return self.name(self.find(version))
        return version

    def replay(self) -> Iterator[dict[str, "torch.Tensor"]]:
        """Every version in order, each written over the one before. Tied tensors appear once."""
        from refit.pipeline.reading.changes import Scratch

        with self._subscribe(scratch := Scratch(self.session.context.spool())) as subscriber:
            for entry in self.entries():
                subscriber.sync(entry.unique_name)
                yield scratch.tensors

    def counter(self) -> "ChangeCounter":
        from refit.pipeline.reading.changes import ChangeCounter

        return ChangeCounter(self.session.context, self.history, self._subscribe)


def _as_metadata(version: str | Mapping[str, Any]) -> dict[str, Any]:
    """A mapping as it is, and "key=value" as `refit inspect` prints it. Empty for any other name."""
    if isinstance(version, Mapping):
        return dict(version)
    key, equals, value = str(version).partition("=")
    try:
        return {key: json.loads(value)}
    except ValueError:
        return {key: value} if equals else {}


def _superseded(entries: Sequence[Entry]) -> set[int]:
    """The numbers of the steps that a later run did again, or passed over, since it resumed from before them."""
    lowest: dict[tuple[str, ...], list[int]] = {}  # for each series of names, such as step-N, over the later runs
    found = set()
    for run, group in groupby(reversed(entries), lambda entry: entry.run):
        names = [run.first_version] if run else []  # clean-up may have removed that entry
        for entry in group:
            series, place = keys.series_and_place(entry.version)
            if place and series in lowest and place >= lowest[series]:
                found.add(entry.number)
            if not entry.out_of_order:
                names.append(entry.version)
        for series, place in map(keys.series_and_place, names):
            lowest[series] = min(place, lowest.get(series, place))
    return found


def _stored_bytes(entry: Entry) -> int:
    """With the entry itself, which another tool's versions do not have."""
    return entry.wire_bytes + (0 if entry.foreign else len(msgspec.json.encode(entry)))


def _as_struct(metadata: Sequence[Mapping[str, Any]]) -> "pa.Array":
    """A field for each of the commonest keys. One whose values have no common type holds them as JSON text."""
    import pyarrow as pa

    fields = {}
    for key, _ in Counter(key for notes in metadata for key in notes).most_common(MAX_METADATA_COLUMNS):
        values = [notes.get(key) for notes in metadata]
        try:
            fields[key] = pa.array(values)
        except (pa.ArrowException, OverflowError):
            fields[key] = pa.array([None if value is None else msgspec.json.encode(value).decode() for value in values])
    return pa.StructArray.from_arrays(list(fields.values()), list(fields)) if fields else pa.nulls(len(metadata))


def tracked(items: Iterable[T], activity: str, total: int | None = None) -> Iterable[T]:
    """The same items, with a progress bar on a terminal, or in a notebook that has widgets. A total of 0 has none."""
    if total == 0 or not (sys.stderr.isatty() or ("ipykernel" in sys.modules and find_spec("ipywidgets"))):
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, activity, total, console=Console(stderr=True), transient=True)
