"""A generator of one to three ranks, which syncs, stages and installs by itself, or has a `Follower`."""

import math

import numpy as np

import refit
from tests.simulation.actor import Actor
from tests.simulation.model import SEED, Part
from tests.simulation.scheduler import scheduler


class Engine(refit.Engine):
    """Each name in `failing` makes that hook raise once, and "crash" kills the process after the next write."""

    def __init__(self, generator, part):
        self.generator, self.part, self.failing, self.paused = generator, part, [], False
        self.subscriber = self.checked = None

    def shards(self, schema):
        return self.part.shards

    def _hook(self, name):
        scheduler.check_alive()
        generator = self.generator
        if name == "refresh" and "crash" in self.failing:
            generator.kill(scheduler.current.process)
            generator.world.step("fault: rank killed in its pause", generator.name)
            scheduler.check_alive()
        if name in self.failing:
            self.failing.remove(name)
            generator.trouble()
            generator.world.step(f"fault: engine's {name} raises", generator.name)
            raise RuntimeError(f"{name} broke")

    def pause(self):
        self.paused = True
        self._hook("pause")

    def refresh(self, change):
        self.generator.remember_weights()
        self._hook("refresh")

    def resume(self):
        self._hook("resume")
        self.paused = False


class Generator(Actor):
    role = "generator"
    engines = ()

    def __init__(self, world, name):
        super().__init__(world, name)
        self._had = {}  # for each way in which its leader was sharded, the places of its words and all that they held
        self.died_at = math.inf

    def kill(self, *processes):
        super().kill(*processes)
        if self.processes[0].dead:
            self.died_at = min(self.died_at, scheduler.now)

    def remember_weights(self):
        part = self.engines[0].part
        self._had.setdefault(part.places.tobytes(), (part.places, set()))[1].add(part.memory.tobytes())

    def has_had(self, words):
        return any(words[places].tobytes() in held for places, held in self._had.values())

    def actions(self):
        if self.followers:
            return {self.take: 6, self.stop_following: 0.1}
        if self.updates:
            return {self.install: 10, self.sync: 1}
        return {
            **{self.sync: 3, self.stage: 4, self.sync_by_name: 0.7, self.sync_exactly: 0.3, self.audit: 0.5},
            **{self.drift: 0.5, self.follow: 0.08, self.restart: 0.05},
        }

    def restart(self):
        """With zeros, the seed, any step's weights, or what it had when it died; and maybe with other ranks."""
        choice, words = self.random.choice, np.zeros_like(SEED)
        for engine in self.engines:
            words[engine.part.places] = engine.part.memory
        words = choice([words, np.zeros_like(SEED), SEED, choice(self.truth.steps[-20:])])
        size, by_column = choice([1] * 6 + [2, 2, 3]), choice(["out", "q", None])
        groups, self.updates, self.followers, self.drifted = self.launch(size), {}, {}, False
        self.engines = [Engine(self, Part(words, self.world.mixed, rank, size, by_column)) for rank in range(size)]
        self.choose_sources()
        self.remember_weights()
        self.died_at = math.inf

        def start(rank):
            session = self.world.session("subscriber", self, groups[rank], shares_reads=True)
            self.engines[rank].subscriber = refit.Subscriber(self.engines[rank], session)

        self.call("start", start, about=(size, self.relay, self.cache_dir))

    def check(self):
        """Drift is exempt only until the generator next reads its weights, which is when it can know."""
        serving = set()
        for engine, process in zip(self.engines, self.processes, strict=True):
            if process.dead or not engine.subscriber or not (version := engine.subscriber.version):
                continue
            if not self.drifted and engine.checked != (state := (version, engine.part.memory.tobytes())):
                exact = any(map(engine.part.holds, self.truth.named[version]))
                self.world.demand(exact, f"{process.name} reports {version}, and holds other bits")
                engine.checked = state
            if not engine.paused:
                serving.add(version)
        self.world.demand(len(serving) < 2, f"the ranks of {self.name} serve different versions")

    def holds(self, number):
        """By the entry's number too, since a name may have been used twice."""
        claim, words = (self.truth.log[number][0], number), self.truth.words(number)
        return all(
            (entry := engine.subscriber.entry) is not None
            and (entry.version, entry.number) == claim
            and (self.drifted or engine.part.holds(words))
            and not engine.paused
            for engine in self.engines
        )

    def _installing(self, action, work, judge=lambda report: None, allowed=lambda error: False, about=""):
        """A call that may install, and in which an engine may fail. If it fails, the weights must be as they were."""
        world, before = self.world, [engine.part.memory.tobytes() for engine in self.engines]
        for engine in self.engines:
            engine.failing = []
        if not world.calm and self.random.random() < 0.12:
            failing = [["pause"], ["refresh"], ["refresh"] * 2, ["resume"]] * 3 + [["crash"]]
            self.random.choice(self.engines).failing = list(self.random.choice(failing))

        def run(rank):
            try:
                return work(rank)
            except refit.RefitError:
                engine = self.engines[rank]
                if not (self.followers or self.broken or any(own.paused for own in self.engines)):
                    world.demand(engine.part.memory.tobytes() == before[rank], f"{self.name} kept a failed install")
                raise

        def judged(report):
            world.note("generator installed" if report else "generator had nothing to install", self.name, report)
            if report:
                self.drifted = False
                served = all(own.subscriber.version == report.version and not own.paused for own in self.engines)
                world.demand(served, f"{self.name} does not serve the {report.version} that it has installed")
            judge(report)

        self.call(action, run, judged, lambda error: self.met_damage(error) or allowed(error), about)

    def sync(self):
        truth, moment = self.truth, len(self.truth.heads)

        def judge(_):
            current = any(map(self.holds, truth.currents_since(moment) - {None}))
            empty = truth.heads[moment - 1][0] is None
            self.world.demand(current or empty or truth.log_damaged, f"{self.name} synced to a stale version")

        self._installing("sync", lambda rank: self.engines[rank].subscriber.sync(), judge, self._overtaken(moment))

    def _overtaken(self, moment):
        """A hold may name, for an instant, a version that clean-up is removing."""
        return lambda error: (
            isinstance(error, refit.MissingError)
            and any(hold is not None and hold < self.truth.floor for _, hold in self.truth.heads[moment - 1 :])
        )

    def sync_by_name(self):
        """A recent name: perhaps one that a trainer has since gone back on, or will publish again while this waits."""
        truth, moment = self.truth, len(self.truth.meanings)
        if truth.newest is None:
            return
        name = truth.log[self.random.choice(list(truth.log)[-12:])][0]
        number = max(number for number, (other, _) in truth.log.items() if other == name)

        def judge(_):
            self.drifted = False
            meant = any(map(self.holds, truth.meant_since(moment, name)))
            self.world.demand(
                meant or truth.log_damaged, f"{self.name} does not serve what its trainer meant by {name}"
            )

        self._syncing_to(name, judge, lambda: number < truth.floor or truth.may_be_superseded(number))

    def sync_exactly(self, number=None):
        truth = self.truth
        if truth.newest is None:
            return
        if number is None:
            number = self.random.choice(
                [number for number in truth.log if number >= truth.floor or number in truth.pins]
            )
        name = f"{truth.log[number][0]}@{number}"

        def judge(_):
            self.drifted = False
            self.world.demand(self.holds(number) or truth.log_damaged, f"{self.name} does not serve {name}")
            if number < truth.floor:
                self.world.note("milestone read below the floor")

        self._syncing_to(name, judge, lambda: number < truth.floor and number not in self.world.milestones())

    def _syncing_to(self, name, judge, may_be_gone):
        overtaken, was_gone = self._overtaken(len(self.truth.heads)), may_be_gone()

        def gone(error):
            missing = isinstance(error, refit.MissingError | refit.DeadlineError)
            return (missing and (was_gone or may_be_gone() or self.truth.log_damaged)) or overtaken(error)

        self._installing("sync by name", lambda rank: self.engines[rank].subscriber.sync(name), judge, gone, name)

    def stage(self):
        before, overtaken = [own.part.memory.tobytes() for own in self.engines], self._overtaken(len(self.truth.heads))

        def work(rank):
            if update := self.engines[rank].subscriber.stage():
                self.updates[rank] = update
            self.world.demand(self.engines[rank].part.memory.tobytes() == before[rank], "staging wrote to the weights")
            return update

        def judge(update):
            self.world.note("generator staged" if update else "generator had nothing to stage")

        self.call("stage", work, judge, lambda error: self.met_damage(error) or overtaken(error))

    def install(self):
        def stale(error):
            return isinstance(error, refit.ConflictError)

        self._installing("install", lambda rank: self.updates.pop(rank).install(), self._obeying_hold(), stale)

    def _obeying_hold(self):
        """A judge: nothing else is installed under a hold that lasts for the call, if the store can say so in time."""
        truth, moment, began = self.truth, len(self.truth.heads), scheduler.now

        def judge(report):
            holds = {hold for _, hold in truth.heads[moment - 1 :]}
            if report and None not in holds and began > self.troubled_until and not truth.log_damaged:
                self.world.demand(any(map(self.holds, holds)), f"{self.name} installed {report.version} under a hold")

        return judge

    def audit(self):
        truth, moment = self.truth, len(self.truth.heads)

        def judge(report):
            current = truth.currents_since(moment) - {None}
            named = [truth.words(number) for number in current if truth.log[number][0] == report.version]
            named = truth.named[report.version] if truth.log_damaged else named
            matches = {all(engine.part.holds(words) for engine in self.engines) for words in named}
            self.world.demand(report.matches in matches, f"{self.name}: check is wrong about {report.version}")

        def missing(error):
            return isinstance(error, refit.MissingError) or self.met_damage(error)

        self.call("check", lambda rank: self.engines[rank].subscriber.check(), judge, missing)

    def drift(self):
        memory = self.random.choice(self.engines).part.memory
        memory[self.random.randrange(len(memory))] ^= 1 << self.random.randrange(15)
        self.drifted = True
        self.world.step("fault: live weights drift", self.name)

    def follow(self, lags=(None, None, 0, 2)):
        self.max_lag = self.random.choice(lags)

        def work(rank):
            self.followers[rank] = self.engines[rank].subscriber.follow(self.max_lag)

        self.call("start following", work, about=self.max_lag)

    def take(self):
        """The error that it raises may have happened in the background at any time."""
        truth, moment, obeying_hold = self.truth, len(self.truth.heads), self._obeying_hold()
        newest, outdated = truth.newest, truth.hold_is_outdated

        def judge(report):
            obeying_hold(report)
            if self.max_lag is None or newest is None or truth.log_damaged:
                return
            holds = [hold for _, hold in truth.heads[moment - 1 :]]
            self.world.demand(
                not (outdated and truth.hold_is_outdated and len(set(holds)) == 1),
                f"{self.name} took an old hold for on-policy",
            )
            near = {number for number in truth.log if number >= newest - self.max_lag} | set(holds) - {None}
            self.world.demand(any(map(self.holds, near)), f"{self.name} is more than {self.max_lag} behind")

        self._installing("install from its follower", lambda rank: self.followers[rank].install(), judge, bool)

    def stop_following(self):
        self.call("stop following", lambda rank: self.followers.pop(rank).close())
