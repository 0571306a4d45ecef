"""Benchmark of the control plane: the time from an announcement until each of many generators wakes.

The server, the watchers and the announcer are separate processes. Each watcher has its own connection, is registered
as a generator and heartbeats; they share one event loop, so the figures include the time that they queue behind one
another. Further watchers in a stopped process show whether a stalled one delays the rest.
"""

import asyncio
import gc
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue

import grpc
import numpy as np

from refit.pipeline.cli.services import allow_many_sockets
from refit.pipeline.cli.workloads import Count, Figures, Positive
from refit.pipeline.launch.local import LocalLauncher
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.launch.rank import Place
from refit.pipeline.launch.replica import Supervision
from refit.protos import control_pb2 as pb
from refit.stages.backends.control import Control
from refit.stages.backends.control.connection import CONTROL
from refit.stages.backends.control.server import Server

RUN, TTL_S = "bench", 15.0


def measure(
    watchers: Count = 1000, rounds: Count = 20, stalled: Count = 100, timeout_s: Positive = 120
) -> list[Figures]:
    """Two rows: without stalled watchers, and with them. Rounds of the two alternate, so they meet the same noise."""

    def start(name: str, factory: Callable[[Place], object]) -> Mesh:
        patient = Supervision(frozen_after_s=1e9, call_timeout_s=timeout_s)
        mesh = stack.enter_context(Mesh(LocalLauncher(), factory, {}, name=name, supervision=patient))
        mesh.ask(lambda _: gc.freeze())  # so that no collection walks the objects of torch, which every rank imports
        return mesh

    allow_many_sockets()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="refit-"))
        [address] = start("server", lambda _: Server(state=f"{folder}/state")).ask(lambda server: server.address)
        control = stack.enter_context(Control(address))
        delays: dict[int, list[float]] = {0: [], stalled: []}
        # The same live watchers follow two runs, and only the second has the stalled ones too.
        runs = {0: RUN, stalled: f"{RUN}-stalled"}
        [pid] = start("stalled", partial(_watch, address, stalled, [runs[stalled]])).pids["stalled"]
        os.kill(pid, signal.SIGSTOP)
        stack.callback(os.kill, pid, signal.SIGCONT)
        live = start("live", partial(_watch, address, watchers, list(runs.values())))
        for number in range(rounds + 1):  # round 0 is a warm-up
            for count, run in runs.items():
                time.sleep(0.1)
                version = pb.Version(run=run, number=number, name=f"v{number}", state=pb.VERSION_STATE_READY)
                started = time.monotonic()  # one clock for all processes of a machine
                control.call("CreateVersion", version, timeout_s)
                [times] = live.ask("get")
                delays[count] += [woken - started for woken in times if number]
    return [
        {
            "watchers": watchers,
            "stalled": count,
            "wake_ups": len(seconds),
            "median_seconds": float(np.median(seconds)),
            "p99_seconds": float(np.percentile(seconds, 99)),
        }
        for count, seconds in delays.items()
    ]


def _watch(address: str, count: int, runs: list[str], place: Place) -> SimpleQueue[list[float]]:
    """Start `count` watchers, and return once all are connected. The queue gets the times at which each round woke."""
    rounds, woken = SimpleQueue[list[float]](), list[float]()

    async def follow(channel: grpc.aio.Channel, run: str, expected: int) -> None:
        watch = channel.unary_stream(f"/{CONTROL.name}/Watch", pb.Run.SerializeToString, pb.Newest.FromString)
        async for newest in watch(pb.Run(run=run), wait_for_ready=True):
            woken.append(time.monotonic())
            if len(woken) == (count if newest.HasField("version") else expected):
                rounds.put(woken.copy())
                woken.clear()

    async def beat(channel: grpc.aio.Channel, index: int) -> None:
        key = pb.WorkerKey(run=runs[0], name=f"{place.name}-{index}", incarnation="1")
        registration = pb.RegisterWorkerRequest(worker=key, role="generator", ttl_s=TTL_S)
        await channel.unary_unary(f"/{CONTROL.name}/RegisterWorker")(
            registration.SerializeToString(), wait_for_ready=True
        )
        await asyncio.sleep(TTL_S / 3 * index / count)
        while True:
            await channel.unary_unary(f"/{CONTROL.name}/Heartbeat")(key.SerializeToString())
            await asyncio.sleep(TTL_S / 3)

    async def everyone() -> None:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        channels = [grpc.aio.insecure_channel(address, options) for _ in range(count)]
        await asyncio.gather(
            *(follow(channel, run, count * len(runs)) for channel in channels for run in runs),
            *(beat(channel, index) for index, channel in enumerate(channels)),
        )

    threading.Thread(target=asyncio.run, args=[everyone()], daemon=True).start()
    rounds.get()
    return rounds
