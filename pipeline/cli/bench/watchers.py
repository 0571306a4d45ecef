"""Benchmark of the control plane: the time from an announcement until each of many generators wakes.

The server, the watchers and the announcer are separate processes. Each watcher has its own connection, is registered
as a generator and heartbeats; they share one event loop, so the figures include the time that they queue behind one
another. Further watchers in a stopped process show whether a stalled one delays the rest.
"""

import asyncio
import multiprocessing
import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from refit.pipeline.errors import ConfigError, DeadlineError, StoreError
from refit.protos import control_pb2 as pb
from refit.stages.backends.control import Control
from refit.stages.backends.control.server import Server
from refit.stages.backends.control.settings import CONTROL

RUN, TTL_S = "bench", 15.0


def measure(
    watchers: int = 1000, rounds: int = 20, stalled: int = 100, timeout_s: float = 120.0
) -> list[dict[str, Any]]:
    """Two rows: without stalled watchers, and with them. Rounds of the two alternate, so they meet the same noise."""
    if min(watchers, rounds, stalled) < 1:
        raise ConfigError(f"watchers, rounds and stalled must each be 1 or more, not {watchers}, {rounds}, {stalled}.")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="refit-"))
        address = _receive(stack.enter_context(_process(_serve, Path(folder, "state")))[0], timeout_s)
        control = stack.enter_context(Control(address))
        delays: dict[int, list[float]] = {0: [], stalled: []}
        # The same live watchers follow two runs, and only the second has the stalled ones too.
        runs = {0: RUN, stalled: f"{RUN}-stalled"}
        frozen, pid = stack.enter_context(_process(_watch, address, stalled, [runs[stalled]], "stalled"))
        _receive(frozen, timeout_s)
        os.kill(pid, signal.SIGSTOP)
        live, _ = stack.enter_context(_process(_watch, address, watchers, list(runs.values()), "live"))
        _receive(live, timeout_s)
        for number in range(rounds + 1):  # round 0 is a warm-up
            for count, run in runs.items():
                time.sleep(0.1)
                version = pb.Version(run=run, number=number, name=f"v{number}", state=pb.VERSION_STATE_READY)
                started = time.monotonic()  # one clock for all processes of a machine
                control.connection.call("CreateVersion", version, timeout_s)
                times = _receive(live, timeout_s)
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


@contextmanager
def _process(work: Callable[..., None], *arguments: object) -> Iterator[tuple[Connection, int]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_begin, args=(work, theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours, process.pid or 0
    finally:
        process.kill()
        process.join()


def _begin(work: Callable[..., None], *arguments: object) -> None:
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    work(*arguments)


def _receive(pipe: Connection, timeout_s: float) -> Any:
    if not pipe.poll(timeout_s):
        raise DeadlineError(f"The benchmark's watchers did not all answer within {timeout_s:g} s.")
    try:
        return pipe.recv()
    except EOFError:
        raise StoreError("A process of the benchmark died; its error is above.") from None


def _serve(pipe: Connection, state: Path) -> None:
    with Server(state=state) as server:
        pipe.send(server.address)
        pipe.poll(None)  # until the parent ends


def _watch(pipe: Connection, address: str, count: int, runs: list[str], prefix: str) -> None:
    woken: list[float] = []

    async def follow(channel: grpc.aio.Channel, run: str, expected: int) -> None:
        watch = channel.unary_stream(f"/{CONTROL.name}/Watch", pb.Run.SerializeToString, pb.Newest.FromString)
        async for newest in watch(pb.Run(run=run), wait_for_ready=True):
            woken.append(time.monotonic())
            if len(woken) == (count if newest.HasField("version") else expected):
                pipe.send(woken)
                woken.clear()

    async def beat(channel: grpc.aio.Channel, index: int) -> None:
        key = pb.WorkerKey(run=runs[0], name=f"{prefix}-{index}", incarnation="1")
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

    asyncio.run(everyone())
