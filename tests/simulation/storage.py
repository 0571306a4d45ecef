"""The store, each process's faulty line to it, and the truth: what is seen from outside to have reached it."""

import json
import re
from collections import defaultdict

import refit
from refit.pipeline.history import keys
from refit.pipeline.history.log import MARKS, PINS
from tests.faults import Crash
from tests.pipeline.recovery.memory_store import MemoryStore
from tests.simulation.model import SEED, is_finite
from tests.simulation.scheduler import scheduler

THEIRS = {"notes.txt": b"mine", "v1/README.md": b"mine too", "_refit/data/keep.bin": b"and this"}
MISHAPS = ("error", "error", "outage", "crash", "stall")


def _numbered(name):
    """The text and the number of a name such as `step-7`."""
    text, digits = re.fullmatch(r"(\D*)(\d*)", name).groups()
    return text, int(digits or 0)


def is_lower(name, other):
    return _numbered(name)[0] == _numbered(other)[0] and _numbered(name)[1] < _numbered(other)[1]


class Truth:
    """A version's weights are what its trainer held at the step that its log entry names.

    Runs, and what each name means, are worked out from what the trainers did, and not from what the product stored.
    """

    def __init__(self, world):
        self._world, self.store = world, MemoryStore()
        self.store.objects.update(THEIRS)
        self.steps = [SEED]  # the weights of every step that a trainer tried to publish
        self.log = {}  # number -> name and step
        self.committed = set()  # every name and step, as the number of a lost entry can be taken again
        self.named = defaultdict(list)  # name -> all the weights that were published under it
        self.newest, self.floor, self.hold, self.held_after = None, 0, None, None
        self.rollback_asked_after = self.hold_asked_after = None  # the newest entry when those commands began
        self.start, self.run_first, self._run_names = None, None, []  # which start of a trainer wrote the newest entry
        self.meanings = [{}]  # name -> the entry that trainers mean by it, after each commit
        self.labels = {}  # number -> the label that the product gave it
        self.finished = set()  # the last entries of runs of several versions whose trainers closed their publishers
        self.heads = [(None, None)]  # `newest` and `hold`, after each change
        self.damaged = set()  # the keys of objects that were lost or corrupted, for good
        self.log_damaged = False

    @property
    def current(self):
        return self.newest if self.hold is None else self.hold

    @property
    def pins(self):
        """The entries that are pinned, each with whether it is a milestone: one that keeps no later versions."""
        return {
            int(key[len(PINS) :][:12]): "-only" in key for key in sorted(self.store.objects) if key.startswith(PINS)
        }

    @property
    def hold_is_outdated(self):
        return self.hold is not None and self.held_after < self.run_first

    @property
    def hold_may_be_outdated(self):
        """A rollback that was under way when a run began may count as either before or after that."""
        return self.hold is not None and self.hold_asked_after < self.run_first

    def meant_since(self, moment, name):
        """The entries that `name` has meant since `meanings` was `moment` long."""
        return {meaning[name] for meaning in self.meanings[moment - 1 :] if name in meaning}

    def may_be_superseded(self, number):
        name = self.log[number][0]
        return any(later > number and is_lower(other, name) for later, (other, _) in self.log.items())

    def currents_since(self, moment):
        """The entries that a reader can have taken for current, if it began when `heads` was `moment` long."""
        newest, holds = zip(*self.heads[moment - 1 :], strict=True)
        return {*holds, *newest} if None in holds else set(holds)

    def words(self, number):
        return self.steps[self.log[number][1]]

    def created(self, key):
        if key.startswith(keys.FLOORS):
            self._raise_floor(keys.number_in(keys.FLOORS, key))
        elif key.startswith(keys.SNAPSHOTS):
            self._world.note("snapshot written")
        elif key.startswith(keys.LOG):
            self._commit(json.loads(self.store.objects[key]))
        elif key.startswith(MARKS):
            marked = json.loads(self.store.objects[key])
            self.hold, self.held_after = (marked["hold"] or {}).get("number"), self.newest
            self.hold_asked_after = self.rollback_asked_after
            self.heads.append((self.newest, self.hold))

    def _raise_floor(self, floor):
        self._world.demand(self._world.keep is not None, "clean-up ran without retention.keep")
        self._world.demand(
            floor <= max(self.floor, self.newest - self._world.keep + 1), "clean-up took a version that is to be kept"
        )
        self.floor = max(self.floor, floor)
        self._world.note("floor raised")

    def _commit(self, entry):
        number, step = entry["number"], entry.get("metadata", {}).get("step", 0)
        if number < self.floor:
            return self._world.note("stale entry")
        follows = number <= 1 if self.newest is None else number == self.newest + 1
        self._world.demand(follows or self.log_damaged, "the history forked")
        self._world.demand(is_finite(self.steps[step]), "weights that are not finite were published")
        self._follow_names(entry)
        self.log[number], self.newest = (entry["version"], step), max(number, self.newest or 0)
        self.committed.add(self.log[number])
        self.named[entry["version"]].append(self.steps[step])
        self.heads.append((self.newest, self.hold))
        self._world.note("version committed")

    def _follow_names(self, entry):
        name, number, start = entry["version"], entry["number"], entry.get("metadata", {}).get("start")
        if start != self.start:
            kept = self.newest not in self.finished or self.newest in self.pins or self.log_damaged
            self._world.demand(kept, f"a run follows the finished run's entry {self.newest}, which is no milestone")
            self.start, self.run_first, self._run_names = start, number, []
        meaning = self.meanings[-1]
        if name in self.named or not any(is_lower(name, earlier) for earlier in self._run_names):
            meaning = {other: place for other, place in meaning.items() if not is_lower(name, other)}
        if len(meaning) < len(self.meanings[-1]):
            self._world.note("versions superseded")
        self.meanings.append(meaning | {name: number})
        self._run_names.append(name)
        label = f"{name}@{number}" if entry.get("repeated") else name
        self._world.demand(label not in self.labels.values() or self.log_damaged, f"the label {label} was used before")
        self.labels[number] = label

    def labelled(self, label):
        """The one set of weights that a label or a unique name stands for; with a damaged log, any of that name."""
        if self.log_damaged:
            return self.named[label.partition("@")[0]]
        return [self.words(n) for n, (name, _) in self.log.items() if label in (self.labels[n], f"{name}@{n}")]


class Line:
    """The faults of one process's `FaultyStore`. Any call may be slow, so that other processes overtake it."""

    def __init__(self, world, actor):
        self._world, self._actor, self._process = world, actor, scheduler.current.process
        self._down_until = 0.0

    def run(self, call, effect):
        truth = self._world.truth
        scheduler.check_alive()
        scheduler.now += 1e-5
        self._pass(call, "before")
        if scheduler.now < self._down_until:
            self._actor.trouble()
            raise refit.StoreError(f"The store is down at {call.method} {call.key}.")
        if call.method == "delete":
            self._world.demand(not self._actor.read_only, "a dry run deleted something")
            self._world.demand(self._world.keep or not call.key.startswith(keys.LOG), "an entry was deleted")
            self._world.demand(call.key not in THEIRS, f"the user's {call.key} was deleted")
        new = call.method == "put" and call.key not in truth.store.objects
        result = effect()
        if new:
            truth.created(call.key)
        self._pass(call, "after")
        return result

    def _pass(self, call, when):
        world, luck = self._world, scheduler.random.random()
        if world.calm or luck > world.slowness:
            return
        if luck > world.hazard * (1 if call.method == "get" else 2):  # most calls are looks at the log
            return scheduler.sleep(scheduler.random.expovariate(20))
        mishap = scheduler.random.choice(MISHAPS)
        if mishap == "crash" and scheduler.random.random() > self._actor.frailty:
            mishap = "error"
        self._actor.trouble()
        world.step(f"fault: store call {mishap}", self._process.name, when, call)
        world.note(f"struck {when} {call.method}")
        if mishap == "stall":
            self._actor.trouble(seconds := scheduler.random.choice([0.3, 0.3, 1, 3]))
            return scheduler.sleep(seconds)
        if mishap == "crash":
            self._actor.kill(self._process)
            raise Crash
        if mishap == "outage":
            self._down_until = scheduler.now + scheduler.random.expovariate(4)
            self._actor.trouble(self._down_until - scheduler.now)
        raise refit.StoreError(f"The store failed {when} {call.method} {call.key}.")
