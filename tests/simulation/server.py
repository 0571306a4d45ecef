"""A toy inference server with real ranks in it, and the loop of `refit follow` in a process beside it."""

import numpy as np
import torch

import refit
from refit.stages.engines.servers.following import ServerFollower, Wanted
from refit.stages.engines.servers.http import UnreachableError
from refit.stages.engines.servers.updater import UNPROVEN, ServerUpdater
from tests.simulation.actor import Actor
from tests.simulation.model import PLACES
from tests.simulation.scheduler import Process, scheduler
from tests.simulation.threads import Semaphore
from tests.stages.engines.toy_driver import ToyServer

_EXPERTS = np.stack([PLACES["experts.0"].T, PLACES["experts.1"].T])
_LOADED = np.concatenate([own.ravel() for own in (*map(PLACES.get, ("embed", "q", "k", "out")), _EXPERTS)])


class Remote(ToyServer):
    """Serves one request at a time in the server's own process, which outlives a follower that is killed."""

    def __init__(self, actor):
        self._actor, self._process, self._serving = actor, scheduler.current.process, Semaphore()
        super().__init__(actor.world.folder / "checkpoint", actor.random.choice([1, 1, 2]))
        models = [host.model for host in self.hosts]
        self.memory = [
            [own.data.view(torch.int16).numpy() for own in (model.embed[:-1], model.qk, model.out, model.experts)]
            for model in models
        ]

    def request(self, name, handle, *arguments):
        answers, actor = [], self._actor

        def serve():
            with self._serving:
                answers.append(handle(*arguments))

        scheduler.check_alive()
        scheduler.spawn(serve, self._process).join()
        if not answers:
            raise UnreachableError(f"The server did not answer {name}.")
        if not actor.world.calm and actor.random.random() < actor.world.hazard:
            actor.world.step("fault: server's answer lost", name)
            raise UnreachableError(f"The answer to {name} was lost.")
        return answers[0]


class Client(ToyServer):
    """The follower's side, which reaches whichever server is running."""

    def __init__(self, actor):
        super(ToyServer, self).__init__("127.0.0.1:1")  # never contacted
        for name in ("_ask", "pause", "label", "resume"):
            setattr(self, name, lambda *own, name=name: actor.server.request(name, getattr(actor.server, name), *own))


class Server(Actor):
    role, frailty = "server", 0.02
    server = follower = None

    def actions(self):
        if self.server.sleeping:
            return {self.wake: 2, self.probe: 1}
        return {self.probe: 3, self.sleep: 0.03, self.break_loader: 0.3, self.restart_follower: 0.05}

    def restart(self):
        self.launch()
        self.choose_sources()
        self.slept, self.upsets, self._checked = False, getattr(self, "upsets", 0) + 1, {}
        self.processes[0].subscribe = lambda engine: refit.Subscriber(
            engine,
            self.world.session("subscriber", self, shares_reads=True, name=f"replica{self.random.getrandbits(32)}"),
        )
        self.call("start", lambda _: setattr(self, "server", Remote(self)))
        self.finish()
        if self.follower is None:
            self.restart_follower()

    def restart_follower(self):
        if self.follower:
            self._following.kill()
        self._following, self.follower = Process(f"{self.name}.follow"), None
        self.world.step("server: start its follower")
        scheduler.spawn(self._follow, self._following)
        scheduler.sleep(0)

    def kill(self, *processes):
        super().kill(*processes)
        self.upsets += 1

    def _follow(self):
        world, session = self.world, self.world.session("subscriber", self, shares_reads=True)
        wanted = Wanted(session.history, on_change=lambda: follower.news.set())
        follower = ServerFollower(ServerUpdater(Client(self), []), wanted, self.random.choice([0, 5, None]))

        def observe(outcome):
            if isinstance(outcome, refit.RefitError):
                world.step("server: follower tries and fails", follower.problem)
            elif outcome:
                world.step("server: follower installs", outcome.version)

        self.follower = follower
        scheduler.spawn(lambda: wanted.watch(session.announcer.wait, follower.updater.stop))
        follower.run(observe)

    @property
    def unfollowed(self):
        return self._following.dead

    def holds(self, replica, version):
        state = version, b"".join(own.tobytes() for own in self.server.memory[replica])
        if self._checked.get(replica) != state:
            if not any(words[_LOADED].tobytes() == state[1] for words in self.truth.labelled(version)):
                return False
            self._checked[replica] = state
        return True

    def serves(self, version):
        server = self.server
        return server.version == version and all(self.holds(own, version) for own in range(server.replicas))

    def check(self):
        """A sleep wipes the weights and leaves the label, so until the next install only `probe` can be trusted."""
        server = self.server
        if self.broken or not server or server._process is not self.processes[0]:
            return
        for replica, rank in enumerate(server.ranks):
            if (subscriber := rank._subscribers.get("stage")) and subscriber.version:
                self.world.demand(self.holds(replica, subscriber.entry.unique_name), "a server's rank holds other bits")
        if server.version not in ("default", UNPROVEN) and not (server.paused or server.sleeping):
            self.world.demand(self.slept or self.serves(server.version), f"the label {server.version} is false")
            self.slept = self.slept and not self.serves(server.version)

    def probe(self):
        upsets, server, follower = self.upsets, self.server, self.follower

        def judge(unready):
            self.world.note("server not ready" if unready else "server ready", unready)
            if not unready and upsets == self.upsets and not server.paused:
                self.world.demand(self.serves(server.version), f"the server is ready without {server.version}")

        self.call("readiness probe", lambda _: follower.unready(), judge)

    def _itself(self, action, handle):
        def work(_):
            with self.server._serving:
                self.slept, self.upsets = True, self.upsets + 1
                handle()

        self.call(action, work)

    def sleep(self):
        self._itself("sleep", self.server.sleep)

    def wake(self):
        self._itself("wake", self.server.wake)

    def break_loader(self):
        """It is counted only if it strikes."""
        host = self.random.choice(self.server.hosts)
        times = [self.random.choice([1, 1, 2])]

        def rederive(plain):
            if times[0] and not self.world.calm:
                times[0] -= 1
                self.world.step("fault: server's loader raises")
                raise RuntimeError("out of memory")

        host.rederive = rederive
