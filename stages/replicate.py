"""A branch that keeps a second store in step with the first."""

from contextlib import suppress
from typing import Self

from msgspec.structs import replace

from refit.pipeline.errors import ConfigError, ConflictError, MissingError, RefitError, log
from refit.pipeline.history import keys
from refit.pipeline.history.format import Entry
from refit.pipeline.history.history import History
from refit.pipeline.history.log import Marked, Pin
from refit.pipeline.stage import Context, Stage
from refit.pipeline.store import Store, check_key


class Replicate(Stage):
    """After each commit, the leader copies to `uri` every version that is not there yet. Subscribers can read either.

    A failure is logged and never fails the publish: the next version catches up. Clean the copy with `refit gc`.
    The copy gets the source's hold and pins, and keeps those that were set on it.
    """

    _source: History
    _copy: History

    def __init__(self, uri: str) -> None:
        self.uri = uri

    def bind(self, context: Context) -> Self:
        bound, store = self.with_context(context), context.open_store(self.uri)
        if store.uri == context.store.uri or not store.can_commit:
            store.close()
            raise ConfigError(f"A copy of the history needs another directory or S3 prefix; found uri={self.uri}.")
        bound._source, bound._copy = History(context.catalog, context.workers), History(store, context.workers)
        return bound

    def __call__(self, entry: Entry) -> None:
        try:
            self._catch_up(entry)
        except RefitError as error:
            log.warning("%s was published, but not copied to %s: %s", entry.version, self.uri, error)

    def close(self) -> None:
        self._copy.catalog.close()

    def _catch_up(self, newest: Entry) -> None:
        there, floor = self._copy.newest(), self._source.log.refresh_floor()
        last = there.number if there else -1
        if last >= floor and (last > newest.number or there != self._source.log.entry(last)):
            raise ConflictError("it holds another history.")
        snapshots = set(self._source.snapshots()) - set(self._copy.snapshots())
        for number in sorted(number for number in snapshots if number >= max(floor, self._copy.log.floor)):
            self._send(keys.SNAPSHOTS, self._source.snapshot(number))
        for entry in reversed(list(self._source.entries(newest, last))):
            self._send(keys.LOG, entry)
        if last < floor - 1:  # it lacks what clean-up has since removed
            self._skip_to(floor, last)
        self._copy_hold()
        self._copy_pins(newest.number)

    def _skip_to(self, floor: int, last: int) -> None:
        """Go on after a gap that follows entry `last`. Milestones before it stay, and names mean what they do here."""
        self._copy_pins(last)
        milestones = [pin.entry for pin in self._copy.marks.pins() if pin.entry.number < floor]
        self._copy.log.raise_floor(floor, milestones, self._source.log.floor_mark().superseded)

    def _copy_hold(self) -> None:
        """Followers of the copy obey a rollback too. A hold that was set on the copy itself lasts until its release."""
        source = self._source.marks.read()

        def edit(there: Marked) -> Marked:
            if not (there.copied if there.hold else source.hold):
                return there
            return replace(there, hold=source.hold, held_after=source.held_after, copied=True)

        if source.time_s:
            self._copy.marks.change(edit)

    def _copy_pins(self, last: int) -> None:
        """Of the entries up to `last`. Pins that were set on the copy itself stay."""
        marks, floor = self._copy.marks, self._copy.log.floor
        wanted = {Pin(pin.entry, pin.only, copied=True) for pin in self._source.marks.pins()}
        there = {pin for pin in marks.pins() if pin.copied}
        for pin in wanted - there:
            if floor <= pin.entry.number <= last:
                marks.pin(pin)
        if there - wanted:
            marks.remove(there - wanted)

    def _send(self, folder: str, entry: Entry) -> None:
        """In the order of a commit: the entry comes after all that it refers to."""
        target, manifest = self._copy.catalog, self._source.manifest(entry)
        objects = [(self.context.store, key) for part in manifest.parts for key in part.objects]
        documents = (entry.manifest, manifest.layout, *manifest.files.values(), *manifest.copies.values())
        objects += [(self.context.catalog, key) for key in {document.key for document in documents}]
        self.context.workers.map_io(lambda place: self._transfer(*place), objects)
        self._copy.log.write(folder, entry)
        self._copy.complete(manifest, target)

    def _transfer(self, source: Store, key: str) -> None:
        size, target = source.size(check_key(key)), self._copy.catalog
        with suppress(MissingError):
            if target.size(key) == size:
                return
        data = self.context.spool().allocate(size)
        source.read_into(key, 0, data)
        target.put(key, [data])
