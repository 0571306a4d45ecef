"""A trainer of one to three ranks."""

import refit
from refit.pipeline.history.retention import Retention
from refit.pipeline.publishing.chain import Snapshots
from tests.simulation.actor import Actor
from tests.simulation.model import NAN, PLACES, SEED, Part, is_finite
from tests.simulation.scheduler import scheduler
from tests.simulation.world import TIMEOUT_S, TTL_S


def _own(handles, rank, pop=False):
    """Staging can fail on one rank alone. That rank goes on to its next step, and the others' commit must fail."""
    if rank not in handles:
        raise refit.ConflictError("This rank has nothing staged.")
    return handles.pop(rank) if pop else handles[rank]


class Trainer(Actor):
    role = "trainer"
    count = 0  # its own number for its last step, by which it may name versions

    def actions(self):
        if self.staged:
            return {self.publish_staged: 8, self.discard: 1}
        if self.futures:
            return {self.collect: 7, self.forget: 3}
        waiting = {self.wait: 0.3, self.ask_lags: 2} if self.world.has_control and self.published else {}
        rare = {self.restart: 0.05, self.end_run: 0.05, self.go_back: 0.04, self.diverge: 0.25}
        return {self.publish: 3, self.stage: 3, self.publish_async: 1.5} | rare | waiting

    def restart(self):
        """From the weights of any earlier step, and maybe with other ranks and another layout."""
        world, choice = self.world, self.random.choice
        size, by_column = choice([1] * 6 + [2, 2, 3]), choice(["out", None])
        settings = {"chunk_bytes": choice([64, 256, 256, 256]), "workers": choice([0, 1])}  # 1: snapshots on a thread
        groups, self.words = self.launch(size), choice(list(filter(is_finite, self.truth.steps[-20:]))).copy()
        self.count = choice([0, max(self.count - self.random.randrange(6), 0), self.count])
        self.start, self.names_steps = f"{self.name} at {scheduler.now}", choice([False, True])
        self.forgotten = None  # the step whose `publish_async` it did not ask about
        self.parts = [Part(self.words, world.mixed, rank, size, by_column) for rank in range(size)]
        self.publishers, self.staged, self.futures, self.published = {}, {}, {}, False

        def start(rank):
            session = world.session("publisher", self, groups[rank], **settings)
            retention = Retention(world.keep, keep_every=world.keep_every)
            snapshots = Snapshots(session.uploader.snapshots, world.every)
            self.publishers[rank] = refit.Publisher(world.graph, session, retention, snapshots)

        self.call("start", start, about=(size, settings))

    def _train(self, name, diverged=False):
        """Gives the arguments of a rank's call."""
        for place in self.random.sample(range(len(SEED)), self.random.choice([0, 1, 1, 2, 5, 100])):
            self.words[place] = (self.words[place] ^ self.random.randrange(1, 1 << 15)) & ~0x4000  # so it is finite
        words = self.words.copy()
        if diverged:
            words[PLACES["embed"][0, 0]] = NAN
        for part in self.parts:
            part.load(words)
        self.step = len(self.truth.steps)
        self.truth.steps.append(words)
        self.count += 1
        usual = f"step-{self.count}" if self.names_steps else None
        name = self.random.choice([usual] * 14 + ["best", "v2"]) if name else None
        metadata = {"step": self.step, "start": self.start}
        return lambda rank: {"weights": self.parts[rank].shards, "version": name, "metadata": metadata}

    def _next_call(self, action, work, judge=None, allowed=lambda error: False, began=None, **more):
        """A call that must not succeed if a step was lost, and the trainer has not been told."""
        forgotten, self.forgotten = self.forgotten, None

        def attempt(rank):
            try:
                return work(rank)
            except refit.DeadlineError as error:
                if "still being published" in str(error):  # so its outcome is for a later call to tell
                    self.forgotten = forgotten
                raise

        def judged(result):
            if forgotten is not None:
                committed = any(step == forgotten for _, step in self.truth.committed)
                self.world.demand(committed, f"{self.name}: {action} succeeded, and nobody was told of a lost step")
                self.world.note("a forgotten publish_async had succeeded")
            if judge:
                judge(result)

        def excused(error):
            if "still being published" in str(error):  # with no workers it also waits for the control plane
                planes = [actor for actor in self.world.actors if actor.role == "control plane"]
                return any(plane.troubled_until >= self.forgotten_at for plane in planes)
            return allowed(error) or (forgotten is not None and self._may_fail(error))

        self.call(action, attempt, judged, excused, began=began if forgotten is None else self.forgotten_at, **more)

    def _publishing(self, action, work, began=None):
        def judge(report):
            self.published, self.last_published = True, self.step
            told = report.version, self.step
            self.world.demand(told in self.truth.committed, f"{self.name} reported {told}, which is not in the log")

        self._next_call(action, work, judge, self._may_fail, began)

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

        self._next_call(method, work, allowed=self._may_fail, together=False)

    def stage(self):
        self._begin("stage", self.staged)

    def publish_async(self):
        self._begin("publish_async", self.futures)

    def collect(self):
        self._publishing("await publish_async", lambda rank: _own(self.futures, rank, pop=True).result(), self.began)

    def forget(self):
        """Go on without a look at the future. A rank that has none was told of the failure, and tells the others."""
        if len(self.futures) < len(self.parts):
            return self.collect()
        self.forgotten, self.forgotten_at, self.futures = self.step, self.began, {}
        self.world.step("trainer: forget publish_async", self.name)

    def go_back(self):
        """As after a loss spike, in the same process."""
        self.count = max(self.count - self.random.randrange(1, 6), 0)
        self.world.step("trainer: go back", self.name)

    def diverge(self):
        arguments = self._train(name=True, diverged=True)

        def refused(error):
            return "NaN" in str(error) or self._may_fail(error)

        self._next_call("publish NaN", lambda rank: self.publishers[rank].publish(**arguments(rank)), allowed=refused)

    def end_run(self):
        truth, began, processes = self.truth, scheduler.now, self.processes
        last = truth.newest if truth.start == self.start and self.outcomes else None
        succeeded = (
            last is not None and truth.log[last][1] == self.step and isinstance(self.outcomes[0], refit.PublishReport)
        )

        def judge(_):
            if succeeded and began > self.troubled_until and truth.newest == last > max(truth.run_first, 1):
                truth.finished.add(last)
                self.world.note("run finished")

        def work(rank):
            try:
                self.publishers[rank].close()
            finally:
                self.closed = processes

        self._next_call("close", work, judge, together=False)

    @property
    def broken(self):
        return super().broken or (getattr(self, "closed", None) is self.processes and not self.busy)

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
        truth, moment = self.truth, len(self.truth.heads)
        outdated_hold = truth.hold if truth.hold_is_outdated and truth.start == self.start else None
        quorum = None if self.world.calm else self.random.choice([None, 1, 2])

        def judge(names):
            mine = [number for number, (_, step) in truth.log.items() if step == self.last_published]
            holds = {hold for _, hold in truth.heads[moment - 1 :]}
            if holds == {outdated_hold} and len(truth.heads) == moment:
                holds = set()
            wanted = [number for number in truth.log if number >= min(mine, default=0) or number in holds]
            for generator in self.world.generators_named(names):
                had = any(generator.has_had(truth.words(number)) for number in wanted)
                self.world.demand(had or truth.log_damaged, f"wait counted {generator.name}, which is behind")
                dead = quorum and generator.died_at < scheduler.now - seconds - TTL_S - 3 * TIMEOUT_S
                self.world.demand(not dead, f"the quorum counted {generator.name}, which is long dead")
            self.world.demand(len(set(names)) >= (quorum or 1), f"wait gave only {names}")
            self.world.note("wait succeeded")

        def late(error):
            outdated = isinstance(error, refit.ConflictError) and any(
                truth.heads[at][1] is not None for at in range(moment - 1, len(truth.heads))
            )
            return isinstance(error, refit.DeadlineError) or outdated or self.met_damage(error)

        self._next_call(
            "wait for generators", lambda rank: self.publishers[rank].wait(None, quorum, seconds), judge, late
        )

    def ask_lags(self):
        """This is what `refit status` shows too."""

        def judge(lags):
            for lag in lags:
                for generator in self.world.generators_named([lag.name] if lag.version else []):
                    had = any(map(generator.has_had, self.truth.named.get(lag.version, ())))
                    self.world.demand(had, f"{lag.name} is said to serve {lag.version}, and never had those weights")

        self.call("ask for lags", lambda rank: self.publishers[rank].generators(), judge)
