"""The control plane, the relays, and an operator at a terminal."""

import math
from functools import partial

import refit
from refit.pipeline.history.retention import Retention
from refit.pipeline.publishing import rollback
from refit.stages.backends.control.server import Server
from refit.stages.backends.relay.server import Relay
from refit.stages.backends.relay.store import ReadThroughStore
from tests.simulation.actor import Actor
from tests.simulation.world import CONTROL, RELAYS, TIMEOUT_S


class ControlPlane(Actor):
    role = "control plane"

    def actions(self):
        return {}

    def restart(self):
        """With none of its state."""
        self.launch()
        self.call("start", lambda _: Server(CONTROL))


class RelayHost(Actor):
    """Its name is its address. The second relay reads through the first."""

    role, frailty = "relay", 0.05

    def actions(self):
        return {}

    def restart(self):
        world, upstream = self.world, RELAYS[0] if self.name != RELAYS[0] else None

        def start(_):
            store = ReadThroughStore(
                world.store(self), world.folder / self.name, 1 << 20, upstream, timeout_s=TIMEOUT_S
            )
            Relay(store, self.name, interval_s=0.5, timeout_s=TIMEOUT_S)

        self.launch()
        self.call("start", start)


class Operator(Actor):
    """Each command opens the history anew. What it was told is held or pinned is `promised` to stay."""

    role, frailty = "operator", 1

    def __init__(self, world, name):
        super().__init__(world, name)
        self.promised = {}  # "hold", or a pinned entry's number -> that number
        self._marked_below = set()
        self._kept_alone, self._given_up = set(), set()  # entries that it pinned with only=true, and that it unpinned

    def milestones(self):
        every = self.world.keep_every
        regular = {number for number in self.truth.log if every and number and number % every == 0}
        return (self._kept_alone | self.truth.finished | regular) - self._given_up

    def actions(self):
        if self.truth.newest is None:
            return {}
        actions = {self.hold: 0.5, self.pin: 0.4, self.pin_only: 0.15, self.clean: 0.8}
        unpinning = sum(0.05 if only else 1.5 for only in self.truth.pins.values())
        return actions | {self.release: 2 * (self.truth.hold is not None), self.unpin: unpinning}

    def restart(self):
        self.launch()

    def check(self):
        """A milestone below the floor can be marked too. `Progress` reads such ones."""
        above = set(self.promised.values()) - self._marked_below
        self.world.demand(min(above, default=math.inf) >= self.truth.floor, "a mark was cleaned away")

    def _command(self, action, work, judge=None, about=""):
        def run(_):
            session = self.world.session("subscriber", self)
            try:
                return work(session)
            finally:
                session.close()

        def refused(error):
            """The version may be gone; clean-up gives way to a new mark, and waits while it cannot see leases."""
            blind = action == "gc" and "being read" in str(error)
            return isinstance(error, refit.MissingError | refit.ConflictError) or blind or self.met_damage(error)

        self.call(action, run, judge, refused, about)

    def _mark(self, action, mark, promise, replaces_pin=False):
        truth = self.truth
        number = self.random.choice(list(truth.log)[-(self.world.keep or 8) - 1 :])
        name = f"{truth.log[number][0]}@{number}"

        def judge(entry):
            marked = number in ([truth.hold] if action == "rollback" else truth.pins)
            self.world.demand(marked and entry.number == number, f"the {action} of {name} is not in the store")
            if number < truth.floor:
                self._marked_below.add(number)
            promise(number)

        if replaces_pin:
            self.promised.pop(number, None)
        self._command(action, lambda session: mark(session.history, name), judge, name)

    def hold(self):
        self.promised.pop("hold", None)
        self.truth.rollback_asked_after = self.truth.newest
        self._mark("rollback", rollback.hold, lambda number: self.promised.update(hold=number))

    def pin(self):
        self._mark("pin", rollback.pin, lambda number: self.promised.update({number: number}))

    def pin_only(self):
        self._mark("pin only", partial(rollback.pin, only=True), self._kept_alone.add, replaces_pin=True)

    def release(self):
        def judge(_):
            self.world.demand(self.truth.hold is None, "the hold is still there")

        self.promised.pop("hold", None)
        self._command("release", lambda session: rollback.release(session.history), judge)

    def unpin(self):
        pins = self.truth.pins
        [number] = self.random.choices(list(pins), [0.05 if only else 1.5 for only in pins.values()])
        name = f"{self.truth.log[number][0]}@{number}"
        self.promised.pop(number, None)
        self._given_up.add(number)
        self._command("unpin", lambda session: rollback.unpin(session.history, name), about=name)

    def clean(self, grace_s=3600):
        dry_run = self.random.random() < 0.2

        def work(session):
            context, leased = session.context, session.announcer.leased()
            self.read_only = dry_run or self.world.keep is None
            try:
                retention = Retention(self.world.keep, grace_s, self.world.keep_every)
                return retention.clean(session.history, context.store, leased, dry_run, context.checksums)
            finally:
                self.read_only = False

        self._command("gc", work, about=dry_run)
