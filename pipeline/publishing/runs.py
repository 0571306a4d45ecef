"""A publisher's run in its history: where it begins, how its names stand to earlier ones, and how it ends."""

import logging
import time
from dataclasses import replace
from datetime import timedelta

from refit.pipeline.errors import RefitError
from refit.pipeline.history import keys
from refit.pipeline.history.format import Draft, Entry, TrainerRun
from refit.pipeline.history.history import History
from refit.pipeline.history.log import REMOVED_NAMES, Pin

log = logging.getLogger("refit")


class RunRecorder:
    """Runs on the leader. A new run begins whenever the entry before is not this publisher's."""

    def __init__(self, history: History, trainer: str, stores_weights: bool) -> None:
        self._history, self._trainer, self._stores_weights = history, trainer, stores_weights
        self._run: TrainerRun | None = None
        self._highest: dict[tuple[str, ...], str] = {}  # by series, this run's last name that was in order
        self._names: set[str] | None = None  # that the history has used; read when a name is first given
        self._names_complete = False
        self._cleaned = False  # whether clean-up had removed any by then; it does not list the names `vN`
        self._taken_over: Entry | None = None

    def recorded(self, draft: Draft, tip: Entry | None, counter: int, seeding: bool) -> Draft:
        """`draft`, which follows `tip`, with its run. No name over `v{counter}` is in use. A retry gets the same."""
        if tip and tip.run and tip.run == self._run:
            if self._names is not None:
                self._names.add(tip.version)
            if not tip.out_of_order:
                self._highest[keys.series_and_place(tip.version)[0]] = tip.version
        else:
            if tip and tip != self._taken_over:
                self._take_over(tip)
            first = 0 if seeding else draft.number
            self._run = TrainerRun(first=first, first_version=draft.version, trainer=self._trainer, time_s=draft.time_s)
            self._highest, self._names = {}, None
        if (keys.counter_in(draft.version) or 0) > counter:
            return replace(draft, run=self._run)
        repeated = self._was_used(draft.version, tip, self._run)
        highest = self._highest.get(keys.series_and_place(draft.version)[0], draft.version)
        out_of_order = not repeated and keys.comes_after(highest, draft.version)
        return replace(draft, run=self._run, repeated=repeated, out_of_order=out_of_order)

    def _was_used(self, name: str, tip: Entry | None, run: TrainerRun) -> bool:
        """True also if clean-up has removed too many names to tell."""
        if self._names is None:
            history = self._history
            kept = [entry.version for entry in history.entries(tip)] if tip else []
            self._cleaned, removed = history.log.refresh_floor() > 0, history.log.floor_mark().removed
            self._names, self._names_complete = {*removed, *kept}, len(removed) < REMOVED_NAMES or run.first <= 1
        return name in self._names or (not self._names_complete if keys.counter_in(name) is None else self._cleaned)

    def _take_over(self, last: Entry) -> None:
        """Say whose history this was, and keep that run's result from this one's clean-up."""
        history, run = self._history, last.run
        whose = f"the run of {run.trainer!r}" if run else "a run of release 0.1"
        ago = timedelta(seconds=round(max(time.time() - last.time_s, 0)))
        found = f"Taking over {history.uri} from {whose}, which published {last.version} {ago} ago"
        if ended := history.log.has(keys.ENDED, last):
            log.info("%s and ended.", found)
        else:
            state = "has not ended normally" if run else "could not record its end"
            log.warning("%s and %s. If it is still running, give this job another uri.", found, state)
        # A run of 0.1 may have ended. A run of one version, as `refit publish` makes, is no experiment.
        if (ended or not run) and last.number > max(run.first if run else 0, 1) and self._stores_weights:
            history.marks.pin(Pin(last, only=True))
            log.info("That version is pinned, until `refit pin remove=true` names it.")
        self._taken_over = last

    def finish(self, last: Entry) -> None:
        """Record that the run has ended normally with `last`, if that is its entry and is still in the log."""
        try:
            if last.run and last.run == self._run and self._history.log.has(keys.LOG, last):
                self._history.log.write(keys.ENDED, last)
        except RefitError as error:
            log.warning("The end of this run was not recorded, so a later run may clean up %s: %s", last.version, error)
