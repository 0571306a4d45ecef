"""A trainer of one to three ranks."""

import refit
from refit.pipeline.history.retention import Retention
from refit.pipeline.publishing.chain import Snapshots
from tests.simulation.actor import Actor
from tests.simulation.model import SEED, Part
from tests.simulation.scheduler import scheduler


def _own(handles, rank, pop=False):
    """Staging can fail on one rank alone. That rank goes on to its next step, and the others' commit must fail."""
    if rank not in handles:
        raise refit.ConflictError("This rank has nothing staged.")
    return handles.pop(rank) if pop else handles[rank]


class Trainer(Actor):
    role = "trainer"

    def actions(self):
        if self.staged:
            return {self.publish_staged: 8, self.discard: 1}
        if self.futures:
            return {self.collect: 10}
        waiting = {self.wait: 0.3, self.ask_lags: 2} if self.world.has_control and self.published else {}
        return {self.publish: 3, self.stage: 3, self.publish_async: 1, self.restart: 0.05} | waiting

    def restart(self):
        """From the weights of any earlier step, and maybe with other ranks and another layout."""
        world, choice = self.world, self.random.choice
        size, by_column = choice([1] * 6 + [2, 2, 3]), choice(["out", None])
        settings = {"chunk_bytes": choice([64, 256, 256, 256]), "workers": choice([0, 1])}  # 1: snapshots on a thread
        groups, self.words = self.launch(size), choice(self.truth.steps[-20:]).copy()
        self.parts = [Part(self.words, world.mixed, rank, size, by_column) for rank in range(size)]
        self.publishers, self.staged, self.futures, self.published = {}, {}, {}, False

        def start(rank):
            session = world.session("publisher", self, groups[rank], **settings)
            snapshots = Snapshots(session.uploader.snapshots, world.every)
            self.publishers[rank] = refit.Publisher(world.graph, session, Retention(world.keep), snapshots)

        self.call("start", start, about=(size, settings))

    def _train(self, name):
        """Gives the arguments of a rank's call."""
        for place in self.random.sample(range(len(SEED)), self.random.choice([0, 1, 1, 2, 5, 100])):
            self.words[place] ^= self.random.randrange(1, 1 << 15)
        for part in self.parts:
            part.load(self.words)
        self.step = len(self.truth.steps)
        self.truth.steps.append(self.words.copy())
        name = self.random.choice([None] * 14 + ["best", "v2"]) if name else None
        return lambda rank: {"weights": self.parts[rank].shards, "version": name, "metadata": {"step": self.step}}

    def _publishing(self, action, work, began=None):
        def judge(report):
            self.published = True
            told = report.version, self.step
            self.world.demand(told in self.truth.committed, f"{self.name} reported {told}, which is not in the log")

        self.call(action, work, judge, self._may_fail, began=began)

    def _may_fail(self, error):
        """It can lose to the other trainer or to its own lost commit, or give a name that a format cannot repeat."""
        return isinstance(error, refit.ConflictError) or (self.truth.log_damaged and self.met_damage(error))

    def publish(self, name=True):
        arguments = self._train(name)
        self._publishing("publish", lambda rank: self.publishers[rank].publish(**arguments(rank)))

    def _begin(self, method, handles):
        arguments = self._train(name=True)

        self.began = scheduler.now

        def work(rank):
            handles[rank] = getattr(self.publishers[rank], method)(**arguments(rank))
            self.parts[rank].memory += 1  # the trainer goes on at once

        self.call(method, work, allowed=self._may_fail, together=False)

    def stage(self):
        self._begin("stage", self.staged)

    def publish_async(self):
        self._begin("publish_async", self.futures)

    def collect(self):
        self._publishing("await publish_async", lambda rank: _own(self.futures, rank, pop=True).result(), self.began)

    def publish_staged(self):
        def work(rank):
            staged = _own(self.staged, rank)
            try:
                report = staged.publish()
            except refit.ConflictError:
                del self.staged[rank]
                raise
            del self.staged[rank]
            return report

        self._publishing("publish what is staged", work, self.began if len(self.staged) < len(self.parts) else None)

    def discard(self):
        self.call("discard", lambda rank: rank in self.staged and self.staged.pop(rank).discard())

    def wait(self, seconds=0.2):
        def late(error):
            return isinstance(error, refit.DeadlineError) or self.met_damage(error)

        self.call("wait for generators", lambda rank: self.publishers[rank].wait(timeout_s=seconds), allowed=late)

    def ask_lags(self):
        def judge(lags):
            unknown = [lag for lag in lags if lag.version and lag.version not in self.truth.named]
            self.world.demand(not unknown, f"the control plane tells of versions that do not exist: {unknown}")

        self.call("ask for lags", lambda rank: self.publishers[rank].generators(), judge)
