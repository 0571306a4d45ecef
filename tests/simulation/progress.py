"""Liveness. No new fault strikes and the permanent ones stay; then all who are left must reach the current version."""

from refit.stages.backends.control.connection import CALL_S
from tests.pipeline.recovery.world import is_data
from tests.simulation.generator import Generator
from tests.simulation.scheduler import scheduler
from tests.simulation.server import Server
from tests.simulation.services import ControlPlane, Operator
from tests.simulation.trainer import Trainer
from tests.simulation.world import TIMEOUT_S, TTL_S

_RETRY_S = TIMEOUT_S / 3  # more than a follower rests after a failure
_CATCH_UP_S = 60  # more than any back-off, and than the time for which a lost entry can go unnoticed
_HUNG_S = 3 * CALL_S  # a snapshot can queue behind three questions to a control plane that never answers


class Progress:
    def __init__(self, world, saboteur):
        self._world, self._truth, self._saboteur = world, world.truth, saboteur
        self._actors = [actor for actor in world.actors if not actor.gone]
        self._trainer, self._operator = scheduler.random.choice(self._all(Trainer)), self._all(Operator)[0]

    def _all(self, kind):
        return [actor for actor in self._actors if isinstance(actor, kind)]

    def demand(self):
        world, truth = self._world, self._truth
        world.calm = True
        world.tell("Progress is demanded.")
        self._recover()
        self._publish()
        if not truth.damaged:
            self._do(self._operator.clean, grace_s=0)
            milestones = sorted(world.milestones())
            milestones = scheduler.random.sample(milestones, min(len(milestones), 4))
            for number in [*list(self._operator.promised.values())[:1], *milestones]:
                self._read_marked(number)
        elif truth.hold is not None and not self._caught_up():  # no snapshot is made of an old version
            self._insist(self._operator.release)
        versions = 0
        while not self._caught_up():
            versions += 1
            stuck = versions > (world.every + 3 if truth.damaged else 0)
            world.demand(not stuck, f"generators cannot reach entry {truth.current}, after {versions} more versions")
            self._publish()
        self._await_servers()
        self._wait_as_the_trainer()
        world.note("progress demanded and made")
        if not truth.log_damaged and truth.hold is None and scheduler.random.random() < 0.15:
            self._lose_the_newest_delta()
        if not truth.damaged and scheduler.random.random() < 0.3:
            self._start_a_run_under_a_hold()
        if versions:
            world.note("progress needed a new whole copy")
        world.calm = False

    def _lose_the_newest_delta(self):
        """The documented bound: generators advance again within three versions of a recent loss."""
        self._do(self._trainer.restart)  # one whose snapshots have failed tries them more rarely
        self._publish()
        before = set(self._truth.store.objects)
        self._publish()
        if new := [key for key in self._truth.store.objects if is_data(key) and key not in before]:
            self._saboteur.destroy(new[0], "lost")
            for _ in range(3):
                self._publish()
            self._world.demand(self._caught_up(), f"three versions after the loss of {new[0]}, generators are stuck")
            self._world.note("progress within three versions of a loss")

    def _start_a_run_under_a_hold(self):
        """This is too rare by chance. The judges of the follower's and the trainer's calls know what to expect."""
        generator = self._all(Generator)[0]
        if self._do(self._operator.hold):
            self._do(generator.restart)
            self._do(generator.follow, lags=[0])
            self._do(self._trainer.restart)
            self._insist(self._trainer.publish, name=False)
            self._do(generator.take)
            if self._all(ControlPlane):
                self._do(self._trainer.wait)
            self._insist(self._operator.release)
            self._world.note("a run began under a hold")

    def _do(self, action, **arguments):
        action(**arguments)
        return action.__self__.finish()

    def _insist(self, action, tries=2, **arguments):
        done = any(self._do(action, **arguments) for _ in range(tries))
        self._world.demand(done, f"{action.__self__.name} cannot {action.__name__}: {action.__self__.outcomes}")

    def _recover(self):
        """Wait out freezes and calls, and start again what is dead but not gone."""
        thawed = max(process.frozen_until for actor in self._actors for process in actor.processes)
        scheduler.sleep(max(thawed - scheduler.now, 0) + 1)
        for actor in self._actors:
            if not actor.broken:
                actor.finish()
            if actor.broken:
                self._do(actor.restart)
        scheduler.sleep(max(0, *(actor.troubled_until - scheduler.now for actor in self._actors)))
        for trainer in self._all(Trainer):
            if trainer.futures or trainer.staged:
                self._do(trainer.collect if trainer.futures else trainer.discard)
        for server in self._all(Server):
            if server.unfollowed:
                server.restart_follower()
            if server.server.sleeping:
                self._do(server.wake)
        if self._truth.hold is not None and "hold" not in self._operator.promised:  # its command failed half way
            self._insist(self._operator.release)

    def _publish(self):
        """A publisher fails at most twice: to tell of a forgotten step, and of what was committed behind its back."""
        self._insist(self._trainer.publish, tries=3, name=False)
        if self._truth.hold_may_be_outdated:  # on-policy followers refuse it
            self._insist(self._operator.release)
        hung = any(own.gone and not own.broken for own in self._world.actors if isinstance(own, ControlPlane))
        scheduler.sleep(0.01 + hung * _HUNG_S)  # for its snapshot

    def _read_marked(self, number):
        generator = self._all(Generator)[0]
        if not generator.followers:
            self._insist(generator.sync_exactly, tries=1, number=number)

    def _caught_up(self):
        return all(self._catches_up(generator) for generator in self._all(Generator))

    def _catches_up(self, generator):
        """A follower must first notice, and may tell of an old failure. A lost entry may also go unnoticed a while."""
        began, nap_s = scheduler.now, 0.1
        while not generator.holds(self._truth.current):
            if scheduler.now > began + _CATCH_UP_S:
                return False
            retried = not generator.followers or scheduler.now > began + _RETRY_S
            failed = not self._do(generator.take if generator.followers else generator.sync)
            if failed and retried and (not generator.followers or generator.met_damage(generator.outcomes[0])):
                return False
            if not generator.holds(self._truth.current):
                scheduler.sleep(nap_s := 3 * nap_s)
        return True

    def _await_servers(self):
        """A server may hold other weights than the generators, and so need an object that they did not."""
        for server in self._all(Server):
            for _ in range(self._world.every + 3 if self._truth.damaged else 1):
                if self._is_served(server):
                    break
                if self._truth.hold is not None and self._truth.damaged:
                    self._insist(self._operator.release)
                self._publish()
            else:
                self._world.demand(False, f"the server is not ready at entry {self._truth.current}")

    def _is_served(self, server):
        name, deadline = self._truth.labels[self._truth.current], scheduler.now + _CATCH_UP_S
        while scheduler.now < deadline:
            if server.serves(name) and not server.server.paused and self._do(server.probe) and not server.outcomes[0]:
                return True
            scheduler.sleep(0.5)
        return False

    def _wait_as_the_trainer(self):
        """`publisher.wait` must return, even though some generators are dead."""
        if self._all(ControlPlane) and self._caught_up():
            self._insist(self._trainer.wait, tries=1, seconds=TTL_S + TIMEOUT_S)
