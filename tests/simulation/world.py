"""One run's settings, drawn from its seed; how its processes open the product; and the count of what happens."""

import zlib
from collections import Counter
from contextlib import ExitStack
from functools import cache

from omegaconf import OmegaConf

import refit
from refit.pipeline.config.build import open_context
from refit.pipeline.graph.runner import Session
from refit.stages.announce import GrpcAnnounce, PollAnnounce
from refit.stages.backends.control import Control
from refit.stages.backends.relay.store import ReadThroughStore
from tests.faults import FaultyStore
from tests.pipeline.recovery.world import SETTINGS, graph_named
from tests.simulation.scheduler import scheduler
from tests.simulation.storage import Line, Truth
from tests.weights import GRAPHS

TIMEOUT_S, TTL_S = 10, 15
CONTROL, RELAYS = "control:1", ("relay:1", "relay:2")  # names on the simulated network


@cache
def _graph(name, grpc):
    announce = GrpcAnnounce(interval_s=1) if grpc else PollAnnounce(interval_s=0.3)
    return refit.Graph(**{**graph_named(name).stages, "announce": announce})


class World:
    def __init__(self, folder, seeds, verbose):
        choice = scheduler.random.choice
        self.folder, self._verbose = folder, verbose
        self.steps, self.notes, self.trace = Counter(), Counter(), 0
        self.graph_name, self.keep = choice([*GRAPHS, GRAPHS[0], GRAPHS[0]]), choice([1, 2, 4, 8, None])
        self.every = choice([2, 3, 5, 8, 8, 64])
        self.keep_every = choice([None, None, 7, 20])
        self.has_control, self.has_server, self.has_cache = (choice([True, False, False]) for _ in range(3))
        self.relays = RELAYS[: choice([0, 0, 0, 0, 1, 2])]
        self.mixed = not self.has_server  # whether the model has a second dtype
        self.seed = choice([None, None, seeds[self.mixed]])
        self.hazard = choice([0.002, 0.006, 0.015])  # the chance of a mishap on each side of a store call
        self.slowness = 2 * self.hazard + choice([0.002, 0.01, 0.04])
        self.calm = False  # while it is set, no new fault strikes
        self.graph, self.truth = _graph(self.graph_name, self.has_control), Truth(self)
        self.actors = []
        if verbose:
            print({key: value for key, value in vars(self).items() if isinstance(value, int | float | str | tuple)})

    def step(self, kind, *details):
        """Count an action or a fault, and check every actor."""
        self.steps[kind] += 1
        self.trace = zlib.crc32(f"{kind}{scheduler.now}".encode(), self.trace)
        self.tell(kind, *details)
        self.check()

    def note(self, outcome, *details):
        self.notes[outcome] += 1
        self.tell("   ", outcome, *details)

    def tell(self, *words):
        if self._verbose:
            print(f"{scheduler.now:9.3f}", *words)

    def check(self):
        for actor in self.actors:
            actor.check()

    def demand(self, condition, complaint):
        if not condition:
            self.tell("FAILED:", complaint)
            scheduler.fail(error := AssertionError(complaint))
            raise error

    def milestones(self):
        """The entries that clean-up must leave readable, however far the floor has risen."""
        return next(actor for actor in self.actors if actor.role == "operator").milestones()

    def generators_named(self, names):
        return [actor for actor in self.actors if actor.role == "generator" and actor.name in names]

    def store(self, actor):
        return FaultyStore(self.truth.store.uri, self.truth.store, Line(self, actor))

    def session(self, role, actor, group=refit.ALONE, shares_reads=False, **settings):
        """As `open_session` makes it, in the current process."""
        resources, store, control = ExitStack(), self.store(actor), None
        if self.has_control:
            control = resources.enter_context(Control(CONTROL, ttl_s=TTL_S, timeout_s=TIMEOUT_S))
        if shares_reads and (actor.relay or actor.cache_dir):
            store = ReadThroughStore(store, actor.cache_dir, 1 << 19, actor.relay, timeout_s=TIMEOUT_S)
        stages = [graph_named(name)[slot] for name in GRAPHS for slot in ("encode", "checksum")]
        settings = SETTINGS | {"name": actor.name, "seed": self.seed, "timeout_s": TIMEOUT_S} | settings
        stages += self.graph.stages.values()
        context = open_context(role, OmegaConf.create(settings), store, control, stages, group, None, resources)
        return Session(self.graph, context, resources)
