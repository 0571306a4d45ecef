"""What all actors share: processes that can die or freeze, and calls that run beside everyone else's."""

import math

import refit
from tests.simulation.network import RankStore
from tests.simulation.scheduler import Process, scheduler


class Actor:
    """`actions` gives what it can do now, each with its weight. An action starts a call, and does not wait for it."""

    role, read_only = "", False
    frailty = 0.2  # the share of the crashes meant for it that it gets, as starting again takes time

    def __init__(self, world, name):
        self.world, self.truth, self.name, self.random = world, world.truth, name, scheduler.random
        self.processes, self.calls, self.gone = [], [], False  # one that is gone is never started again
        self.troubled_until = -math.inf  # a call that begins before this may fail
        self.relay = self.cache_dir = None
        self.outcomes = None  # of the last call: each rank's result or error

    @property
    def busy(self):
        return any(not task.done for task in self.calls)

    @property
    def broken(self):
        return not self.processes or any(process.dead for process in self.processes)

    def actions(self):
        raise NotImplementedError

    def restart(self):
        raise NotImplementedError

    def check(self):
        """Called after every step, whatever the actor is in the middle of."""

    def trouble(self, seconds=0):
        self.troubled_until = max(self.troubled_until, scheduler.now + seconds)

    def kill(self, *processes):
        """Those given, or else all."""
        self.trouble()
        for process in processes or self.processes:
            process.kill()

    def freeze(self, seconds):
        self.random.choice(self.processes).frozen_until = scheduler.now + seconds
        self.trouble(seconds)

    def launch(self, size=1):
        """New processes in place of the old. Gives each one's group."""
        for process in self.processes:
            process.kill()
        self.processes = [Process(f"{self.name}.{rank}") for rank in range(size)]
        store = RankStore("", host=self.processes[0])
        return [refit.Group(store, rank, size) for rank in range(size)]

    def choose_sources(self):
        world = self.world
        self.relay = self.random.choice([None, *world.relays])
        self.cache_dir = self.random.choice([None, world.folder / "host"]) if world.has_cache else None

    def call(self, action, work, judge=None, allowed=lambda error: False, about="", began=None, together=True):
        """Start `work(rank)` on every rank, as one step. `judge` gets the leader's result, if all ranks have one.

        An error must be one of ours, and either `allowed` or the effect of a fault on this actor since the call
        `began`. If the ranks act `together`, all must get it.
        """
        world, began, processes, outcomes = self.world, began or scheduler.now, self.processes, {}

        def run(rank):
            try:
                outcomes[rank] = work(rank)
            except refit.RefitError as error:
                outcomes[rank] = error
            if len(outcomes) == len(processes) and not any(process.dead for process in processes):
                end([outcomes[rank] for rank in range(len(processes))])

        def end(results):
            self.outcomes, errors = results, [own for own in results if isinstance(own, refit.RefitError)]
            if errors:
                world.note(f"{self.role} call failed: {type(errors[0]).__name__}", self.name, action, results)
                agreed = len(errors) == len(results) or not together
                world.demand(agreed, f"{self.name}: {action} failed on only some ranks: {results}")
                excused = began <= self.troubled_until or allowed(errors[0])
                world.demand(excused, f"{self.name}: {action} failed for no reason: {errors[0]!r}")
            elif judge:
                judge(results[0])
            world.check()

        self.outcomes = None
        world.step(f"{self.role}: {action}", self.name, about)
        if len(processes) > 1:
            world.notes[f"{self.role} call on several ranks"] += 1
        self.calls = [scheduler.spawn(lambda rank=rank: run(rank), own) for rank, own in enumerate(processes)]

    def finish(self, seconds=120):
        """Wait for the call under way, since every wait has a deadline. Gives whether it succeeded."""
        self.world.demand(all(task.join(seconds) for task in self.calls), f"{self.name} hangs")
        return bool(self.outcomes) and not isinstance(self.outcomes[0], refit.RefitError)

    def met_damage(self, error):
        return bool(self.truth.damaged) and isinstance(error, refit.MissingError | refit.IntegrityError)
