"""Processes are killed and frozen at random moments, while a version is being published and read over TCP."""

import random
import time
from collections import Counter
from contextlib import suppress

import psutil

from refit.stages.backends.control.server import Server
from tests.stages.nixl.actors import DELTAS, Generator, Scene, Trainer, freeze, kill

TIMEOUT_S = 20
FAULTS = [(who, how) for who in ("trainer", "server", "reader", "peer") for how in (kill, freeze)]


def havoc(faults, seed):
    """Gives how often each outcome came about. A version is named after its step."""
    chance, outcomes = random.Random(seed), Counter()
    shared = (f"timeout_s={TIMEOUT_S}", "control.ttl_s=3")
    reading = (*shared, "transfer.stall_s=1", "transfer.drain_s=0.5", "transfer.window_bytes=4096")
    with Server() as server, Scene(server.address, "run") as scene:
        starts = {
            "trainer": lambda: scene.remote(Trainer, *shared, *DELTAS, "name=trainer", "upload.drain_s=0.5"),
            "peer": lambda: scene.remote(Generator, *reading, "transfer.sources=[trainer]"),
            "reader": lambda: scene.remote(
                Generator, *reading, "transfer.peers_while_serving=true", "transfer.serve=false"
            ),
        }
        cast, step = {name: start() for name, start in starts.items()}, 0
        for who, how in faults:
            step += chance.choice([1, 100])
            cast["trainer"]("publish", step, f"s{step}")
            if who == "peer":
                cast["peer"]("attempt")
            targets = {name: [actor.process] for name, actor in cast.items()} | {
                "server": cast["trainer"].process.children()
            }
            step += 1
            calls = {"reader": ("attempt",), "trainer": ("publish", step, f"s{step}")}
            calls |= {} if who == "peer" else {"peer": ("attempt",)}
            cast["reader"].start(*calls["reader"])
            if who in ("reader", "peer") or chance.random() < 0.5:
                cast["reader"].finished(chance.uniform(0, 0.02))
            for name in calls.keys() - {"reader"}:
                cast[name].start(*calls[name])
            time.sleep(chance.uniform(0, 0.04))
            how(*targets[who])
            started = time.monotonic()

            for name in sorted(calls, key=lambda name: name == who):
                if name == who:
                    if how is kill:
                        continue
                    cast[name].process.resume()
                answer = cast[name].result()
                if name == "trainer":
                    assert answer == f"s{step}"
                    continue
                version, paused = answer
                assert (
                    (paused or cast[name]("is_blank"))
                    if version is None
                    else cast[name]("serves", version, int(version[1:]))
                )
                outcomes["out of service" if paused else "current" if version == f"s{step}" else "older"] += 1
            assert time.monotonic() - started < 2 * TIMEOUT_S

            with suppress(psutil.NoSuchProcess):
                for process in targets[who]:
                    process.resume()
            if how is kill and who in cast:
                cast[who].close()
                cast[who] = starts[who]()
        cast["trainer"]("publish", step + 1, "last")
        for name in ("peer", "reader"):
            assert cast[name]("attempt") == ("last", False) and cast[name]("holds", step + 1)
    return outcomes


def test_no_generator_serves_mixed_weights_and_the_trainer_goes_on(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    assert havoc(FAULTS, seed=0).total() >= len(FAULTS)
