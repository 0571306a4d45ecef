"""One history with publishers and subscribers on it, opened from graphs that are composed once."""

import json
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import cache

from omegaconf import OmegaConf

import refit
from refit.pipeline.config.build import open_context
from refit.pipeline.config.compose import compose
from refit.pipeline.graph.runner import Session
from refit.pipeline.history import keys
from refit.pipeline.history.retention import Retention
from refit.pipeline.publishing.chain import Snapshots
from tests.faults import Faults, FaultyStore
from tests.pipeline.recovery.memory_store import MemoryStore
from tests.weights import GRAPHS, assert_same_bits, blank, cloned, model, step

_COMPOSED = OmegaConf.to_container(compose(["name=test", "timeout_s=60", "workers=0", "chunk_bytes=8192"]))
SETTINGS = {key: value for key, value in _COMPOSED.items() if key == "layout" or not isinstance(value, dict)}


@cache
def graph_named(name, *overrides):
    return refit.graph(f"graph={name}", *overrides)


def is_data(key):
    return key.endswith((".bin", ".safetensors"))


def runs_in(history):
    """Each run that has an entry left, oldest first: its record, its last entry, and whether it ended normally."""
    lasts = {entry.run: entry for entry in reversed(list(history.entries()))}
    return [(run, last, history.log.has(keys.ENDED, last)) for run, last in lasts.items()]


class World:
    """`weights` are the trainer's, and `truth` has a copy of them for each version that `advance` published."""

    def __init__(self, graph="sparse_delta", weights=None):
        self.graph, self.store, self.faults = graph_named(graph), MemoryStore(), Faults()
        self.objects = self.store.objects
        self.weights, self.truth = weights or model(), {}
        self._steps = 0
        self._open = ExitStack()

    def session(self, role, graph=None, faults=None, group=None, **settings):
        graph, resources = graph or self.graph, ExitStack()
        store = FaultyStore(self.store.uri, self.store, faults or self.faults)
        stages = [graph_named(name)[slot] for name in GRAPHS for slot in ("encode", "checksum")]
        stages += graph.stages.values()
        config = OmegaConf.create(SETTINGS | settings)
        context = open_context(role, config, store, None, stages, group or refit.ALONE, None, resources)
        return Session(graph, context, resources)

    def publisher(self, keep=None, every=None, mode=None, graph=None, keep_every=None, **settings):
        session = self.session("publisher", graph, **settings)
        snapshots = Snapshots(mode or session.stages["upload"].snapshots, every)
        retention = Retention(keep, keep_every=keep_every)
        return self._open.enter_context(refit.Publisher(graph or self.graph, session, retention, snapshots))

    def subscriber(self, target, **settings):
        return self._open.enter_context(refit.Subscriber(target, self.session("subscriber", **settings)))

    def generator(self, version=None, **settings):
        """A subscriber and its weights: zeros, or a copy of `version` that it has synced to."""
        live = blank(self.weights) if version is None else cloned(self.truth[version])
        subscriber = self.subscriber(live, **settings)
        if version is not None:
            subscriber.sync(version)
        return subscriber, live

    def clean(self, keep, grace_s=0, leased=(), dry_run=False, faults=None):
        session = self.session("subscriber", faults=faults)
        context = session.context
        return Retention(keep, grace_s).clean(session.history, context.store, leased, dry_run, context.checksums)

    def step(self, share=0.02):
        self._steps += 1
        return step(self.weights, share, self._steps)

    def advance(self, publisher, count=1, share=0.02, version=None):
        """Train and publish; gives the last report."""
        for _ in range(count):
            report = publisher.publish(self.step(share), version)
            self.truth[report.version] = cloned(self.weights)
        return report

    def assert_holds(self, subscriber, live, version):
        assert subscriber.version == version
        assert_same_bits(live, self.truth[version])

    def assert_rebuilds(self, *versions, **settings):
        for version in versions:
            subscriber, live = self.generator(**settings)
            subscriber.sync(version)
            self.assert_holds(subscriber, live, version)

    def keys(self, pattern):
        return sorted(key for key in list(self.objects) if fnmatchcase(key, pattern))

    def numbers(self, folder):
        return [int(key[-17:-5]) for key in self.keys(f"_refit/{folder}/*")]

    def folder(self, number, folder="log"):
        """The attempt that made an entry or a snapshot: all its objects have that in their keys."""
        return json.loads(self.objects[f"_refit/{folder}/{number:012d}.json"])["manifest"]["key"].split("/")[2]

    def data(self, number, folder="log"):
        return [key for key in self.keys(f"*{self.folder(number, folder)}*") if is_data(key)]

    def data_read(self):
        """The bytes of weights that were read since this was last asked."""
        calls, self.faults.calls = self.faults.calls, []
        return sum(call.size for call in calls if call.method in ("get", "read_into") and is_data(call.key))

    @property
    def stored_bytes(self):
        return sum(map(len, self.objects.values()))

    def close(self):
        self.faults.heal()
        self._open.close()


class Engine(refit.Engine):
    """Records its hooks. Each name in `failing` makes that hook raise once."""

    def __init__(self, weights):
        self.weights, self.calls, self.failing, self.paused = weights, [], [], False
        self._shards = [refit.Shard(name, tensor) for name, tensor in weights.items()]

    def shards(self, schema):
        return self._shards

    def _hook(self, name):
        self.calls.append(name)
        if name in self.failing:
            self.failing.remove(name)
            raise RuntimeError(f"{name} broke")

    def pause(self):
        self.paused = True
        self._hook("pause")

    def refresh(self, change):
        self._hook("refresh")

    def resume(self):
        self._hook("resume")
        self.paused = False
