"""Puts the product on the scheduler and the simulated network. This is all that the simulation replaces."""

import _thread
import concurrent.futures
import os
import pkgutil
import queue
import secrets
import sys
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch.distributed

from refit.pipeline.publishing import publisher
from refit.pipeline.runtime import group
from refit.pipeline.runtime import threads as real_threads
from refit.pipeline.runtime.threads import Threads
from refit.stages.backends.control import client, connection
from refit.stages.backends.control import server as control_server
from refit.stages.backends.relay import cache
from refit.stages.backends.relay import server as relay_server
from refit.stages.engines.servers import rank, updater
from tests.pipeline.recovery.world import graph_named
from tests.simulation import network, threads
from tests.simulation.scheduler import scheduler
from tests.weights import GRAPHS

_LAYERS = ("refit.pipeline.", "refit.stages.", "tests.pipeline.recovery.memory_store")
_NEVER_WAIT = (".report", ".spool", ".compression")  # while they hold a lock, so they keep real ones


def _now():
    return scheduler.now


def _hex(size=16):
    return scheduler.random.randbytes(size).hex()


def _touch(path):
    os.utime(path, (scheduler.now, scheduler.now))


_STAND_INS = [
    (time, SimpleNamespace(**vars(time) | {"time": _now, "monotonic": _now, "sleep": scheduler.sleep})),
    (time.monotonic, _now),
    (time.sleep, scheduler.sleep),
    (secrets, SimpleNamespace(token_hex=_hex, randbits=lambda bits: scheduler.random.getrandbits(bits))),
    (uuid, SimpleNamespace(uuid4=lambda: SimpleNamespace(hex=_hex()))),
    (concurrent.futures.Future, threads.Future),
    (concurrent.futures.wait, threads.wait),
    (concurrent.futures.ThreadPoolExecutor, threads.Executor),
    (queue.SimpleQueue, threads.SimpleQueue),
    (_thread, SimpleNamespace(start_new_thread=lambda work, arguments: scheduler.spawn(work))),
    (threading, SimpleNamespace(**{**vars(threading), **vars(threads), "Lock": threads.Semaphore})),
]


def _date_cache_files():
    """The cache judges claims, and evicts, by the times of its files."""
    claim, write = cache.HostCache._claim, cache.Extent.write

    def dated_claim(*arguments):
        if made := claim(*arguments):
            _touch(made.path)
        return made

    def dated_write(extent, data):
        write(extent, data)
        _touch(extent.path)

    yield cache, "os", SimpleNamespace(**{**vars(os), "utime": _touch})
    yield cache.HostCache, "_claim", dated_claim
    yield cache.Extent, "write", dated_write


def _awaiting(method):
    """A method of a subclass of the real `Future`, which waits on the scheduler instead."""

    def on_the_scheduler(future, timeout=None):
        threads.wait([future], timeout)
        return method(future, 0)

    return on_the_scheduler


def _real_clocks_and_threads():
    stand_ins = {id(real): stand_in for real, stand_in in _STAND_INS}
    for name, module in list(sys.modules.items()):
        if name.startswith(_LAYERS) and not name.endswith(_NEVER_WAIT):
            yield from [(module, key, stand_ins[id(own)]) for key, own in vars(module).items() if id(own) in stand_ins]


def _replacements():
    for name in (
        "refit:Publisher",
        "refit:Subscriber",
        "refit.stages.backends.control.client",
    ):  # these are imported lazily
        pkgutil.resolve_name(name)
    for name in GRAPHS:
        graph_named(name)
    yield from _real_clocks_and_threads()
    yield real_threads, "Threads", lambda count, name: Threads(0, name)  # the chunks of one call are worked on in turn
    yield torch.distributed, "PrefixStore", network.RankStore
    yield torch.distributed, "ProcessGroupGloo", network.Gloo
    yield group.Group, "_await", network.await_ranks
    yield connection.Connection, "_open", lambda own: network.Channel(own)
    yield client, "atexit", SimpleNamespace(register=id, unregister=id)
    for module in (control_server, relay_server):
        yield module, "Listener", network.Listener
        yield module, "event_loop", network.event_loop
    yield control_server, "ThreadPoolExecutor", threads.InlineExecutor
    # Hydra would take longer to compose one configuration than a hundred steps do.
    yield updater, "for_ranks", list
    yield rank, "refit", SimpleNamespace(subscriber=lambda engine, group: scheduler.current.process.subscribe(engine))
    yield publisher._Outcome, "exception", _awaiting(publisher._Outcome.exception)
    yield from _date_cache_files()


@contextmanager
def simulated():
    with ExitStack() as stack:
        for replacement in _replacements():
            stack.enter_context(patch.object(*replacement))
        yield
        late = {module.__name__ for module, _, _ in _real_clocks_and_threads()}
        assert not late, f"These were imported after the patches, and ran outside the scheduler: {late}"
