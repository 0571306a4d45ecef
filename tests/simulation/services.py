"""The control plane, the relays, and an operator at a terminal."""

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
        self.promised = {}  # "hold", or a pinned name -> its entry's number

    def actions(self):
        if self.truth.newest is None:
            return {}
        actions = {self.hold: 0.5, self.pin: 0.4, self.clean: 0.8}
        return actions | {self.release: 2 * (self.truth.hold is not None), self.unpin: 1.5 * len(self.truth.pins)}

    def restart(self):
        self.launch()

    def check(self):
        self.world.demand(all(own >= self.truth.floor for own in self.promised.values()), "a mark was cleaned away")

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

    def _mark(self, action, mark):
        truth = self.truth
        name = truth.log[self.random.choice(list(truth.log)[-(self.world.keep or 8) - 1 :])][0]
        key = "hold" if action == "rollback" else name

        def judge(entry):
            self.promised[key] = entry.number
            marked = entry.number in ([truth.hold] if key == "hold" else truth.pins)
            self.world.demand(marked and entry.version == name, f"the {action} of {name} is not in the store")

        self.promised.pop(key, None)
        self._command(action, lambda session: mark(session.history, name), judge, name)

    def hold(self):
        self._mark("rollback", rollback.hold)

    def pin(self):
        self._mark("pin", rollback.pin)

    def release(self):
        def judge(_):
            self.world.demand(self.truth.hold is None, "the hold is still there")

        self.promised.pop("hold", None)
        self._command("release", lambda session: rollback.release(session.history), judge)

    def unpin(self):
        name = self.truth.log[self.random.choice(self.truth.pins)][0]
        self.promised.pop(name, None)
        self._command("unpin", lambda session: rollback.unpin(session.history, name), about=name)

    def clean(self, grace_s=3600):
        dry_run = self.random.random() < 0.2

        def work(session):
            context, leased = session.context, session.announcer.leased()
            self.read_only = dry_run or self.world.keep is None
            try:
                retention = Retention(self.world.keep, grace_s)
                return retention.clean(session.history, context.store, leased, dry_run, context.checksums)
            finally:
                self.read_only = False

        self._command("gc", work, about=dry_run)
